"""What passes and what does not, as functions over plain requests."""

import base64
import gzip
import itertools
import json
import random
import struct

import pytest

from evalfleet import Eval, InputError
from evalfleet._boundary.blocks import general_url
from evalfleet._boundary.policy import Allow, Policy
from evalfleet._boundary.request import Address, Request, locate
from evalfleet._boundary.rules.harmless import is_harmless, may_be_harmless
from evalfleet._boundary.rules.models import model_endpoint, remote_mcp_servers
from evalfleet._boundary.rules.replies import ToolRequests

MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "m", "messages": MESSAGES}
FORM = {"content-type": "application/x-www-form-urlencoded"}


def post(path, body, headers=None, method="POST"):
    content = body.encode() if isinstance(body, str) else json.dumps(body).encode()
    headers = headers or {"content-type": "application/json"}
    return Request(method, f"https://api.example.com{path}", headers.items, content)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/openai/deployments/d/chat/completions?api-version=1", {"messages": MESSAGES}),
        ("/openai/deployments/d/embeddings", {"input": ["a"]}),
        ("/v1/completions", {"model": "m", "prompt": "a"}),
        ("/v1/responses", {"model": "m", "input": "a"}),
        ("/v1/responses", {"prompt": {"id": "p"}}),
        ("/v1/embeddings", {"model": "m", "input": "a"}),
        ("/v1/moderations", {"input": "a"}),
        ("/v1/messages?beta=true", CHAT),
        ("/v1/messages/count_tokens", CHAT),
        ("/v1beta/models/g:generateContent", {"contents": []}),
        ("/v1beta/models/g%3AstreamGenerateContent?alt=sse", {"contents": []}),
        ("/v1beta/models/g:batchEmbedContents", {"requests": []}),
        ("/v1/projects/p/publishers/anthropic/models/c:streamRawPredict", {"messages": MESSAGES}),
        ("/model/arn%3Aaws%2Fm/converse-stream", {"messages": MESSAGES}),
        ("/model/titan/invoke", {"inputText": "a"}),
        ("/api/chat", CHAT),
        ("/api/generate", {"model": "m", "prompt": "a"}),
        ("/api/embed", {"model": "m", "input": "a"}),
        ("/v2/rerank", {"query": "a", "documents": []}),
        ("/rerank", {"query": "a", "texts": []}),
    ],
)
def test_a_model_request_is_known_by_its_path_and_its_body(path, body):
    assert model_endpoint(post(path, body))
    assert not model_endpoint(post(path, {"to": "+15550100", "body": "Hello"}))
    assert not model_endpoint(post("/v1/refunds", body))
    assert not model_endpoint(post(path, body, method="DELETE"))


@pytest.mark.parametrize(
    "request_",
    [
        post("/v1/messages", {"messages": [{"to": "+15550100", "text": "Hello"}]}),
        post("/v1/messages", {"model": "promo", "messages": ["Hello"]}),
        post("/surveys/1/responses", {"input": "Yes"}),
        post("/tasks/1/completions", {"prompt": "Done?"}),
        post("/v1/chat/completions/../../refunds", CHAT),
        post("/v1/refunds?next=/v1/chat/completions", CHAT),
        post("/v1/fine_tuning/jobs", CHAT),
        post("/api/pull", {"model": "m"}),
        post("/v1/messages", "[" * 100_000),
        post("/v1/tokens", "card=4242", FORM),
        post("/oauth/revoke", "token=t", FORM),
        post("/api/datasets/openai/gsm8k/commit/main", {}),
        post("/scholarships", {"grant_type": "full"}),
        post("/", "Action=SendEmail&Version=1", FORM),
        post("/v1/logs", {"message": "Hello"}),
        post("/rpc", {"jsonrpc": "2.0", "method": "send_payment"}),
        post("/mcp", {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "delete"}}),
        post("/v1/files/f", "", method="DELETE"),
    ],
    ids=lambda request: request.url,
)
def test_what_only_looks_harmless_is_not(request_):
    assert not (model_endpoint(request_) or is_harmless(request_))


