"""Making the recording of one try of the agent, or of a trial's scorers."""

import gzip
import re
import threading
import zlib
from base64 import b64decode
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from evalfleet._boundary.replaying.digests import Digested, Digests
from evalfleet._boundary.replaying.hearing import Heard, Hearing
from evalfleet._boundary.replaying.recorded import Recorded, Replayed, Source
from evalfleet._boundary.rules import faults
from evalfleet._boundary.rules.replies import Documents
from evalfleet._runtime.trial import Trial
from evalfleet_core import recordings
from evalfleet_core.base.values import clip, holds_secret, to_json
from evalfleet_core.recordings import MAX_RECORDING_CHARS, Asker, Exchange, Flaw
from evalfleet_core.secrets.headers import without_credentials_in
from evalfleet_workers.job import EncodedSpans, Job
from evalfleet_workers.tracing.instrumentors import captures_content

_MAX_SETTINGS_CHARS = 1_000_000
_MAX_EXCHANGES = 20_000
_TEXT_TYPES = re.compile(r"json|^text/")
_ERROR = re.compile(rb'"error"')
_LAST_EVENT = re.compile(rb'\[DONE\]|"message_stop"|"response\.(completed|incomplete)"|"done"\s*:\s*true')


def replies_for(job: Job, asker: Asker) -> list[Replayed]:
    """Return the recorded replies that the job may be given in place of a provider's."""
    sources: dict[Source, list[str]] = {"experiment": job["reusable"], "attempt": job["recorded"]}
    usable = {
        one[:3]: Replayed(one, source)
        for source, parts in sources.items()
        for one in recordings.exchanges_in(parts)
        if one.asker == asker and (one.flaw is None or job["exact"])
    }
    return list(usable.values())


class _Asked(NamedTuple):
    digested: Digested
    occurrence: int
    origin: str


