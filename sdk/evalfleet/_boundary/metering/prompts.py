"""A request's messages in the form of the GenAI conventions, whichever provider's form they were sent in."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evalfleet._boundary.rules.replies import at, parsed

Object = dict[str, Any]

SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction", "preamble")
_INPUT = ("messages", "contents", "input", "prompt", "message", "inputText", "inputs")
_ROLES = {"model": "assistant", "developer": "system", "function": "tool"}
_MEDIA = (
    *("image_url", "input_audio", "file", "source", "inlineData", "inline_data", "fileData", "file_data"),
    *("image", "document", "video", "audio"),
)


class Prompt(NamedTuple):
    """What a model is given, still as it was sent. `parts_of` and `messages_of` convert an item of each."""

    system: list[Any]
    items: list[Any]
    body_bytes: int = 0


def prompt_of(body: Mapping[str, Any], body_bytes: int = 0) -> Prompt:
    system = next(filter(None, map(body.get, SYSTEM_FIELDS)), None)
    items = next(filter(None, map(body.get, _INPUT)), None)
    if isinstance(items, list) and items and isinstance(items[0], int):  # It is in tokens.
        items = []
    return Prompt(_listed(at(system, "parts") or system), _listed(items), body_bytes)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def messages_of(item: Any) -> Iterator[Object]:
    """Yield the messages that one item of a request stands for."""
    match item:
        case {"type": "function_call" | "custom_tool_call"}:
            arguments = item.get("arguments", item.get("input"))
            yield _message("assistant", [tool_call(item.get("call_id"), item.get("name"), arguments)])
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            yield _message("tool", [_result(item.get("call_id"), item.get("output"))])
        case {"type": "reasoning"}:
            texts = [at(block, "text") for block in _listed(item.get("summary"))]
            if parts := [{"type": "reasoning", "content": text} for text in texts if text]:
                yield _message("assistant", parts)
        case {"role": "tool" | "function", "content": content}:
            yield _message("tool", [_result(item.get("tool_call_id"), content)])
        case {"role": _} | {"parts": _}:
            yield from _of_turn(item)
        case {"type": str()}:  # An item that the provider made, such as a search of the web.
            yield _message("assistant", list(parts_of(item)))
        case _:
            yield _message("user", list(parts_of(item)))


def _of_turn(turn: Object) -> Iterator[Object]:
    role = str(turn.get("role") or "user")
    blocks = _listed(turn.get("parts", turn.get("content")))
    parts = [part for block in blocks for part in parts_of(block)]
    parts += [{"type": "blob", "modality": "image"} for _ in _listed(turn.get("images"))]
    for call in _listed(turn.get("tool_calls")):
        function = at(call, "function") or at(call, "custom")
        arguments = at(function, "arguments") or at(function, "input")
        parts.append(tool_call(at(call, "id"), at(function, "name"), arguments))
    # Anthropic, Bedrock and Gemini send a tool's result as the user's.
    if results := [part for part in parts if part["type"] == "tool_call_response"]:
        yield _message("tool", results)
    if len(parts) > len(results) or not results:
        yield _message(_ROLES.get(role, role), [p for p in parts if p["type"] != "tool_call_response"])


def parts_of(block: Any) -> Iterator[Object]:
    """Yield the part that one block of content stands for. The bytes of an image or a file are left out."""
    match block:
        case "" | None | {"cachePoint": _} | {"type": "redacted_thinking"}:
            pass
        case (
            {"thought": True, "text": text}
            | {"type": "thinking", "thinking": text}
            | {"reasoningContent": {"reasoningText": {"text": text}}}
        ):
            yield {"type": "reasoning", "content": text}
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            yield {"type": "text", "content": text}
        case {"toolUse": dict(use)} | ({"type": "tool_use"} as use):
            yield tool_call(use.get("id") or use.get("toolUseId"), use.get("name"), use.get("input"))
        case {"functionCall": dict(call)} | {"function_call": dict(call)}:
            yield tool_call(call.get("id"), call.get("name"), call.get("args"))
        case {"toolResult": dict(result)} | ({"type": "tool_result"} as result):
            yield _result(result.get("tool_use_id") or result.get("toolUseId"), result.get("content"))
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            yield _result(result.get("id"), result.get("response"))
        case {"json": value}:
            yield {"type": "text", "content": value}
        case dict() if key := next((key for key in _MEDIA if block.get(key)), None):
            yield _media(block, key)
        case dict():
            yield {**block, "type": str(block.get("type", "unknown"))}
        case _:
            yield {"type": "text", "content": block}


def _media(block: Object, key: str) -> Object:
    held = block[key]
    kind = at(held, "mimeType") or at(held, "mime_type") or block.get("type") or key
    modality = next((word for word in ("image", "audio", "video") if word in str(kind)), "document")
    uri = held if isinstance(held, str) else at(held, "url") or at(held, "fileUri")
    if isinstance(uri, str) and "://" in uri[:20]:
        # The query of a signed address is a credential.
        return {"type": "uri", "modality": modality, "uri": uri.partition("?")[0]}
    return {"type": "blob", "modality": modality}


def tool_call(call_id: object, name: object, arguments: object) -> Object:
    read = parsed(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    return {
        "type": "tool_call",
        "id": call_id,
        "name": name,
        "arguments": read if isinstance(read, dict) else arguments,
    }


def _result(call_id: object, content: object) -> Object:
    if isinstance(content, list):
        blocks = [part for block in content for part in parts_of(block)]
        values = [
            part["content"] if part["type"] == "text" and "content" in part else part for part in blocks
        ]
        content = values[0] if len(values) == 1 else values
    return {"type": "tool_call_response", "id": call_id, "response": content}


def _message(role: str, parts: list[Object]) -> Object:
    return {"role": role, "parts": parts}
