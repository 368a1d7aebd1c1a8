"""Exit codes, and the gate that chooses between the first two."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import EvalfleetError, InputError, RegistryError
from evalfleet_core.gates.thresholds import error_gate

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment


class Exit(IntEnum):
    PASSED = 0
    GATE_FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3


def exit_for_experiment(experiment: Experiment) -> Exit:
    if experiment["status"] != "completed":
        return Exit.NO_VERDICT
    return Exit.PASSED if error_gate(experiment).passed else Exit.GATE_FAILED


def exit_for_error(error: EvalfleetError) -> Exit:
    refused = isinstance(error, RegistryError) and error.status in (400, 404, 409, 413, 422)
    return Exit.BAD_INPUT if refused or isinstance(error, InputError) else Exit.NO_VERDICT