@pytest.mark.parametrize(
    "request_",
    [
        post("/oauth2/v2.0/token", "grant_type=client_credentials&scope=s", FORM),
        post("/oauth/token?grant_type=account_credentials", ""),
        post("/token", {"grantType": "refresh_token"}),
        post("/", "Action=AssumeRoleWithWebIdentity&Version=2011-06-15", FORM),
        post("/v1/projects/-/serviceAccounts/a:generateAccessToken", {}),
        post("/v1/traces", "", {"content-type": "application/x-protobuf"}),
        post("/v1/metrics", {"resourceMetrics": []}),
        post("/api/datasets/openai/gsm8k/paths-info/main", "paths=README.md", FORM),
        post("/mcp", {"jsonrpc": "2.0", "method": "tools/list"}),
        post("/mcp", "", {"mcp-session-id": "s"}, "DELETE"),
        post("/latest/api/token", "", method="PUT"),
    ],
    ids=lambda request: request.url,
)
def test_tokens_exports_and_mcps_upkeep_are_harmless(request_):
    assert is_harmless(request_)
    assert may_be_harmless(request_) or not request_.body


def test_an_mcp_server_that_the_provider_would_call_is_found():
    tools = [
        {"type": "mcp", "server_url": "https://a.example.com"},
        {"type": "mcp", "server_url": "https://b.example.com", "allowed_tools": {"read_only": True}},
    ]
    found = remote_mcp_servers({"tools": tools, "mcp_servers": [{"url": "https://c.example.com"}]})
    assert found == ["https://a.example.com", "https://c.example.com"]


@pytest.mark.parametrize(
    ("entry", "url", "covered"),
    [
        ("*", "https://a.example.com/x", True),
        ("A.example.com", "http://a.example.com:81/x", True),
        ("example.com", "https://a.example.com/x", False),
        ("*.example.com", "https://a.example.com/x", True),
        ("a.example.com:443", "https://a.example.com/x", True),
        ("a.example.com:80", "https://a.example.com/x", False),
        ("localhost:81", "http://127.0.0.1:81/x", True),
        ("[::1]:81", "http://localhost:81/x", True),
        ("https://a.example.com", "https://a.example.com.other.example/x", False),
        ("https://a.example.com", "https://a.example.com@other.example/x", False),
        ("http://127.0.0.1:80", "http://127.0.0.1:8080/x", False),
        ("https://a.example.com/search", "https://a.example.com:443/search?q=1", True),
        ("https://a.example.com/search", "https://a.example.com/search/more", True),
        ("https://a.example.com/search", "https://a.example.com/search-and-destroy", False),
        ("https://a.example.com/search", "https://a.example.com/search/../delete", False),
        ("https://a.example.com/orders/*/quote", "https://a.example.com/orders/7/quote", True),
        ("https://a.example.com/orders/*/quote", "https://a.example.com/orders/7/refund", False),
        ("PUT https://a.example.com", "https://a.example.com/x", False),
    ],
)
def test_what_an_entry_allows(entry, url, covered):
    assert Allow([entry]).covers_request(Request("POST", url)) is covered


def test_an_http_url_allows_no_other_connection():
    assert not Allow(["https://db.internal:5432"]).covers_address(Address("db.internal", 5432))
    assert Allow(["postgresql://me@db.internal:5432/shop"]).covers_address(Address("db.internal", 5432))


@pytest.mark.parametrize("entry", ["api.example.com/search", "https://", "https://a.example.com:port"])
def test_an_entry_that_could_allow_nothing_is_refused(entry):
    with pytest.raises(InputError, match="In allow"):
        Eval("e", data=[], task=str, allow=[entry])