class Recorder:
    """The exchanges of one `Trial`. They are digested and encoded in batches, when a part is wanted."""

    def __init__(self, asker: Asker, on_exchange: Callable[[], object]) -> None:
        self._asker = asker
        self._on_exchange = on_exchange
        self._keeps_content = captures_content()
        self._digests = Digests()
        self._occurrences = Counter[str]()
        self._started: deque[Hearing] = deque()
        self._under_way: dict[Hearing, _Asked] = {}
        self._marks: dict[tuple[str, bool], str] = {}
        self._texts: list[str] = []
        self._unsent: list[str] = []
        self._chars = 0
        self._replayed_ms: list[tuple[int, int]] = []
        self._lock = threading.RLock()

    def watch(self, trial: Trial, job: Job, replies: Sequence[Replayed]) -> None:
        """Record the trial's exchanges, and have its requests answered from these replies first."""
        trial.recorder = self
        if replies or job["exact"]:
            assert trial.folder, "only a child process lacks it"
            trial.recorded = Recorded.lay_out(
                trial.folder.make("replies"), replies, self._asker, job["exact"]
            )
        for one, _ in replies:
            self._occurrences[one.request] = max(self._occurrences[one.request], one.occurrence + 1)

    def started(self, hearing: Hearing) -> None:
        self._started.append(hearing)

    def ended(self, hearing: Hearing) -> None:
        self._on_exchange()

    def made_in_child(self, report: list[Any]) -> None:
        digested, origin, heard, messages, given = report
        heard[2] = heard[2] if heard[2] is None else b64decode(heard[2])
        replayed = given and Replayed(Exchange._make(given[0]), given[1])
        with self._lock:
            asked = self._ask(Digested(*digested), origin, replayed)
            self._keep(asked, Heard(*heard), messages, None, replayed)
        self._on_exchange()

    def take_new(self) -> str:
        """Return as a part what providers have answered since this was last called, or else an empty text."""
        with self._lock:
            self._settle()
            unsent, self._unsent = self._unsent, []
        return f"[{','.join(unsent)}]" if unsent else ""

    def close(self) -> EncodedSpans:
        """End the exchanges that were left open, and return the whole recording as pool entries."""
        with self._lock:
            for hearing in (*self._under_way, *self._started.copy()):
                hearing.end(None)
            self._settle()
            texts, self._texts = self._texts, []
        return [recordings.entry_of(f"[{','.join(texts)}]")] if texts else []

    def replayed_s(self) -> float:
        """Return the time that the replayed calls once took. Those that overlapped count once."""
        total_ms = reached_ms = 0
        for start_ms, end_ms in sorted(self._replayed_ms):
            total_ms += max(0, end_ms - max(start_ms, reached_ms))
            reached_ms = max(reached_ms, end_ms)
        return total_ms / 1000

    def _settle(self) -> None:
        while self._started:
            hearing = self._started.popleft()
            question = hearing.question
            self._under_way[hearing] = self._ask(
                self._digests.of(question), question.origin, hearing.replayed
            )
        for hearing in list(self._under_way):
            if hearing.heard:
                span_id = hearing.call.span_id if hearing.call else None
                asked = self._under_way.pop(hearing)
                self._keep(asked, hearing.heard, hearing.messages(), span_id, hearing.replayed)

    def _ask(self, digested: Digested, origin: str, replayed: Replayed | None) -> _Asked:
        if replayed:
            return _Asked(digested, replayed.exchange.occurrence, origin)
        self._occurrences[digested.request] += 1
        return _Asked(digested, self._occurrences[digested.request] - 1, origin)

    def _keep(
        self, asked: _Asked, heard: Heard, messages: list[Any], span_id: str | None, replayed: Replayed | None
    ) -> None:
        if replayed:
            one = replayed.exchange
            self._replayed_ms.append((one.started_ms, one.ended_ms))
        if not self._keeps_content or len(self._texts) >= _MAX_EXCHANGES:
            return
        settings = self._settings(asked.digested.settings, replayed is None)
        if replayed:
            exchange = replayed.exchange._replace(span_id=span_id, settings=settings)
        else:
            key = self._asker, asked.digested.request, asked.occurrence, clip(asked.origin, 300)
            reply, times_ms = _reply_of(heard, messages), (heard.ended_ms, heard.duration_ms)
            exchange = Exchange(*key, heard.status, heard.form, *reply, *times_ms, span_id, settings)
        if self._chars + len(text := to_json(exchange)) > MAX_RECORDING_CHARS:
            text = to_json(exchange._replace(body=None, flaw="unkept", settings=None))
        self._chars += len(text)
        self._texts.append(text)
        if not replayed:
            self._unsent.append(text)

    def _settings(self, settings: str, is_sent: bool) -> str:
        """Return the text when it is first met, and later its mark. The parts that are sent must have it too."""
        if mark := self._marks.get((settings, is_sent)):
            return mark
        stored = clip(without_credentials_in(settings), _MAX_SETTINGS_CHARS)
        self._marks[settings, is_sent] = recordings.settings_mark(stored)
        return stored


def _reply_of(heard: Heard, messages: list[Any]) -> tuple[str | None, bool, Flaw | None]:
    """Return a reply's `body`, `is_packed` and `flaw`."""
    if heard.status is None:
        return None, False, "unanswered"
    if heard.status in (401, 403):  # Providers quote a part of the key, which redaction would not know.
        return None, False, "secret"
    kind = heard.form.get("content-type", "")
    if (content := _plain(heard.content)) is None:
        return None, False, "unkept"
    text = content.decode(errors="replace")
    is_text = "\ufffd" not in text or text.encode() == content
    if heard.is_whole and not is_text and _TEXT_TYPES.search(kind):
        return None, False, "unkept"
    if holds_secret(text) or holds_secret(to_json(messages)):
        return None, False, "secret"
    is_packed = not is_text or "stream" in kind or "ndjson" in kind
    return recordings.packed(content) if is_packed else text, is_packed, _flaw_of(heard, content)


def _plain(content: bytes | None) -> bytes | None:
    """Undo gzip, which `http.client` leaves to its caller."""
    try:
        return gzip.decompress(content) if content and content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error):
        return None


def _flaw_of(heard: Heard, content: bytes) -> Flaw | None:
    assert heard.status
    if heard.status >= 300 or (
        b'"error"' in content and any(map(_tells_of_error, Documents(_ERROR).feed(content)))
    ):
        return "failed"
    # A client may close a stream at its last event, without reading on to the end of the reply.
    is_at_its_end = not heard.is_broken and content.endswith(b"\n") and _LAST_EVENT.search(content)
    return None if heard.is_whole or is_at_its_end else "cut"


def _tells_of_error(document: Any) -> bool:
    return isinstance(document, dict) and bool(document.get("error") or faults.of_event(document))
