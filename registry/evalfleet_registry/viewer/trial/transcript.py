"""A trial's conversation, from its output or from the messages that a model's span recorded."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeGuard

from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces.messages import exchange, has_messages, prompt_size, role_of
from evalfleet_core.traces.tree import Node

MESSAGES_PER_PAGE = 60


class Transcript(NamedTuple):
    """A conversation's stored messages, and the part of the trial that they are from."""

    stored: list[Any]
    part: Literal["output", "spans", "input"]
    span: Span | None = None


def transcript_of(result: Result, asked_for: Span | None, fullest: Span | None) -> Transcript:
    """Return the conversation in the span that was asked for, or else the output, the fullest span or the input."""
    if asked_for is None and (stored := of_output(result)):
        return Transcript(stored, "output")
    if span := asked_for or fullest:
        asked, answered = exchange(span)
        return Transcript([*asked, *answered], "spans", span)
    return Transcript(of_input(result), "input")


def of_output(result: Result) -> list[Any]:
    """Return the stored messages of a `conversation`, or of any output that is or holds a list of them."""
    output = result["output"]
    held = (
        (output.get(key) for key in ("transcript", "messages")) if isinstance(output, Mapping) else [output]
    )
    return next((found for found in held if _are_messages(found)), [])


def of_input(result: Result) -> list[Any]:
    """Return an input that is a list of messages, with the output as their answer."""
    asked, output = result["input"], result["output"]
    if isinstance(asked, Mapping):
        asked = asked.get("messages")
    if not _are_messages(asked):
        return []
    answer = output if role_of(output) else {"role": "assistant", "content": output}
    return [*asked, answer] if output is not None else asked


def fullest_span(nodes: Sequence[Node]) -> Span | None:
    """Return the agent's model call that was given the most, which as a rule holds its whole conversation."""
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
