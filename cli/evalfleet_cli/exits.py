"""Exit codes, and the gate that chooses between the first two."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from evalfleet._limits import allowed_errors as allowed_errors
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
