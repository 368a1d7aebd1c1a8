"""Finding what the agent said in what it returned.

Frameworks are known by shape, not by class, so that none is imported and a stored output reads as a live one.
"""

import dataclasses
import enum
import numbers
from collections.abc import Iterator, Mapping, Set
from typing import Any

from evalfleet_core.traces.tool_calls import field

_MAX_WRAPPERS = 8
_AGENT_ROLES = ("assistant", "model", "ai", "AIMessageChunk")
_OTHER_ROLES = ("user", "human", "system", "developer")
_TEXT_PARTS = (None, "text", "output_text")
_PARTS = ("text", "output_text", "thinking", "redacted_thinking", "reasoning", "tool_use", "image")
_ANSWER_KEYS = ("content", "output")
_ANSWER_ATTRIBUTES = (*_ANSWER_KEYS, "text", "raw", "response")
_OUR_KEYS = ("answer", "replies", "transcript", "messages", "tool_calls", "name", "args")
_BOOKKEEPING = ("id", "created", "model", "role", "type", "usage", "usage_metadata", "response_metadata")


def written_answer(output: Any) -> str | None:
    """The output's answer as the agent wrote it, or None if it has none that is text or a number."""
    for _ in range(_MAX_WRAPPERS):
        if isinstance(output, enum.Enum):
            output = output.value
        if isinstance(output, str | numbers.Number):
            return str(output)
        if output is None:
            break
        if (answer := field(output, "answer", ...)) is not ...:
            output = answer
        elif (inner := unwrapped(output)) is not output:
            output = inner
        elif isinstance(output, list | tuple) or _role(output) in (*_OTHER_ROLES, "tool"):
            break
        else:
            names = _ANSWER_KEYS if isinstance(output, Mapping) else _ANSWER_ATTRIBUTES
            output = next((found for name in names if (found := field(output, name)) is not None), None)
    return None


def unwrapped(output: Any) -> Any:
    """The text of a framework's message or reply, or the final output of its run. Any other value is itself."""
    for _ in range(_MAX_WRAPPERS):
        if output is None or isinstance(output, str | numbers.Number):
            break
        if (inner := _within(output)) is output:
            break
        output = inner
    return output


def _within(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if value and _is_agents_message(value[-1]):
            return value[-1]
        is_content = all(_part_kind(part) in _PARTS for part in value)
        return (is_content and parts_text(value)) or value
    if (final := _run_output(value)) is not value:
        return final
    if _is_agents_message(value):
        content = field(value, "content") or field(value, "parts") or field(value, "content")
        return parts_text(content) if isinstance(content, list | tuple) else content
    if field(value, "object") == "response":
        return next(filter(_is_agents_message, reversed(field(value, "output") or ())), None)
    if field(value, "object") == "text_completion":
        return field(_item(value, "choices", 0), "text")
    if field(value, "done") is True and field(value, "model") is not None:
        return field(value, "message") or field(value, "response", value)
    for message in (
        field(field(value, "output"), "message"),
        field(value, "message"),
        field(_item(value, "choices", 0), "message"),
        field(_item(value, "candidates", 0), "content"),
        _item(value, "messages", -1),
    ):
        if _is_agents_message(message):
            return message
    return value


def _run_output(value: Any) -> Any:
    """The final output of a run of OpenAI Agents or Pydantic AI, whose other fields are its prompts and history."""
    if field(value, "new_items") is not None:
        return field(value, "final_output", value)
    return value if field(value, "_state") is None else field(value, "output", value)


def _item(value: Any, name: str, index: int) -> Any:
    items = field(value, name)
    return items[index] if isinstance(items, list | tuple) and items else None


def _role(value: Any) -> str | None:
    if field(value, "content", ...) is ... and field(value, "parts") is None:
        return None
    role = "model" if field(value, "kind") == "response" else field(value, "role") or field(value, "type")
    return role if isinstance(role, str) else None


def _is_agents_message(value: Any) -> bool:
    return _role(value) in _AGENT_ROLES


def _part_kind(part: Any) -> Any:
    return field(part, "type") or field(part, "part_kind")


def parts_text(parts: Any, separator: str = "\n") -> str | None:
    """The text of content that comes as a list of parts, without its reasoning, images and tool calls."""
    texts = [
        part if isinstance(part, str) else field(part, "text") or field(part, "content")
        for part in parts
        if _part_kind(part) in _TEXT_PARTS and not field(part, "thought")
    ]
    text = ""
    for piece in (piece for piece in texts if isinstance(piece, str) and piece):
        # Citations cut a sentence into parts that bring their own spaces. Other parts must not run together.
        text += separator + piece if text[-1:].strip() and piece[0].isalnum() else piece
    return text or None


def record_of(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a dict, a dataclass or a Pydantic model, or None for any other value."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(type(value)):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return dict(iter(value)) if hasattr(type(value), "model_fields") else None


def every_text(output: Any) -> Iterator[str]:
    """Each text and number in the output, at any depth, but for what others said to the agent."""
    pending, seen = [output], {}
    while pending:
        value = pending.pop()
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, str | numbers.Number):
            yield str(value)
        elif isinstance(value, bytes | bytearray):
            yield value.decode(errors="replace")
        elif value is not None and id(value) not in seen:
            seen[id(value)] = value
            pending += reversed(_contents(value))


def _contents(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | Set):
        return list(value)
    if (final := _run_output(value)) is not value:
        return [final]
    if _role(value) in _OTHER_ROLES:
        return []
    if (record := record_of(value)) is None:
        if hasattr(type(value), "tolist"):
            return [value.tolist()]
        # The default text of an object is its address, which is nothing that the agent wrote.
        has_text = any(vars(kind).keys() & {"__repr__", "__str__"} for kind in type(value).__mro__[:-1])
        return [str(value)] if has_text else [getattr(value, "__dict__", None)]
    if _within(value) is not value:
        # A provider's ids, counts and field names are not the agent's words either.
        return [item for key, item in record.items() if key not in _BOOKKEEPING]
    keys = [key for key, item in record.items() if item is not None and key not in _OUR_KEYS]
    return [*record.values(), *(keys if isinstance(value, Mapping) and not _part_kind(value) else ())]
