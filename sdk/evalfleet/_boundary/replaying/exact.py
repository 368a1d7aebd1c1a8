"""The terms of `evalfleet replay`, under which a request that has no recorded reply is a finding."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from evalfleet_core.recordings import Asker


class ReplayStopped(BaseException):
    """A request has no recorded reply. It is no `Exception`, so that an agent's retries do not catch it."""


class Miss(NamedTuple):
    """A request that has no recorded reply."""

    asker: Asker
    request: str
    settings: str
    document: dict[str, Any]
    is_prompted: bool
    """Whether a trace would keep its messages."""
    left: list[str]
    """The `key` of each exchange that had yet to be asked for."""


class Exact(NamedTuple):
    """One replay, as each of its trial's processes knows it."""

    folder: str
    is_live: bool
    """Whether a miss goes to the provider."""

    def note(self, miss: Miss) -> None:
        """Keep the miss, if it is the first."""
        draft = Path(self.folder, os.urandom(8).hex())
        draft.write_text(json.dumps(miss))
        with suppress(FileExistsError):
            self._file.hardlink_to(draft)
        draft.unlink()

    def miss(self) -> Miss | None:
        return Miss(*json.loads(self._file.read_text())) if self._file.exists() else None

    def has_stopped(self) -> bool:
        return not self.is_live and self._file.exists()

    def check(self) -> None:
        if self.has_stopped():
            raise ReplayStopped("The recording has no reply to this request.")

    @property
    def _file(self) -> Path:
        return Path(self.folder, "miss.json")
