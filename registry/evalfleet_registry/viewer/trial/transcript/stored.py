"""The conversation in a result's own values, which serves where the trace has none."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from evalfleet_core.model.results import Result
from evalfleet_core.traces.messages import role_of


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


def _are_messages(stored: object) -> TypeGuard[list[Any]]:
    if not (isinstance(stored, list) and stored and role_of(stored[0])):
        return False
    return bool(stored[0].keys() & {"content", "parts", "tool_calls"})
