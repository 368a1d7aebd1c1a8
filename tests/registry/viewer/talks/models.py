"""The models of `talks_eval.py`: a script for OpenAI's API, and a server whose replies have reasoning."""

import json
from collections import Counter

from evalfleet.testing import Reply
from tests.support.model_apis import ModelApis, _events, _Handler

SHIPPED, ORDER = "It has shipped.", {"order": "A100"}


def script():
    asked = Counter()

    def answer(messages):
        part, last = messages[0]["content"].split()[0], messages[-1]
        said = last["content"] if isinstance(last["content"], str) else json.dumps(last["content"])
        asked[said] += 1
        if part == "Guard:":
            return "safe"
        if part == "Triage:":
            return Reply(tool_calls=[{"name": "transfer_to_clerk"}])
        if part == "Boss:" and last["role"] == "tool":
            return f"The clerk says: {said}"
        if part == "Boss:":
            return Reply(tool_calls=[{"name": "clerk", "args": {"input": "Find A100"}}])
        if "playing a person" in messages[0]["content"]:
            return "Hello" if len(messages) == 2 else "Thanks"
        if part != "Support:":
            return '{"reason": "It is.", "choice": "pass"}'
        if said == "Break":
            return Reply("The prompt is refused.", status=400)
        if said == "Busy" and asked[said] == 1:
            return Reply(status=429, retry_after_s=0.1)
        if "has shipped" in said:
            return SHIPPED
        if "A100" in said or last["role"] == "tool":
            return Reply(tool_calls=[{"name": "look_up", "args": ORDER}])
        return f"You said {said}."

    return answer


class Reasoner(ModelApis):
    """Anthropic's streamed messages and OpenAI's responses. Each thinks and calls a tool, then thinks and answers."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _Reasoning


class _Reasoning(_Handler):
    def do_POST(self):
        is_last = b"has shipped" in self.rfile.read(int(self.headers["Content-Length"]))
        thought = "That settles it." if is_last else "I need the order."
        self.reply(200, *(_claude if self.path.endswith("/messages") else _response)(thought, is_last))


def _claude(thought, is_last):
    use = {"type": "tool_use", "id": "toolu_1", "name": "look_up", "input": {}}
    blocks = [
        (
            {"type": "thinking", "thinking": "", "signature": "s"},
            {"type": "thinking_delta", "thinking": thought},
        ),
        ({"type": "text", "text": ""}, {"type": "text_delta", "text": SHIPPED})
        if is_last
        else (use, {"type": "input_json_delta", "partial_json": json.dumps(ORDER)}),
    ]
    usage = {"input_tokens": 9, "output_tokens": 9}
    head = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5",
        "content": [],
    }
    events = [{"type": "message_start", "message": head | {"usage": usage}}]
    for index, (block, delta) in enumerate(blocks):
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    ending = {"stop_reason": "end_turn" if is_last else "tool_use"}
    return _events(
        [*events, {"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    )


def _response(thought, is_last):
    text = {"type": "output_text", "text": SHIPPED, "annotations": []}
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": thought}]},
        {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
        if is_last
        else {
            "type": "function_call",
            "call_id": "call_1",
            "name": "look_up",
            "arguments": json.dumps(ORDER),
        },
    ]
    usage = {"input_tokens": 9, "output_tokens": 9, "total_tokens": 18}
    return [{"id": "resp_1", "object": "response", "status": "completed", "output": output, "usage": usage}]
