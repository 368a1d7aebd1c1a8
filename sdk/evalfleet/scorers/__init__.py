"""The built-in scorers. Each abstains on a case whose `expected` lacks the part that it reads."""

from evalfleet.scorers._answers import answer_contains, exact_match
from evalfleet.scorers._trajectory import step_budget, tool_arguments, tool_choice, tool_recall, tool_used

__all__ = [
    "answer_contains",
    "exact_match",
    "step_budget",
    "tool_arguments",
    "tool_choice",
    "tool_recall",
    "tool_used",
]
