"""The built-in scorers. Each abstains on a case whose `expected` lacks the part that it reads."""

from evalfleet.scorers._answers import answer_contains, exact_match
from evalfleet.scorers._judge import judge
from evalfleet.scorers._limits import cost_limit, forbidden_tools, latency_limit, no_repeated_calls
from evalfleet.scorers._matching import argument_credit, trajectory
from evalfleet.scorers._schema import json_schema
from evalfleet.scorers._text import does_not_match, matches, numeric, required_facts
from evalfleet.scorers._trajectory import step_budget, tool_arguments, tool_choice, tool_recall, tool_used

__all__ = [
    "answer_contains",
    "argument_credit",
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
