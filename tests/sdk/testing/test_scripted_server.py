import json

import httpx
import pytest

from evalfleet import InputError
from evalfleet.testing import Reply, ScriptedServer

CALL = Reply(tool_calls=[{"name": "f", "args": {"x": 1}}], input_tokens=10, output_tokens=3, cached_tokens=4)


@pytest.fixture(scope="module")
def client():
    with httpx.Client() as client:
        yield client


@pytest.fixture
def ask(client):
    def ask(server, text, turn=0, **body):
        messages = [{"role": "user", "content": text}, *[{"role": "assistant", "content": None}] * turn]
        return client.post(
            f"{server.url}/chat/completions", json={"model": "m", "messages": messages, **body}
        )

    return ask


def message(response):
    return response.json()["choices"][0]["message"]


def test_a_conversation_gets_the_reply_of_its_turn_in_any_order(ask):
    with ScriptedServer({"order": [CALL, "It shipped."], "": "Pardon?"}) as server:
        assert message(ask(server, "my order", turn=5))["content"] == "It shipped."
        (call,) = message(ask(server, [{"type": "text", "text": "my order"}]))["tool_calls"]
        assert call["function"] == {"name": "f", "arguments": '{"x": 1}'}
        assert message(ask(server, "hello"))["content"] == "Pardon?"
    assert server.usage == {"input_tokens": 13, "output_tokens": 6, "cached_tokens": 4, "llm_calls": 3}
    assert [request.body["model"] for request in server.requests] == ["m"] * 3
    with pytest.raises(httpx.TransportError):
        ask(server, "closed")


def test_a_stream_adds_up_to_the_reply(ask):
    with ScriptedServer(Reply("Let me look.", tool_calls=CALL.tool_calls)) as server:
        response = ask(server, "hi", stream=True, stream_options={"include_usage": True})
    *events, done = (event.removeprefix("data: ") for event in response.text.strip().split("\n\n"))
    *chunks, last = map(json.loads, events)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == "Let me look."
    assert "".join(c["function"]["arguments"] for d in deltas for c in d.get("tool_calls", ())) == '{"x": 1}'
    assert (last["usage"]["completion_tokens"], done) == (server.usage["output_tokens"], "[DONE]")


def test_failures_count_no_tokens(ask):
    with ScriptedServer(
        {"busy": Reply(status=429, retry_after_s=2), "gone": Reply(disconnect=True)}
    ) as server:
        busy, unknown = ask(server, "busy"), ask(server, "other")
        with pytest.raises(httpx.RemoteProtocolError):
            ask(server, "gone")
    assert (busy.status_code, busy.headers["retry-after"]) == (429, "2")
    assert unknown.status_code == 400 and "no key is part of 'other'" in unknown.text
    assert len(server.requests) == 3 and not any(server.usage.values())


@pytest.mark.parametrize("script", [[], [1], {"a": {"name": "f"}}])
def test_a_bad_script_is_refused(script):
    with pytest.raises(InputError):
        ScriptedServer(script)


@pytest.mark.framework
def test_the_responses_api_follows_the_same_script():
    import openai

    with ScriptedServer([CALL, "It shipped."]) as server:
        responses = openai.OpenAI(base_url=server.url, api_key="none").responses
        first = responses.create(model="m", instructions="Be brief.", input="my order")
        [call] = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "shipped"}
        with responses.stream(
            model="m", input=[{"role": "user", "content": "my order"}, call, result]
        ) as stream:
            said = [event.delta for event in stream if event.type == "response.output_text.delta"]

    assert (call.name, call.arguments, first.usage.input_tokens_details.cached_tokens) == ("f", '{"x": 1}', 4)
    assert said == ["It shipped."]
