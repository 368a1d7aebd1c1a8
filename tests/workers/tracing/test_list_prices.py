"""The price of a call that passed the boundary, from its address and its reply."""

import asyncio
import json
from types import SimpleNamespace

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from evalfleet._boundary.metering.calls import Call, Sent, _api_at
from evalfleet_workers.tracing.call_spans import facts_of_reply
from evalfleet_workers.tracing.prices import _listed, _offer

UNMETERED = SimpleNamespace(meter=None)
OPENAI, CLAUDE = "https://api.openai.com/v1", "https://api.anthropic.com/v1/messages"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent"
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model/m/converse"
OWN = "http://localhost:8000/v1/chat/completions"
PLAIN = {"usage": {"prompt_tokens": 1000, "completion_tokens": 100}}


def micro_usd(url, model, reply, prices=None, headers=None):
    """Price a reply. Nothing is sent to the address."""
    call = Call(UNMETERED, Sent("chat", _api_at(url), url, model, 0), None)
    call.replied(200, headers or {})
    call.hear(json.dumps(reply).encode())
    call.end(None)
    cost = facts_of_reply(call.sent, call.received(), prices or {}).get("gen_ai.usage.cost")
    return cost and round(cost * 1e6, 6)


def chat_usage(**details):
    return {"usage": {**PLAIN["usage"], "prompt_tokens_details": details}}


def gemini_usage(**more):
    audio = [{"modality": "AUDIO", "tokenCount": 800}]
    return {"usageMetadata": {"promptTokenCount": 1000, "promptTokensDetails": audio, **more}}


HOUR = {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
IMAGE = {
    "input_tokens": 1000,
    "output_tokens": 0,
    "input_tokens_details": {"text_tokens": 0, "image_tokens": 1000},
}
LISTED = {
    "audio": (OPENAI, "gpt-audio", chat_usage(audio_tokens=800), 200 * 2.5 + 800 * 32 + 100 * 10),
    "gemini's audio": (GEMINI, "gemini-2.0-flash", gemini_usage(), 200 * 0.1 + 800 * 0.7),
    "cached audio that the reply does not split": (
        GEMINI,
        "gemini-2.0-flash",
        gemini_usage(cachedContentTokenCount=500),
        200 * 0.025 + 300 * 0.175 + 500 * 0.7,
    ),
    "image": (f"{OPENAI}/images/generations", "gpt-image-1", {"usage": IMAGE}, 1000 * 10),
    "standard tier": (OPENAI, "gpt-5", {**PLAIN, "service_tier": "default"}, 1000 * 1.25 + 100 * 10),
    "priority tier": (OPENAI, "gpt-5", {**PLAIN, "service_tier": "priority"}, 1000 * 2.5 + 100 * 20),
    "one-hour cache": (
        CLAUDE,
        "claude-sonnet-4-5",
        {"usage": {"input_tokens": 10, **HOUR}},
        10 * 3 + 1000 * 6,
    ),
    "bedrock's cache is beside its input": (
        BEDROCK,
        "global.anthropic.claude-sonnet-4-5-20250929-v1:0",
        {"usage": {"inputTokens": 1000, "cacheReadInputTokens": 400, "outputTokens": 0}},
        1000 * 3 + 400 * 0.3,
    ),
    "an open model at its host": ("https://api.groq.com/openai/v1", "openai/gpt-oss-120b", PLAIN, 330 + 71),
    "a closed model behind a gateway": (OWN, "openai/gpt-4o-mini", PLAIN, 150 + 60),
    "a deployment's own name": (OWN, "prod", {**PLAIN, "model": "gpt-4o-mini-2024-07-18"}, 150 + 60),
    "a gateway's own figure": (OWN, "gpt-4o-mini", {"usage": {**PLAIN["usage"], "cost": 0.002}}, 2000),
}


@pytest.mark.parametrize("case", LISTED)
def test_each_kind_of_token_has_its_own_price(case):
    url, model, reply, expected = LISTED[case]
    assert micro_usd(url, model, reply) == pytest.approx(expected)


@pytest.mark.parametrize(
    "model", ["gpt-oss-120b", "openai/gpt-oss-120b", "deepseek-chat", "mistral-small-latest"]
)
def test_a_model_on_the_users_own_host_has_only_the_users_price(model):
    assert micro_usd(OWN, model, PLAIN) is None
    assert micro_usd(OWN, model, PLAIN, {model: {"input": 1, "output": 2}}) == 1200


def test_ollama_has_no_list_price_whatever_it_calls_a_model():
    assert (
        micro_usd("http://localhost:11434/api/chat", "gpt-4o", {"prompt_eval_count": 5, "eval_count": 1})
        is None
    )


def test_the_users_price_goes_by_either_name_or_else_by_the_address_and_comes_first():
    price, reply = {"input": 1, "output": 2}, {**PLAIN, "model": "gpt-4o"}
    reported = {"x-litellm-response-cost": "0.5"}
    assert micro_usd(OWN, "prod", reply, headers=reported) == 500_000
    assert {micro_usd(OWN, "prod", reply, {name: price}, reported) for name in ("prod", "gpt-4o")} == {1200}
    assert micro_usd(OWN, None, PLAIN, {"localhost:8000": price}) == 1200


def test_with_no_usage_only_a_free_models_cost_is_known():
    assert micro_usd(OWN, "mine", {}, {"mine": {"input": 0, "output": 0}}) == 0
    assert micro_usd(OWN, "mine", {}, {"mine": {"input": 1, "output": 0}}) is None
    assert micro_usd(OPENAI, "gpt-4o", {}) is None


@pytest.mark.parametrize("input_tokens", [5000, 300_000])
def test_the_kept_rates_give_what_the_list_would(input_tokens):
    counts = {"input_tokens": input_tokens, "cache_read_tokens": 700, "cache_write_tokens": 300}
    counts |= {"cache_write_5m_tokens": 300, "output_tokens": 90, "output_reasoning_tokens": 40}
    makers = ("openai", "anthropic", "google", "x-ai", "perplexity")
    models = [(p.id, m.id) for p in get_snapshot().providers if p.id in makers for m in p.models]
    assert len(models) > 100
    for maker, model in models:
        try:
            listed = genai_prices.calc_price(
                genai_prices.Usage(**counts), model, provider_id=maker
            ).total_price
        except LookupError:
            continue
        assert _listed(counts, _offer(model, (), 0, provider_id=maker)) == pytest.approx(
            float(listed), abs=1e-11
        ), model


def test_a_request_that_is_given_up_while_it_is_held_is_no_call_and_one_in_flight_is():
    held, sent = (Call(UNMETERED, Sent("chat", "openai", OWN, "mine", 0), None) for _ in range(2))
    with pytest.raises(asyncio.CancelledError), held.held("HTTP 429"):
        raise asyncio.CancelledError
    with sent.held("HTTP 429"):
        pass
    for call in (held, sent):
        call.end(asyncio.CancelledError())
    facts = [facts_of_reply(call.sent, call.received(), {}) for call in (held, sent)]
    assert ["evalfleet.unsent" in each for each in facts] == [True, False]
