"""A trial's conversation, from its output or from the messages that a model's span recorded."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from evalfleet import _wire as wire
from evalfleet._span_tree import Node
from evalfleet_registry.viewer.trial_excerpts import as_text, decoded

PER_PAGE = 60
_SYSTEM, _ASKED, _ANSWERED = "gen_ai.system_instructions", "gen_ai.input.messages", "gen_ai.output.messages"
# OpenInference, and the GenAI conventions before they took JSON, give each field of a message an attribute.
_FLAT = re.compile(
    r"(?:(?P<asked>llm\.input_messages|gen_ai\.prompt)|llm\.output_messages|gen_ai\.completion)"
    r"\.(?P<index>\d{1,9})\.(?:message\.)?(?P<field>.+)"
)
_FLAT_CALL = re.compile(r"tool_calls\.(\d{1,9})\.(?:tool_call\.)?(?:function\.)?(name|arguments)")
_FLAT_FIRST = ("llm.input_messages.0.message.role", "gen_ai.prompt.0.role")
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system", "function": "tool"}


class Part(NamedTuple):
    kind: str
    """`text`, `call`, `result` or `reasoning`."""
    value: Any
    name: str = ""


class Message(NamedTuple):
    role: str
    parts: list[Part]


def of_output(result: wire.Result) -> list[Any]:
    """The stored messages of a `conversation`, or of any output that is or holds a list of them."""
    output = result["output"]
    held = (
        (output.get(key) for key in ("transcript", "messages")) if isinstance(output, Mapping) else [output]
    )
    return next((found for found in held if _are_messages(found)), [])


def of_input(result: wire.Result) -> list[Any]:
    """An input that is a list of messages, with the output as their answer."""
    asked, output = result["input"], result["output"]
    if isinstance(asked, Mapping):
        asked = asked.get("messages")
    if not _are_messages(asked):
        return []
    answer = output if _role(output) else {"role": "assistant", "content": output}
    return [*asked, answer] if output is not None else asked


def has_messages(span: wire.Span) -> bool:
    return any(key in span["attributes"] for key in (_ASKED, _ANSWERED, *_FLAT_FIRST))


def of_span(span: wire.Span) -> list[Any]:
    attributes = span["attributes"]
    found = [{"role": "system", "content": decoded(attributes[_SYSTEM])}] if attributes.get(_SYSTEM) else []
    for key in (_ASKED, _ANSWERED):
        if key in attributes:
            messages = decoded(attributes[key])
            found += messages if isinstance(messages, list) else [messages]
    return found if _ASKED in attributes else [*found, *_unflattened(attributes)]


def fullest_span(nodes: Sequence[Node]) -> wire.Span | None:
    """The agent's model call that was given the most, which as a rule holds its whole conversation."""
    spans = []
    scorer_depth: int | None = None
    for span, depth, _, _ in nodes:
        if scorer_depth is None or depth <= scorer_depth:
            scorer_depth = depth if span["name"].startswith("scorer.") else None
        if scorer_depth is None and has_messages(span):
            spans.append(span)
    return max(spans, key=_size, default=None)


def message(stored: object) -> Message:
    """From the forms of OpenAI, Anthropic, LangChain and OpenTelemetry. Anything else is shown as it is."""
    if not (isinstance(stored, Mapping) and (role := _role(stored))):
        return Message("", [Part("text", stored)])
    content = stored.get("parts", stored.get("content"))
    blocks = content if isinstance(content, list) else [content]
    parts = [_part(block) for block in blocks if block not in (None, "")]
    if isinstance(calls := stored.get("tool_calls"), list):
        parts += map(_call, calls)
    if role == "tool":
        parts = [part._replace(kind="result") for part in parts]
    return Message(role, parts)


def _size(span: wire.Span) -> tuple[int, int]:
    attributes = span["attributes"]
    return len(as_text(attributes.get(_ASKED, ""))), len(attributes)


def _role(stored: object) -> str | None:
    if not isinstance(stored, Mapping):
        return None
    role = stored.get("role")
    if role is None and stored.get("type") in ("human", "ai", "system", "tool"):
        role = stored["type"]
    return _ROLES.get(role, role) if isinstance(role, str) else None


def _are_messages(stored: object) -> TypeGuard[list[Any]]:
    if not (isinstance(stored, list) and stored and _role(stored[0])):
        return False
    return bool(stored[0].keys() & {"content", "parts", "tool_calls"})


def _part(block: object) -> Part:
    match block:
        case {"type": "tool_call" | "tool_use" | "function_call"}:
            return _call(block)
        case {"type": "tool_call_response", "response": answer} | {
            "type": "tool_call_response",
            "result": answer,
        }:
            return Part("result", answer)
        case {"type": "tool_result", "content": answer}:
            return Part("result", answer)
        case {"type": "thinking", "thinking": text} | {"type": "reasoning" | "thinking", "content": text}:
            return Part("reasoning", text)
        case {"text": text} | {"type": "text", "content": text}:
            return Part("text", text)
    return Part("text", block)


def _call(stored: object) -> Part:
    match stored:
        case {"function": dict(call)} | dict(call):
            given: Any = next((call[key] for key in ("arguments", "args", "input") if key in call), {})
            return Part("call", given, as_text(call.get("name", "")))
    return Part("call", stored)


def _unflattened(attributes: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    messages: dict[tuple[bool, int], dict[str, Any]] = defaultdict(dict)
    for key, value in attributes.items():
        if match := _FLAT.fullmatch(key):
            messages[not match["asked"], int(match["index"])][match["field"]] = value
    for _, fields in sorted(messages.items()):
        calls: dict[str, dict[str, Any]] = defaultdict(dict)
        for field, value in fields.items():
            if match := _FLAT_CALL.fullmatch(field):
                calls[match[1]][match[2]] = value
        content = [value for field, value in fields.items() if field == "content" or field.endswith(".text")]
        yield {
            "role": fields.get("role", "assistant"),
            "content": content,
            "tool_calls": list(calls.values()),
        }
