"""Keeping a runner's programs from source code that the user has edited while it ran.

Nothing can lead a program to the pinned files, so it is not started. The runner is then outdated: its trials go to
a new one, which works in a copy of the folder.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from evalfleet_core.base.errors import EvalfleetError
from evalfleet_workers.project.live.edits import Edits
from evalfleet_workers.project.opening import before_programs

is_outdated = False


def refuse_after_edits(edits: Edits) -> None:
    runner = os.getpid()

    def check(words: Sequence[str], cwd: Path) -> None:
        global is_outdated
        is_near = cwd.is_relative_to(edits.top) or edits.top.is_relative_to(cwd)
        if (is_near or any(map(edits.is_source, words))) and os.getpid() == runner and edits.any_to_source():
            is_outdated = True
            raise EvalfleetError("The project's code has been edited, so this trial starts again in a copy.")

    before_programs(check)
