"""Reading the part of a case's `expected` that a scorer checks."""

from collections.abc import Mapping
from typing import Any

from evalfleet.scorers._spelling import nearly
from evalfleet_core.base.checks import quote

_OTHER_NAMES = {
    "answer": ("expected_answer", "final_answer", "correct_answer"),
    "answer_contains": ("contains", "output_contains", "answer_includes"),
    "facts": ("required_facts", "expected_facts"),
    "tools": ("tool_calls", "expected_tools", "expected_tool_calls"),
}
_ONLY_UNDER_ITS_KEY = ("facts", "tools")


def part(expected: Any, key: str) -> Any:
    """`expected[key]`, or None. An answer may also be all of `expected`. A misspelt key is an error."""
    if not isinstance(expected, Mapping):
        return None if key in _ONLY_UNDER_ITS_KEY else expected
    if key in expected:
        return expected[key]
    for other in expected:
        if other in _OTHER_NAMES[key] or nearly(str(other), key):
            raise ValueError(
                f"expected has the key {quote(other)}, and the scorer reads {key!r}. "
                f'Rename it, or add "{key}": null if the case is to have none.'
            )
    return None


def is_blank(wanted: Any) -> bool:
    """Whether there is nothing here to look for in an answer."""
    return wanted is None or (not wanted.strip() if isinstance(wanted, str) else wanted in ([], ()))
