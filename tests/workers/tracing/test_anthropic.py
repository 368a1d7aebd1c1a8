"""The real `anthropic` SDK, whose API leaves cached tokens out of its count of the input."""

import pytest

AGENT = """
    import json, threading
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
    import anthropic
    from evalfleet import Eval

    USAGE = {"input_tokens": 100, "cache_read_input_tokens": 700, "cache_creation_input_tokens": 200}
    MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mine"}
    WHOLE = {
        **MESSAGE,
        "content": [{"type": "text", "text": "shipped"}],
        "stop_reason": "end_turn",
        "usage": {**USAGE, "output_tokens": 50},
    }
    EVENTS = {
        "message_start": {"message": {**MESSAGE, "content": [], "usage": {**USAGE, "output_tokens": 1}}},
        "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
        "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": "shipped"}},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 50}},
        "message_stop": {},
    }
    STREAM = "".join(f"event: {k}\\ndata: {json.dumps({'type': k, **v})}\\n\\n" for k, v in EVENTS.items())

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            streamed = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("stream")
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
            self.end_headers()
            self.wfile.write((STREAM if streamed else json.dumps(WHOLE)).encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    ADDRESS = {"base_url": f"http://127.0.0.1:{server.server_port}", "api_key": "none"}
    REQUEST = {"model": "mine", "max_tokens": 99, "messages": [{"role": "user", "content": "Where is A100?"}]}
    blocking, awaited = anthropic.Anthropic(**ADDRESS), anthropic.AsyncAnthropic(**ADDRESS)

    async def agent(how):
        if how == "blocking":
            return blocking.messages.create(**REQUEST).content[0].text
        if how == "awaited":
            return (await awaited.messages.create(**REQUEST)).content[0].text
        if how == "events":
            events = [event async for event in await awaited.messages.create(**REQUEST, stream=True)]
            return events[2].delta.text
        async with awaited.messages.stream(**REQUEST) as stream:
            return await stream.get_final_text()

    claude = Eval(
        "claude",
        data=[dict(id=how, input=how, expected="shipped") for how in ("blocking", "awaited", "events", "helper")],
        task=agent,
        prices={"mine": {"input": 10, "output": 50, "cached": 1, "cache_write": 12}},
    )
"""


@pytest.mark.framework
def test_each_way_to_call_counts_and_prices_the_tokens_that_were_served(project):
    project.write("claude_eval.py", AGENT)
    project.run("run", "claude_eval.py")
    served = {
        "exact_match": 1,
        "llm_calls": 1,
        "input_tokens": 1000,
        "cached_tokens": 700,
        "output_tokens": 50,
        "cost_usd": pytest.approx((100 * 10 + 700 * 1 + 200 * 12 + 50 * 50) / 1e6),
    }
    counted = {how: row["scores"] | row["usage"]["models"]["mine"] for how, row in project.results().items()}
    assert {how: {key: found[key] for key in served} for how, found in counted.items()} == dict.fromkeys(
        ("blocking", "awaited", "events", "helper"), served
    )