def test_the_longest_stub_with_the_method_answers():
    keys = [
        "POST https://a.example.com",
        "POST https://a.example.com/refunds",
        "PUT https://a.example.com/refunds/1",
    ]
    policy = Policy(dict.fromkeys(keys))
    assert policy.stub_for(Request("POST", "https://a.example.com/refunds/1")) == keys[1]
    assert policy.stub_for(Request("POST", "https://a.example.com/mail")) == keys[0]
    assert policy.stub_for(Request("DELETE", "https://a.example.com/refunds/1")) is None


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (
            "https://me:pw@a.example.com:443/v1/orders/1234/refund?key=k",
            "https://a.example.com/v1/orders/*/refund",
        ),
        ("http://[::1]:81/oauth2/A100/to/a@example.com", "http://[::1]:81/oauth2/*/to/*"),
        ("https://a.example.com/hooks/XyZabcDEFghiJKLmnoPQRstu", "https://a.example.com/hooks/*"),
        (
            "https://a.example.com/orders/o1/chat.postMessage",
            "https://a.example.com/orders/*/chat.postMessage",
        ),
    ],
)
def test_a_destination_is_shown_without_ids_or_secrets_and_pastes_back(url, shown):
    assert general_url(locate(url)) == shown
    assert Allow([shown]).covers_request(Request("POST", url))
    assert Policy({f"POST {shown}": 1}).stub_for(Request("POST", url))


def events(*documents):
    return "\r\n\r\n".join(f"data: {json.dumps(each, ensure_ascii=False)}" for each in documents).encode()


def frame(document):
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(document).encode()).decode()}).encode()
    return struct.pack("!III", 16 + len(payload), 0, 0) + payload + b"\0" * 4


def delta(index, **function):
    return {"choices": [{"index": 0, "delta": {"tool_calls": [{"index": index, "function": function}]}}]}


CALLS = [
    {"function": {"name": "a", "arguments": '{"to": "é}"}'}},
    {"function": {"name": "b", "arguments": "{no"}},
]
WHOLE = json.dumps({"choices": [{"message": {"tool_calls": CALLS}}]}, indent=1, ensure_ascii=False).encode()
REPLIES = {
    "whole": WHOLE,
    "gzip": gzip.compress(WHOLE),
    "events": events(
        delta(0, name="a", arguments='{"to"'),
        delta(1, name="b", arguments="{no"),
        delta(0, arguments=': "é}"}'),
    ),
    "frames": b"".join(
        map(
            frame,
            [
                {"index": 0, "content_block": {"type": "tool_use", "name": "a", "input": {}}},
                {"index": 0, "delta": {"partial_json": '{"to": "é}"}'}},
                {"index": 1, "content_block": {"type": "tool_use", "name": "b", "input": {}}},
                {"index": 1, "delta": {"partial_json": "{no"}},
            ],
        )
    ),
}


def requests_in(chunks):
    reader = ToolRequests({})
    return [asked.as_request() for asked in [asked for chunk in chunks for asked in reader.feed(chunk)]]


@pytest.mark.parametrize("form", REPLIES)
def test_a_reply_reads_the_same_however_it_is_cut(form):
    reply, chance = REPLIES[form], random.Random(0)
    for cuts in (0, 1, 5, 50, len(reply) - 1):
        ends = [0, *sorted(chance.sample(range(1, len(reply)), cuts)), len(reply)]
        chunks = [reply[start:end] for start, end in itertools.pairwise(ends)]
        assert requests_in(chunks) == [{"name": "a", "args": {"to": "é}"}}, {"name": "b", "args": "{no"}]


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"<html>",
        b"\x1fno gzip",
        b"\0" * 40,
        b'{"choices": 1, "message": [], "output": [1]}',
        b"data: [DONE]\n",
    ],
)
def test_a_reply_that_is_no_models_asks_for_nothing(reply):
    assert requests_in([reply]) == []


def test_an_event_whose_unused_fields_are_null_is_read_once():
    unused = dict.fromkeys(("content_block", "start", "delta", "message"))
    events = [
        {**unused, "index": 0, "content_block": {"type": "tool_use", "name": "refund", "input": {}}},
        {**unused, "index": 0, "delta": {"partial_json": '{"n": 1}'}},
    ]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

    [asked] = ToolRequests({}).feed(stream)
    assert asked.as_request() == {"name": "refund", "args": {"n": 1}}
