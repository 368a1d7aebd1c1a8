"""Run large agent evaluations on a worker pool that finishes whatever crashes."""

from evalfleet import scorers
from evalfleet._agents.adapters import conversation, http_agent, per_trial
from evalfleet._agents.simulated import simulated_user
from evalfleet._client.client import Client, compare, start_experiment
from evalfleet._client.report import Report
from evalfleet._client.run import Run
from evalfleet._declare.budget import Budget
from evalfleet._declare.case import Case
from evalfleet._declare.manifest import ContextItem, ContextManifest
from evalfleet._declare.scorer import Score
from evalfleet._eval import Eval
from evalfleet._inspect.declaring import from_inspect
from evalfleet._programs.commands import command_agent, run_command
from evalfleet._runtime.rate_limit import rate_limit
from evalfleet._runtime.record_usage import record_usage
from evalfleet._runtime.role import role
from evalfleet._tools.tool import tool
from evalfleet_core.base.errors import (
    EvalfleetError,
    ExperimentFailed,
    InputError,
    RegistryError,
    RegistryUnavailable,
    SideEffectBlocked,
)
from evalfleet_core.base.version import __version__

__all__ = [
    "Budget",
    "Case",
    "Client",
    "ContextItem",
    "ContextManifest",
    "Eval",
    "EvalfleetError",
    "ExperimentFailed",
    "InputError",
    "RegistryError",
    "RegistryUnavailable",
    "Report",
    "Run",
    "Score",
    "SideEffectBlocked",
    "__version__",
    "command_agent",
    "compare",
    "conversation",
    "from_inspect",
    "http_agent",
    "per_trial",
    "rate_limit",
    "record_usage",
    "role",
    "run_command",
    "scorers",
    "simulated_user",
    "start_experiment",
    "tool",
]
