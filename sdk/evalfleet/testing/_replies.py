"""Scripted replies, and their form in the chat completions API."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Reply:
    """What the server answers to one request. Token counts that are not given are counts of words."""

    text: str | None = None
    _: KW_ONLY
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """Each is `{name, args}`. `args` that are text are sent as they are, so they can be malformed."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    """The part of `input_tokens` that came from the cache."""
    status: int = 200
    """Any other status is an HTTP error, with `text` as its message."""
    retry_after_s: float | None = None
    disconnect: bool = False
    """Close the connection without an answer."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None):
            raise InputError(f"A reply is text or a Reply, not {quote(self.text)}.")
        if not isinstance(self.tool_calls, list | tuple) or not all(
            isinstance(call, Mapping) and "name" in call for call in self.tool_calls
        ):
            raise InputError(f"tool_calls must be a list of {{name, args}}, not {quote(self.tool_calls)}.")


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def completion(reply: Reply, request: Mapping[str, Any]) -> dict[str, Any]:
    calls = [_tool_call(call) for call in reply.tool_calls]
    read, written = reply.input_tokens, reply.output_tokens
    if read is None:
        read = max(reply.cached_tokens, sum(len(text_of(message).split()) for message in request["messages"]))
    if written is None:
        written = len((reply.text or "").split())
        written += sum(1 + len(call["function"]["arguments"].split()) for call in calls)
    message = {"role": "assistant", "content": reply.text, **({"tool_calls": calls} if calls else {})}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.get("model", "scripted"),
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        },
    }


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    args = call.get("args", {})
    return {
        "id": call.get("id") or f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": call["name"], "arguments": args if isinstance(args, str) else json.dumps(args)},
    }


def chunks(whole: Mapping[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """A completion as it is streamed, with the text and each call's arguments in two pieces."""
    head = {**whole, "object": "chat.completion.chunk", "usage": None}
    choice = whole["choices"][0]
    deltas: list[dict[str, Any]] = [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in _halves(choice["message"]["content"] or "") if piece]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        first, rest = _halves(call["function"]["arguments"])
        deltas.append(
            {"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": first}}]}
        )
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
    for delta in deltas:
        yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield {**head, "choices": [], "usage": whole["usage"]}


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]
