import email.utils
import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from evalfleet._boundary.holding.streams import Stream, read_ahead
from evalfleet._boundary.incoming import Incoming, at_once
from evalfleet._boundary.rules import faults
from evalfleet._boundary.rules.faults import Fault
from tests.support.outside_world import _frame

GEMINI = {
    "error": {
        "code": 429,
        "message": "You exceeded your current quota, please check your plan and billing details.",
        "details": [
            {"violations": [{"quotaId": "GenerateContentInputTokensPerModelPerMinute"}]},
            {"retryDelay": "40s"},
        ],
    }
}


def error(message="", **more):
    return json.dumps({"error": {"message": message, **more}})


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        *((status, "<html>", "failed") for status in (408, 500, 502, 504)),
        *((status, "", "unavailable") for status in (503, 529)),
        (429, "", "quota"),
        (429, json.dumps(GEMINI), "quota"),
        (429, error(code="insufficient_quota"), "credit"),
        (400, error("Your credit balance is too low to access the API."), "credit"),
        (402, "", "credit"),
        (429, error("Request too large for gpt-4o on tokens per min (TPM)"), "too_large"),
        *((status, error("No."), None) for status in (200, 400, 401, 403, 404, 413, 422)),
    ],
)
def test_a_reply_is_judged(status, body, kind):
    fault = faults.of_reply(status, {}, body)
    assert (fault and fault.kind) == kind


@pytest.mark.parametrize(
    ("headers", "body", "wait_s"),
    [
        ({"retry-after": "7"}, "", 7),
        ({"retry-after": "1", "retry-after-ms": "250"}, "", 0.25),
        ({}, json.dumps(GEMINI), 40),
        *(({"retry-after": odd}, "", 0) for odd in ("soon", "-3", "nan", "inf", "")),
    ],
)
def test_the_wait_that_is_asked_for(headers, body, wait_s):
    assert faults.of_reply(429, headers, body).retry_after_s == wait_s


def test_a_wait_until_a_date():
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert faults.retry_after_s({"retry-after": date}) == pytest.approx(1000, abs=100)


def test_a_refusal_names_its_unit_and_headers_give_its_rate():
    assert faults.of_reply(429, {}, json.dumps(GEMINI)).unit == "tokens"
    assert faults.of_reply(429, {}, error("Limit reached on requests per min (RPM)")).unit == "requests"
    openai = {
        "limit-tokens": "6000",
        "remaining-tokens": "0",
        "reset-tokens": "1m0s",
        "remaining-requests": "499",
    }
    headers = {f"x-ratelimit-{name}": value for name, value in openai.items()} | {
        "x-ratelimit-limit-requests": "500"
    }
    assert faults.spent_quota(headers) == ("tokens", 100)
    assert faults.spent_quota(headers | {"x-ratelimit-remaining-tokens": "3000"}) is None
    assert faults.spent_quota(headers | {"x-ratelimit-remaining-tokens": "lots"}) is None

    reset = (datetime.now(UTC) + timedelta(seconds=6000)).strftime("%Y-%m-%dT%H:%M:%SZ")
    anthropic = {"limit": "6000", "remaining": "0", "reset": reset}
    unit, per_s = faults.spent_quota({f"anthropic-ratelimit-requests-{k}": v for k, v in anthropic.items()})
    assert (unit, per_s) == ("requests", pytest.approx(1, rel=0.05))


def events(*documents):
    return [f"data: {json.dumps(document)}\n\n".encode() for document in documents]


def ahead(chunks, kind="text/event-stream"):
    """Return what reading ahead finds, and the chunks that it left unread."""
    left = list(chunks)

    async def read():
        return left.pop(0) if left else b""

    return at_once(read_ahead(Incoming(None, 200, [("Content-Type", kind)], read, None), False)), left


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
STREAMS = {
    "anthropic": (
        events({"type": "message_start"}, {"type": "ping"}, {"type": "content_block_start"}),
        events({"type": "content_block_delta", "delta": {"text": 'an "error": {'}}),
        events({"type": "message_stop"}),
        events(OVERLOADED),
    ),
    "openai chat": (
        events({"choices": []}, {"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
        events({"choices": [{"delta": {"content": "[DONE"}, "finish_reason": None}]}),
        events({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
        events({"error": {"type": "server_error", "code": None}}),
    ),
    "openai responses": (
        events({"type": "response.created", "response": {"error": None}}, {"type": "response.in_progress"}),
        events({"type": "response.output_text.delta", "delta": "a"}),
        events({"type": "response.completed", "response": {"error": None}}),
        events({"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded"}}}),
    ),
    "bedrock": (
        [_frame("messageStart", {"role": "assistant", "p": "abc"})],
        [_frame("contentBlockDelta", {"delta": {"text": "a"}})],
        [_frame("messageStop", {"stopReason": "end_turn"})],
        [
            _frame("x", {"message": "Slow down."}).replace(
                b":event-type", b":exception-type\x07\0\x13throttlingException"
            )
        ],
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_is_taken_back_until_its_first_content_and_watched_from_then_on(name):
    opening, content, end, failure = STREAMS[name]
    assert isinstance(ahead([*opening, *failure])[0], Fault)

    stream, left = ahead([*opening, *content, *end])
    assert (type(stream), left) == (Stream, end)
    assert [stream.hear(chunk) for chunk in (*end, b"")] == [None, None]

    [chunk] = failure
    stream = ahead([*opening, *content])[0]
    assert stream.hear(chunk[:30]) or stream.hear(chunk[30:])
    if name != "bedrock":
        assert ahead([*opening, *content])[0].hear(b"").label == "A broken stream"


def test_an_error_that_is_the_requests_own_or_a_tools_argument_passes():
    invalid = {"type": "error", "error": {"type": "invalid_request_error"}}
    call = {"candidates": [{"content": {"parts": [{"functionCall": {"args": {"error": {"code": 503}}}}]}}]}
    for document in (invalid, call):
        stream, _ = ahead(
            events({"type": "message_start"}, document, {"type": "message_stop"})[document is call :]
        )
        assert stream.hear(b"") is None


def test_a_gateways_error_under_a_status_of_200_is_a_fault():
    assert ahead([error("Upstream failed", code=502).encode()], "application/json")[0].kind == "failed"
    assert ahead([b'{"error": null, "output": []}'], "application/json")[0] is None
