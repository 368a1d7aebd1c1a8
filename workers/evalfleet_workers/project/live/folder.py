"""Where an experiment's runners work: in its checkout, in the user's folder or, once that has other code, in a copy."""

import os
from pathlib import Path

from evalfleet_core.model.experiments import Code
from evalfleet_workers.project.cache import Checkout
from evalfleet_workers.project.live import copies
from evalfleet_workers.project.live.edits import Edits, live_roots
from evalfleet_workers.project.live.written import Written
from evalfleet_workers.project.unpacked import top_of


class WorkingFolder:
    """`path` is the working directory for the next runner."""

    def __init__(self, checkout: Checkout) -> None:
        self.path, self._checkout = checkout.root, checkout
        self._edits: Edits | None = None

    def share(self, cwd: Path, idle_until: float, newer: Code | None = None) -> None:
        """Work where the user does.

        Args:
            idle_until: A time before which whatever changed the folder was no trial of this command's.
            newer: The code that the folder holds, if this code is a baseline's. What its trials write is not kept.
        """
        self.path, code = cwd, self._checkout.code
        if newer and newer["digest"] != code["digest"] and "origin" in newer:
            root = Path(newer["origin"])
            hidden = [Path(os.path.normpath(root / file.path)) for file in self._checkout.files_of(newer)]
            copy, unpacked = self._checkout.own_folder(), self._checkout.unpacked
            self.path = copies.lay_out(copy, unpacked, top_of(root, code), cwd, hidden, state=None)
        elif roots := live_roots(code, cwd):
            self._edits = Edits(top_of(roots[0], code), self._checkout.unpacked)
            if self._edits.any_before(idle_until):
                self._move(self._edits.top)

    @property
    def watched(self) -> str | None:
        """The folder whose edits could reach a runner."""
        return str(self._edits.top) if self._edits else None

    def follow_edits(self) -> None:
        if self._edits and self._edits.any_to_source():
            self._move(self._edits.top)

    def _move(self, top: Path) -> None:
        copy, unpacked = self._checkout.own_folder(), self._checkout.unpacked
        path = copies.lay_out(copy, unpacked, top, self.path, hidden=(), state=Written())
        copies.keep_writes(copy, unpacked, top)
        self.path, self._edits = path, None
