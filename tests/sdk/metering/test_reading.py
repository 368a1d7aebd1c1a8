"""Reading messages and usage out of each provider's requests and replies, as plain functions."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet._boundary.metering.answers import Answer
from evalfleet._boundary.metering.prompts import messages_of, parts_of, prompt_of
from evalfleet._boundary.metering.stream_usage import WithoutUsage, asking_for_usage
from evalfleet._boundary.request import Request
from evalfleet._boundary.rules.models import model_endpoint, model_of
from evalfleet_workers.tracing.prices import counts_of

ARGS, TEXT_ARGS = {"id": "A100"}, '{"id": "A100"}'
PNG = "iVBORw0KGgo="
CALL = {"type": "tool_call", "id": "c1", "name": "lookup", "arguments": ARGS}
CONVERSATION = [
    {"role": "user", "parts": [{"type": "text", "content": "Where?"}, {"type": "blob", "modality": "image"}]},
    {"role": "assistant", "parts": [CALL]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "shipped"}]},
]
OPENAI_CALL = {"id": "c1", "function": {"name": "lookup", "arguments": TEXT_ARGS}}
OPENAI_ITEM = {"type": "function_call", "call_id": "c1", "name": "lookup", "arguments": TEXT_ARGS}
CLAUDE_USE = {"type": "tool_use", "id": "c1", "name": "lookup", "input": ARGS}
BEDROCK_USE = {"toolUse": {"toolUseId": "c1", "name": "lookup", "input": ARGS}}
GEMINI_CALL = {"functionCall": {"id": "c1", "name": "lookup", "args": ARGS}}


def turn(role, *blocks, key="content"):
    return {"role": role, key: list(blocks)}


REQUESTS = {
    "openai chat": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            turn(
                "user",
                {"type": "text", "text": "Where?"},
                {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
            ),
            {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "shipped"},
        ]
    },
    "openai responses": {
        "instructions": "Be brief.",
        "input": [
            turn("user", {"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": PNG}),
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
            OPENAI_ITEM,
            {"type": "function_call_output", "call_id": "c1", "output": "shipped"},
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            turn("user", {"type": "text", "text": "Where?"}, {"type": "image", "source": {"data": PNG}}),
            turn("assistant", CLAUDE_USE),
            turn("user", {"type": "tool_result", "tool_use_id": "c1", "content": "shipped"}),
        ],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
        "messages": [
            turn("user", {"text": "Where?"}, {"image": {"format": "png", "source": {"bytes": PNG}}}),
            turn("assistant", BEDROCK_USE),
            turn("user", {"toolResult": {"toolUseId": "c1", "content": [{"text": "shipped"}]}}),
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            turn(
                "user",
                {"text": "Where?"},
                {"inlineData": {"mimeType": "image/png", "data": PNG}},
                key="parts",
            ),
            turn("model", GEMINI_CALL, key="parts"),
            turn("user", {"functionResponse": {"id": "c1", "response": "shipped"}}, key="parts"),
        ],
    },
    "ollama": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Where?", "images": [PNG]},
            {
                "role": "assistant",
                "tool_calls": [{"id": "c1", "function": {"name": "lookup", "arguments": ARGS}}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "shipped"},
        ]
    },
}


def converted(body):
    system, items, _ = prompt_of(body)
    parts = [part for block in system for part in parts_of(block)]
    return [{"role": "system", "parts": parts}] * bool(parts) + [
        m for item in items for m in messages_of(item)
    ]


@pytest.mark.parametrize("form", REQUESTS)
def test_every_providers_request_gives_the_same_conversation(form):
    system = {"role": "system", "parts": [{"type": "text", "content": "Be brief."}]}
    assert converted(REQUESTS[form]) == [system, *CONVERSATION]


def test_a_signed_address_loses_its_signature():
    block = {"type": "image_url", "image_url": {"url": "https://files.example.com/a.png?sig=abc"}}
    assert list(parts_of(block)) == [
        {"type": "uri", "modality": "image", "uri": "https://files.example.com/a.png"}
    ]


def events(*documents):
    return "".join(f"data: {json.dumps(document)}\r\n\r\n" for document in documents).encode()


def whole(*documents):
    return "\n".join(map(json.dumps, documents)).encode()


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


REPLIES = {
    "openai chat": whole(
        {
            "choices": [
                {"message": {"reasoning_content": "Hm.", "content": "Sí.", "tool_calls": [OPENAI_CALL]}}
            ]
        }
    ),
    "openai chat stream": events(
        delta(reasoning="Hm."),
        delta(content="S"),
        delta(content="í."),
        delta(tool_calls=[{"index": 0, "id": "c1", "function": {"name": "lookup", "arguments": '{"id"'}}]),
        delta(tool_calls=[{"index": 0, "function": {"arguments": ': "A100"}'}}]),
    ),
    "openai responses stream": events(
        {"item": {"type": "reasoning", "id": "r", "summary": [{"text": "Hm."}]}},
        {"type": "response.output_text.delta", "item_id": "m", "delta": "Sí."},
        {"response": {"output": [{"type": "message", "id": "m", "content": [{"text": "Sí."}]}, OPENAI_ITEM]}},
    ),
    "anthropic": whole(
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Sí."}, CLAUDE_USE]}
    ),
    "anthropic stream": events(
        {"index": 0, "delta": {"thinking": "Hm."}},
        {"index": 1, "delta": {"text": "Sí."}},
        {"index": 2, "content_block": {**CLAUDE_USE, "input": {}}},
        {"index": 2, "delta": {"partial_json": TEXT_ARGS}},
    ),
    "bedrock": whole(
        {
            "output": {
                "message": turn(
                    "assistant",
                    {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                    {"text": "Sí."},
                    BEDROCK_USE,
                )
            }
        }
    ),
    "gemini stream": events(
        *(
            {"candidates": [{"content": {"parts": [part]}}]}
            for part in ({"text": "Hm.", "thought": True}, {"text": "S"}, {"text": "í."}, GEMINI_CALL)
        )
    ),
    "ollama stream": whole(
        {"message": {"thinking": "Hm."}},
        {"message": {"content": "Sí."}},
        {"message": {"tool_calls": [{"id": "c1", "function": {"name": "lookup", "arguments": ARGS}}]}},
    ),
}


def heard(reply, size=10**6):
    answer = Answer({})
    for start in range(0, len(reply), size):
        answer.feed(reply[start : start + size])
    answer.finish()
    return answer


@pytest.mark.parametrize("form", REPLIES)
def test_every_providers_reply_gives_the_same_message_however_it_is_cut(form):
    parts = [{"type": "reasoning", "content": "Hm."}, {"type": "text", "content": "Sí."}, CALL]
    for size in (1, 7, 10**6):
        assert [message["parts"] for message in heard(REPLIES[form], size).messages()] == [parts]


@pytest.mark.parametrize(
    "reply",
    [
        whole({"usage": {"billed_units": {"input_tokens": 30, "output_tokens": 4}}}),
        whole({"usage": {"total_input_tokens": 30, "total_output_tokens": 3, "total_thought_tokens": 1}}),
        events({"choices": [], "x_groq": {"usage": {"prompt_tokens": 30, "completion_tokens": 4}}}),
        events(
            {"message": {"usage": {"input_tokens": 30, "output_tokens": 1}}},
            {"usage": {"input_tokens": 0, "cache_read_input_tokens": None, "output_tokens": 4}},
        ),
    ],
    ids=["cohere", "gemini interactions", "groq", "a later event that knows only the output"],
)
def test_usage_is_found_where_providers_put_it(reply):
    counts = counts_of(heard(reply).usage, "http://127.0.0.1/v1")
    assert (counts["input_tokens"], counts["output_tokens"]) == (30, 4)


KEYS = (
    "type role content parts text messages system input tool_calls function arguments name id index choices delta "
    "message usage prompt_tokens input_tokens promptTokenCount promptTokensDetails modality output response item "
    "candidates toolUse content_block start image_url model predictions finish_reason service_tier partial_json"
)
ANY_JSON = st.recursive(
    st.sampled_from(
        [None, True, -1, 3, 1e400, "", "x", "text", "tool", "tool_use", "function_call", "reasoning"]
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=5)
    ),
    max_leaves=15,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(ANY_JSON, ANY_JSON)
def test_no_request_or_reply_makes_the_reading_raise(one, other):
    assert all("parts" in message for message in converted({"system": one, "messages": other}))
    answer = heard(events(one, other, {"usage": one}, {"choices": [{"delta": other}]}))
    assert all("parts" in message for message in answer.messages())
    assert all(count >= 0 for count in counts_of(answer.usage, "http://127.0.0.1/v1").values())


def posted(path, body, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Request("POST", f"https://models.example.com{path}", headers.items, body)


@pytest.mark.parametrize(
    ("path", "body", "model", "operation"),
    [
        ("/openai/deployments/mine/chat/completions", {"messages": []}, "mine", "chat"),
        ("/v1beta/models/gemini-2.5-pro:streamGenerateContent", {"contents": []}, "gemini-2.5-pro", "chat"),
        (
            "/model/arn%3Aaws%3Aprofile%2Fus.amazon.nova%3A0/converse",
            {"messages": []},
            "us.amazon.nova:0",
            "chat",
        ),
        ("/embed", {"inputs": "a"}, None, "embeddings"),
        ("/v1/messages/count_tokens", {"model": "m", "messages": []}, "m", None),
        ("/api/generate", {"model": "m", "keep_alive": 0}, "m", None),
        (
            "/v1/audio/transcriptions",
            b'form-data; name="model"\r\n\r\nwhisper-1\r\n--\r\nform-data; name="file"',
            "whisper-1",
            "generate_content",
        ),
    ],
)
def test_the_model_and_the_operation_of_a_request(path, body, model, operation):
    request = posted(path, body, **{"content-type": "multipart/form-data"})
    assert (model_of(request), model_endpoint(request).operation) == (model, operation)


def test_only_a_stream_that_lacks_usage_and_is_not_signed_is_changed():
    def sent(path="/v1/chat/completions", authorization="Bearer k", **body):
        changed = asking_for_usage(posted(path, body, authorization=authorization), "url")
        return changed and json.loads(changed)["stream_options"]

    assert sent(stream=True) == sent(stream=True, stream_options=None) == {"include_usage": True}
    assert sent(stream=True, stream_options={"a": 1, "include_usage": False}) == {
        "a": 1,
        "include_usage": True,
    }
    assert sent(stream=True, stream_options={"include_usage": True}) is None
    assert sent() is sent("/v1/messages", stream=True) is None
    assert sent(stream=True, authorization="AWS4-HMAC-SHA256 Credential=a") is None


def test_the_agent_gets_the_very_bytes_of_a_stream_without_usage():
    chunks = [delta(content='say "usage": null, twice'), {**delta(), "usage": {"prompt_tokens": 1}}]
    asked = events({**chunks[0], "usage": None}, chunks[1], {"choices": [], "usage": {"prompt_tokens": 1}})
    asked += b": ping\n\ndata: [DONE]"
    for size in (1, 7, 10**6):
        without = WithoutUsage()
        got = b"".join(without.filter(asked[at : at + size]) for at in range(0, len(asked), size))
        assert got + without.rest() == events(*chunks) + b": ping\n\ndata: [DONE]"
