"""Keeping a runner's programs from source code that the user has edited while it ran.

Nothing can lead a program to the pinned files, so it is not started. Its trial goes to a new runner instead, which
works in a copy of the folder.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from evalfleet._boundary.holding.holds import Holds
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.errors import EvalfleetError
from evalfleet_workers.project.live.edits import Edits
from evalfleet_workers.project.opening import before_programs

_refused: list[Holds | None] = []
"""Whose programs were refused. All the parts of a trial share their `Holds`, and None is no trial's."""


def refuse_after_edits(edits: Edits) -> None:
    runner = os.getpid()

    def check(words: Sequence[str], cwd: Path) -> None:
        is_near = cwd.is_relative_to(edits.top) or edits.top.is_relative_to(cwd)
        if (is_near or any(map(edits.is_source, words))) and os.getpid() == runner and edits.any_to_source():
            _refused.append(trial.holds if (trial := current_trial()) else None)
            raise EvalfleetError("The project's code has been edited, so this trial starts again in a copy.")

    before_programs(check)


def may_have_lacked_one(holds: Holds, *, has_failed: bool) -> bool:
    """Say whether a refusal may have spoiled a trial's step. It may have waited for a program that trials share."""
    return bool(_refused) and (has_failed or holds in _refused or None in _refused)
