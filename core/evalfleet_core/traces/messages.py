"""Chat messages, as model libraries and their spans record them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evalfleet_core.base.figures import as_text
from evalfleet_core.model.results import Span

_SYSTEM, ASKED, _ANSWERED = "gen_ai.system_instructions", "gen_ai.input.messages", "gen_ai.output.messages"
# OpenInference, and the GenAI conventions before they took JSON, give each field of a message an attribute.
_FLAT = re.compile(
    r"(?:(?P<asked>llm\.input_messages|gen_ai\.prompt)|llm\.output_messages|gen_ai\.completion)"
    r"\.(?P<index>\d{1,9})\.(?:message\.)?(?P<field>.+)"
)
_FLAT_CALL = re.compile(r"tool_calls\.(\d{1,9})\.(?:tool_call\.)?(?:function\.)?(name|arguments)")
FLAT_PROMPTS = {
    "llm.input_messages.": "llm.input_messages.0.message.role",
    "gen_ai.prompt.": "gen_ai.prompt.0.role",
}
"""How the names of such a prompt's attributes start, and the one that every such prompt has."""
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system", "function": "tool"}


class Part(NamedTuple):
    """One piece of a message."""

    kind: str
    """`text`, `call`, `result` or `reasoning`."""
    value: Any
    name: str = ""
    call_id: str = ""


class Message(NamedTuple):
    """A chat message, in one form for every library."""

    role: str
    parts: list[Part]


def decoded(value: object) -> Any:
    """Decode a text that is a JSON object or array, as span attributes often are. Other values stay as they are."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def has_messages(span: Span) -> bool:
    return any(key in span["attributes"] for key in (ASKED, _ANSWERED, *FLAT_PROMPTS.values()))


def exchange(span: Span) -> tuple[list[Any], list[Any]]:
    """Return the stored messages that a model call was given, and those that it answered with."""
    attributes = span["attributes"]
    asked = [{"role": "system", "content": decoded(attributes[_SYSTEM])}] if attributes.get(_SYSTEM) else []
    answered: list[Any] = []
    for key, found in ((ASKED, asked), (_ANSWERED, answered)):
        if key in attributes:
            messages = decoded(attributes[key])
            found += messages if isinstance(messages, list) else [messages]
    if ASKED not in attributes:
        for is_answer, stored in _unflattened(attributes):
            (answered if is_answer else asked).append(stored)
    return asked, answered


def message(stored: object) -> Message:
    """Read a message in the form of OpenAI, Anthropic, LangChain or OpenTelemetry. Anything else is one text."""
    match stored:  # These items of OpenAI's responses have no role.
        case {"type": "function_call"}:
            return Message("assistant", [_call(stored)])
        case {"type": "function_call_output", "output": answer}:
            return Message("tool", [Part("result", answer, call_id=_id_of(stored))])
        case {"type": "reasoning", "summary": list(summary)}:
            return Message("assistant", [_part(block)._replace(kind="reasoning") for block in summary])
    if not (isinstance(stored, Mapping) and (role := role_of(stored))):
        return Message("", [Part("text", stored)])
    content = stored.get("parts", stored.get("content"))
    blocks = content if isinstance(content, list) else [content]
    parts = [_part(block) for block in blocks if block not in (None, "")]
    if isinstance(calls := stored.get("tool_calls"), list):
        parts += map(_call, calls)
    if role == "tool":
        parts = [part._replace(kind="result", call_id=part.call_id or _id_of(stored)) for part in parts]
    return Message(role, parts)


def role_of(stored: object) -> str | None:
    if not isinstance(stored, Mapping):
        return None
    role = stored.get("role")
    if role is None and stored.get("type") in ("human", "ai", "system", "tool"):
        role = stored["type"]
    return _ROLES.get(role, role) if isinstance(role, str) else None


def _part(block: Any) -> Part:
    match block:
        case {"type": "tool_call" | "tool_use" | "function_call"}:
            return _call(block)
        case (
            {"type": "tool_call_response", "response": answer}
            | {"type": "tool_call_response", "result": answer}
            | {"type": "tool_result", "content": answer}
        ):
            return Part("result", answer, call_id=_id_of(block))
        case (
            {"type": "thinking", "thinking": text}
            | {"type": "reasoning" | "thinking", "content": text}
            | {"type": "reasoning", "text": text}
        ):
            return Part("reasoning", text)
        case {"type": "blob" | "uri", "modality": str(modality)}:
            return Part("text", f"[{' '.join(map(str, filter(None, (modality, block.get('uri')))))}]")
        case {"text": text} | {"type": "text", "content": text}:
            return Part("text", text)
    return Part("text", block)


def _call(stored: object) -> Part:
    match stored:
        case {"function": dict(call)} | dict(call):
            given: Any = next((call[key] for key in ("arguments", "args", "input") if key in call), {})
            return Part("call", given, as_text(call.get("name", "")), _id_of(stored))
    return Part("call", stored)


def _id_of(stored: Any) -> str:
    """Return the id of the tool call that a block makes or answers."""
    return as_text(next(filter(None, map(stored.get, ("call_id", "tool_call_id", "tool_use_id", "id"))), ""))


def _unflattened(attributes: Mapping[str, Any]) -> Iterator[tuple[bool, dict[str, Any]]]:
    messages: dict[tuple[bool, int], dict[str, Any]] = defaultdict(dict)
    for key, value in attributes.items():
        if match := _FLAT.fullmatch(key):
            messages[not match["asked"], int(match["index"])][match["field"]] = value
    for (is_answer, _), fields in sorted(messages.items()):
        calls: dict[str, dict[str, Any]] = defaultdict(dict)
        for field, value in fields.items():
            if match := _FLAT_CALL.fullmatch(field):
                calls[match[1]][match[2]] = value
        content = [value for field, value in fields.items() if field == "content" or field.endswith(".text")]
        role = fields.get("role", "assistant")
        yield is_answer, {"role": role, "content": content, "tool_calls": list(calls.values())}
