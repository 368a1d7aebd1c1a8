"""Hearing one exchange for its trial's recording."""

import time
from base64 import b64encode
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from evalfleet._boundary.children import journal
from evalfleet._boundary.replaying.digests import Digested, Digests, Question
from evalfleet._boundary.replaying.recorded import Replayed
from evalfleet._runtime.trial import Trial

if TYPE_CHECKING:
    from evalfleet._boundary.holding.sending import Sending
    from evalfleet._boundary.metering.calls import Call

_MAX_HEARD_BYTES = 64_000_000
_FORM = (
    *("content-type", "x-litellm-response-cost"),
    *(f"x-amzn-bedrock-{kind}-token-count" for kind in ("input", "output")),
    *(f"x-amzn-bedrock-cache-{kind}-input-token-count" for kind in ("read", "write")),
)


class Heard(NamedTuple):
    """How an exchange ended."""

    status: int | None
    form: dict[str, str]
    content: bytes | None
    """None if it was too long to hold."""
    is_whole: bool
    is_broken: bool
    ended_ms: int
    duration_ms: int


class ExchangeRecorder(Protocol):
    """What keeps a trial's exchanges."""

    def started(self, hearing: "Hearing") -> None: ...

    def ended(self, hearing: "Hearing") -> None: ...

    def made_in_child(self, report: list[Any]) -> None:
        """Keep an exchange from the journal, as `Hearing` writes it."""


class Hearing:
    """An exchange under way. As the first `Listener`, it hears the reply as the provider gave it."""

    def __init__(
        self,
        trial: Trial,
        question: Question,
        call: "Call | None",
        sending: "Sending | None",
        replayed: Replayed | None,
    ) -> None:
        self.question, self.call, self.replayed = question, call, replayed
        self.heard: Heard | None = None
        self._trial, self._sending = trial, sending
        self._began_at = time.monotonic()
        self._status: int | None = None
        self._form: dict[str, str] = {}
        self._chunks: list[bytes] = []
        self._bytes = 0
        self._is_whole = False
        self._recorder = trial.recorder if trial.is_here() else None
        if self._recorder:
            self._recorder.started(self)

    def replied(self, status: int, headers: Mapping[str, str]) -> None:
        self._status, self._form = status, {name: headers[name] for name in _FORM if name in headers}

    def hear(self, chunk: bytes) -> bytes:
        self._is_whole = not chunk
        self._bytes += len(chunk)
        if self._bytes <= _MAX_HEARD_BYTES:
            self._chunks.append(chunk)
        return chunk

    def end(self, error: BaseException | None) -> None:
        if self.heard:
            return
        if self.call:
            self.call.end(error)  # The recorder may ask for its messages at once.
        content = b"".join(self._chunks) if self._bytes <= _MAX_HEARD_BYTES else None
        duration_s = time.monotonic() - ((self._sending and self._sending.sent_at) or self._began_at)
        times_ms = time.time_ns() // 1_000_000, round(1000 * duration_s)
        self.heard = Heard(self._status, self._form, content, self._is_whole, error is not None, *times_ms)
        self._chunks, self._sending = [], None
        if self._recorder:
            self._recorder.ended(self)
        elif not self._trial.is_here():
            self._report(self.heard, Digests().of(self.question))

    def messages(self) -> list[Any]:
        """Return what the reply says. A stream's text is in pieces, so its body may not show a secret in it."""
        return self.call.received().messages if self.call else []

    def _report(self, heard: Heard, digested: Digested) -> None:
        content = heard.content if heard.content is None else b64encode(heard.content).decode()
        report = [digested, self.question.origin, [*heard[:2], content, *heard[3:]], self.messages()]
        journal.write(self._trial, "exchange", [*report, self.replayed])
