"""The recorded replies that a trial may be given, each once.

They are files in a folder, so that the trial's child processes take theirs in the same way, and no two get the same.
"""

import json
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from evalfleet._boundary.replaying.digests import Digests, Question
from evalfleet._boundary.replaying.exact import Exact, Miss
from evalfleet._runtime.trial import waiting
from evalfleet_core.recordings import Asker, Exchange

Source = Literal["attempt", "experiment"]
"""Where a reply was recorded: in an earlier attempt at this trial, or in an experiment that is being reused."""

_TERMS = "exact.json"
_LONGEST_WAIT_S = 1.0
_POLL_S = 0.002
_HEAD_START_S = 0.005


class Replayed(NamedTuple):
    exchange: Exchange
    source: Source


class Recorded:
    """The replies in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._digests = Digests()
        self._exact: tuple[Exact, Asker] | None = None
        with suppress(FileNotFoundError):
            exact, asker = json.loads((folder / _TERMS).read_text())
            self._exact = Exact(*exact), asker

    @classmethod
    def lay_out(
        cls, parent: Path, replies: Iterable[Replayed], asker: Asker, exact: Exact | None
    ) -> "Recorded":
        folder = Path(tempfile.mkdtemp(dir=parent))
        in_order = sorted(replies, key=lambda reply: reply.exchange.ended_ms)
        for reply in in_order:
            (folder / reply.exchange.key).write_text(json.dumps(reply))
        for (first, _), (second, _) in pairwise(in_order):
            if first.ended_ms > second.started_ms:
                (folder / f"due.{first.key}").touch()
                (folder / f"after.{second.key}").symlink_to(f"due.{first.key}")
        if exact:
            (folder / _TERMS).write_text(json.dumps([exact, asker]))
        return cls(folder)

    def take(self, question: Question, is_prompted: bool) -> Replayed | None:
        """Take the reply to a request. In a replay that is not live, this raises if there is none."""
        digested = self._digests.of(question)
        if self._exact is None:
            return self._take(digested.request, question)
        exact, asker = self._exact
        exact.check()
        reply = self._take(digested.request, question)
        if reply and reply.exchange.flaw not in ("secret", "unkept"):
            return reply
        left = [file.name for file in self.folder.iterdir()] + ([reply.exchange.key] if reply else [])
        exact.note(Miss(asker, *digested, question.document, is_prompted, left))
        exact.check()
        return None

    async def wait_for_turn(self, exchange: Exchange, is_async: bool) -> None:
        """Let replies that were awaited together come in their recorded order, on which a later prompt may depend.

        The request before this one may never be made, so no reply waits longer than it once took.
        """
        earlier = self.folder / f"after.{exchange.key}"
        if earlier.is_symlink():
            deadline = time.monotonic() + min(exchange.duration_ms / 1000, _LONGEST_WAIT_S)
            with waiting(blocks_thread=not is_async):
                while earlier.exists() and time.monotonic() < deadline:
                    await _sleep(_POLL_S, is_async)
                await _sleep(_HEAD_START_S, is_async)
        (self.folder / f"due.{exchange.key}").unlink(missing_ok=True)

    def _take(self, request: str, question: Question) -> Replayed | None:
        """Take the first reply to this request that is left, and if several servers were asked it, this server's."""
        left = sorted(self.folder.glob(f"{request}-*"))
        for fits in (_is_from_the_same_server, _may_stand_in):
            for file in left:
                with suppress(FileNotFoundError):  # Another thread or process has taken it.
                    exchange, source = json.loads(file.read_text())
                    if fits(reply := Replayed(Exchange._make(exchange), source), question):
                        file.unlink()
                        return reply
        return None


async def _sleep(seconds: float, is_async: bool) -> None:
    if is_async:
        import asyncio

        await asyncio.sleep(seconds)
    else:
        time.sleep(seconds)


def _is_from_the_same_server(reply: Replayed, question: Question) -> bool:
    return reply.exchange.origin == question.origin


def _may_stand_in(reply: Replayed, question: Question) -> bool:
    """Say whether a reply from another address is the same model's.

    An experiment's code is pinned, and each worker may have a gateway of its own. Another experiment may have asked
    another server, even under the same model's name and on the same machine.
    """
    return reply.source == "attempt"
