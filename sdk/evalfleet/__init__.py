"""Run large agent evaluations on a worker pool that finishes whatever crashes."""

from evalfleet import scorers
from evalfleet._agents import conversation, per_trial
from evalfleet._agents_http import http_agent
from evalfleet._budget import Budget
from evalfleet._case import Case
from evalfleet._compare import compare
from evalfleet._context import ContextItem, ContextManifest
from evalfleet._direct import Client, Run, start_experiment
from evalfleet._eval import Eval
from evalfleet._rate_limit import rate_limit
from evalfleet._record_usage import record_usage
from evalfleet._report import Report
from evalfleet._score import Score
from evalfleet._tool import tool
from evalfleet.errors import (
    EvalfleetError,
    ExperimentFailed,
    InputError,
    RegistryError,
    RegistryUnavailable,
    SideEffectBlocked,
)

__version__ = "0.1.0"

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
    "compare",
    "conversation",
    "http_agent",
    "per_trial",
    "rate_limit",
    "record_usage",
    "scorers",
    "start_experiment",
    "tool",
]
