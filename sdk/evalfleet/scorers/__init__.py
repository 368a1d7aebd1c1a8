"""The built-in scorers. Each abstains on a case whose `expected` lacks the part that it reads.

A scorer's version is a digest of its text and of the helpers that it calls, so any edit to one of them, even to
a docstring, gives users a new version.
"""

from evalfleet.scorers._answers import (
    answer_contains,
    choice,
    does_not_match,
    matches,
    numeric,
    required_facts,
)
from evalfleet.scorers._equality import exact_match
from evalfleet.scorers._judging.judge import judge
from evalfleet.scorers._limits import cost_limit, latency_limit
from evalfleet.scorers._schema import json_schema
from evalfleet.scorers._tools.conduct import forbidden_tools, no_repeated_calls, tool_used
from evalfleet.scorers._tools.trajectory import (
    argument_credit,
    step_budget,
    tool_arguments,
    tool_choice,
    tool_recall,
    trajectory,
)

__all__ = [
    "answer_contains",
    "argument_credit",
    "choice",
    "cost_limit",
    "does_not_match",
    "exact_match",
    "forbidden_tools",
    "json_schema",
    "judge",
    "latency_limit",
    "matches",
    "no_repeated_calls",
    "numeric",
    "required_facts",
    "step_budget",
    "tool_arguments",
    "tool_choice",
    "tool_recall",
    "tool_used",
    "trajectory",
]
