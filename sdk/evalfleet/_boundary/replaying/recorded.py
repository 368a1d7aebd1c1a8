"""The recorded replies that a trial may be given, each once.

They are files in a folder, so that the trial's child processes take theirs in the same way, and no two get the same.
"""

import json
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from evalfleet._boundary.replaying.digests import Digests, Question
from evalfleet._boundary.request import canonical_host, locate
from evalfleet_core.recordings import Exchange

Source = Literal["attempt", "experiment"]
"""Where a reply was recorded: in an earlier attempt at this trial, or in an experiment that is being reused."""


class Replayed(NamedTuple):
    exchange: Exchange
    source: Source


def folder_of(trace_id: str) -> Path:
    """Return the folder of an attempt, which its worker removes whatever becomes of the runner."""
    return Path(tempfile.gettempdir(), f"evalfleet-{trace_id}")


class Recorded:
    """The replies in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._digests = Digests()

    @classmethod
    def lay_out(cls, parent: Path, replies: Iterable[Replayed]) -> "Recorded":
        parent.mkdir(0o700, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=parent))
        for reply in replies:
            name = f"{reply.exchange.request}-{reply.exchange.occurrence:09}"
            (folder / name).write_text(json.dumps(reply))
        return cls(folder)

    def take(self, question: Question) -> Replayed | None:
        """Take the first reply to this request that is left, and if several servers were asked it, this server's."""
        left = sorted(self.folder.glob(f"{self._digests.of(question).request}-*"))
        for fits in (_is_from_the_same_server, _may_stand_in):
            for file in left:
                with suppress(FileNotFoundError):  # Another thread or process has taken it.
                    exchange, source = json.loads(file.read_text())
                    if fits(reply := Replayed(Exchange._make(exchange), source), question):
                        file.unlink()
                        return reply
        return None


def _is_from_the_same_server(reply: Replayed, question: Question) -> bool:
    return reply.exchange.origin == question.origin


def _may_stand_in(reply: Replayed, question: Question) -> bool:
    """Say whether a reply from another address is the same model's.

    An experiment's code is pinned, and each worker may have a gateway of its own. Another experiment may have asked
    another provider, unless it named the model to a local server, whose port changes.
    """
    hosts = {canonical_host(locate(url).address.host) for url in (reply.exchange.origin, question.origin)}
    return reply.source == "attempt" or (hosts == {"localhost"} and "model" in question.document)
