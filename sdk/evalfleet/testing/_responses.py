"""OpenAI's Responses API in terms of chat completions, so that one script serves both."""

from collections.abc import Iterator, Mapping
from typing import Any


def as_messages(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a request's input as chat messages, in which all that the model said in one turn is one message."""
    given = request["input"]
    messages = [{"role": "system", "content": text} for text in [request.get("instructions")] if text]
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if item.get("type") == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif "role" in item:
            messages.append({"role": item["role"], "content": item["content"]})
    return messages


def as_response(completion: Mapping[str, Any]) -> dict[str, Any]:
    message, usage = completion["choices"][0]["message"], completion["usage"]
    output: list[dict[str, Any]] = [
        {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    if message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        output.insert(
            0, {"type": "message", "id": f"msg_{completion['id']}", "role": "assistant", "content": [text]}
        )
    return {
        "id": f"resp_{completion['id']}",
        "object": "response",
        "created_at": completion["created"],
        "model": completion["model"],
        "status": "completed",
        "output": [item | {"status": "completed"} for item in output],
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"],
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def response_events(response: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [event | {"sequence_number": number} for number, event in enumerate(_events(response))]


def _events(response: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    yield {"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}
    for index, item in enumerate(response["output"]):
        at, is_text = {"output_index": index, "item_id": item["id"]}, item["type"] == "message"
        empty: dict[str, Any] = {"content": []} if is_text else {"arguments": ""}
        yield {"type": "response.output_item.added", **at, "item": item | empty}
        if is_text:
            part, at = item["content"][0], at | {"content_index": 0}
            yield {"type": "response.content_part.added", **at, "part": part | {"text": ""}}
            yield {"type": "response.output_text.delta", **at, "delta": part["text"], "logprobs": []}
        else:
            yield {"type": "response.function_call_arguments.delta", **at, "delta": item["arguments"]}
        yield {"type": "response.output_item.done", **at, "item": item}
    yield {"type": "response.completed", "response": response}
