"""Scorers of what the agent returned."""

import numbers
from collections.abc import Mapping
from typing import Any

from evalfleet._declare.scorer import inline
from evalfleet_core.base.checks import quote


@inline
def exact_match(output: Any, expected: Any) -> bool:
    """Whether `output == expected`, as Python sees it.

    So `1` equals `1.0` but not `"1"`, a tuple equals no list, and case and spaces count. A case without
    `expected` expects None.
    """
    return bool(output == expected)


@inline
def answer_contains(output: Any, expected: Any) -> bool | None:
    """Whether `output["answer"]` contains `expected["answer_contains"]`, ignoring case.

    Either side may be a plain string, and numbers are read as text. Given a list, the answer must contain
    every item. Abstains when there is nothing to look for. An output without such an answer scores 0.
    """
    wanted = expected.get("answer_contains") if isinstance(expected, Mapping) else expected
    if wanted is None or wanted in ("", []):
        return None
    parts = wanted if isinstance(wanted, list) else [wanted]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise ValueError(f"answer_contains looks for text or a list of texts, not {quote(wanted)}.")
    if (answer := answer_text(output)) is None:
        return False
    text = answer.casefold()
    return all(str(part).casefold() in text for part in parts)


def answer_text(output: Any) -> str | None:
    """The output, or its `answer`, if that is text or a number."""
    answer = output.get("answer") if isinstance(output, Mapping) else output
    return str(answer) if isinstance(answer, str | numbers.Number) else None
