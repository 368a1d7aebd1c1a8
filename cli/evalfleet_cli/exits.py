"""Exit codes, and the gate that chooses between the first two."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from evalfleet.errors import EvalfleetError, InputError, RegistryError

if TYPE_CHECKING:
    from evalfleet._wire import Experiment


class Exit(IntEnum):
    PASSED = 0
    GATE_FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3


class ErrorGate(NamedTuple):
    errors: int
    """Trials with a failed outcome or a scorer error."""
    allowed: int
    limit: str

    @property
    def passed(self) -> bool:
        return self.errors <= self.allowed


def allowed_errors(limit: str, total: int) -> int:
    """How many of `total` trials may fail under a `--max-errors` of `N` or `P%`."""
    if re.fullmatch(r"[0-9]{1,18}", limit):
        return int(limit)
    if re.fullmatch(r"[0-9]{0,3}\.?[0-9]{1,9}%", limit):
        from fractions import Fraction  # In floats, 29% of 100 is under 29.

        if (percent := Fraction(limit[:-1])) <= 100:
            return percent * total // 100
    raise InputError(
        f"--max-errors takes a count such as 3, or a share up to 100% such as 0.5%, not {limit!r}."
    )


def error_gate(experiment: Experiment) -> ErrorGate:
    plan, summary = experiment["plan"], experiment["summary"]
    assert summary is not None, "only a summary can be gated"
    limit = plan.get("max_errors", "0") if plan else "0"
    return ErrorGate(summary["errors"], allowed_errors(limit, experiment["progress"]["total"]), limit)


def exit_for_experiment(experiment: Experiment) -> Exit:
    if experiment["status"] != "completed":
        return Exit.NO_VERDICT
    return Exit.PASSED if error_gate(experiment).passed else Exit.GATE_FAILED


def exit_for_error(error: EvalfleetError) -> Exit:
    refused = isinstance(error, RegistryError) and error.status in (400, 404, 409, 413, 422)
    return Exit.BAD_INPUT if refused or isinstance(error, InputError) else Exit.NO_VERDICT
