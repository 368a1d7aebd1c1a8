"""A trial's conversation, from its output or from the messages that a model's span recorded."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces.messages import exchange, has_messages, prompt_size, role_of
from evalfleet_core.traces.tree import Node

PER_PAGE = 60


def of_output(result: Result) -> list[Any]:
    """The stored messages of a `conversation`, or of any output that is or holds a list of them."""
    output = result["output"]
    held = (
        (output.get(key) for key in ("transcript", "messages")) if isinstance(output, Mapping) else [output]
    )
    return next((found for found in held if _are_messages(found)), [])


def of_input(result: Result) -> list[Any]:
    """An input that is a list of messages, with the output as their answer."""
    asked, output = result["input"], result["output"]
    if isinstance(asked, Mapping):
        asked = asked.get("messages")
    if not _are_messages(asked):
        return []
    answer = output if role_of(output) else {"role": "assistant", "content": output}
    return [*asked, answer] if output is not None else asked


def of_span(span: Span) -> list[Any]:
    asked, answered = exchange(span)
    return [*asked, *answered]


def fullest_span(nodes: Sequence[Node]) -> Span | None:
    """The agent's model call that was given the most, which as a rule holds its whole conversation."""
    spans = []
    scorer_depth: int | None = None
    for span, depth, _, _ in nodes:
        if scorer_depth is None or depth <= scorer_depth:
            scorer_depth = depth if span["name"].startswith("scorer.") else None
        if scorer_depth is None and has_messages(span):
            spans.append(span)
    return max(spans, key=prompt_size, default=None)


def _are_messages(stored: object) -> TypeGuard[list[Any]]:
    if not (isinstance(stored, list) and stored and role_of(stored[0])):
        return False
    return bool(stored[0].keys() & {"content", "parts", "tool_calls"})
