"""Reading, pricing and adding up model calls, and judging errors transient."""

import email.utils
import random
import subprocess
import sys
import time
import tracemalloc
import urllib.error
from types import SimpleNamespace

import httpx
import numpy
import pytest
from opentelemetry import context

from evalfleet import Budget, Eval, InputError, record_usage
from evalfleet._runtime.trial import CLOCK_KEY, WaitClock
from evalfleet_core.analysis.usage import MAX_MODELS, UsageSummarizer
from evalfleet_core.traces.model_calls import model_calls, no_usage, usage_of
from evalfleet_workers.execution.retry import wait_s
from evalfleet_workers.tracing.prices import _extracted, _offer, _price_list, cost_usd, counts_of

INPUT = "gen_ai.usage.input_tokens"
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o-mini"}


def span(name, attributes, parent=None, start=0, end=100, status="ok"):
    times = {"start_ns": start, "end_ns": end}
    return {"span_id": name, "parent_span_id": parent, "status": status, "attributes": attributes, **times}


def call(attributes, **fields):
    [only] = model_calls([span("a", attributes, **fields)])
    return only


@pytest.mark.parametrize(
    "names",
    [
        "gen_ai.response.model gen_ai.provider.name gen_ai.usage.input_tokens gen_ai.usage.output_tokens "
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.request.model gen_ai.system gen_ai.usage.prompt_tokens gen_ai.usage.completion_tokens "
        "gen_ai.usage.cache_read_input_tokens",
        "llm.model_name llm.provider llm.token_count.prompt llm.token_count.completion "
        "llm.token_count.prompt_details.cache_read",
    ],
)
def test_each_convention_gives_the_same_call_and_price(names):
    read = call(dict(zip(names.split(), ("gpt-4o-mini", "openai", 1000, 10, 900), strict=True)))
    assert read[1:6] == ("gpt-4o-mini", "openai", 1000, 10, 900)
    assert cost_usd(read, {}) == pytest.approx((100 * 0.15 + 900 * 0.075 + 10 * 0.6) / 1e6)


def test_cached_tokens_that_a_span_left_out_of_its_input_are_added():
    assert call({INPUT: 100, "gen_ai.usage.cache_read_input_tokens": 900}).input_tokens == 1000


def test_a_parent_counts_only_where_its_children_report_nothing():
    parent = span("p", {INPUT: 900})
    children = [span("a", CHAT | {INPUT: 400}, "p"), span("b", CHAT | {INPUT: 500}, "p")]
    assert [each.input_tokens for each in model_calls([parent, *children])] == [400, 500]
    assert [each.input_tokens for each in model_calls([parent, span("a", CHAT, "p")])] == [900]


@pytest.mark.parametrize(
    ("scope", "start", "calls"), [("client", 10, 1), ("framework", 10, 2), ("client", 101, 2)]
)
def test_spans_side_by_side_are_one_call_only_if_two_libraries_traced_the_same_moment(scope, start, calls):
    outer = span("a", CHAT | {INPUT: 5, "otel.scope.name": "framework"})
    inner = span("b", CHAT | {INPUT: 5, "otel.scope.name": scope}, start=start, end=start + 10)
    assert len(model_calls([outer, inner])) == calls


def test_odd_spans_do_no_harm():
    odd = [span(str(n), {INPUT: value}) for n, value in enumerate(["7", -1, float("nan"), True, [1], 1e30])]
    assert (
        model_calls([*odd, span("a", {}, "b"), span("b", {}, "a"), span("c", {INPUT: 1}, "a")])[0].span_id
        == "c"
    )


def test_the_users_price_comes_first_and_covers_dated_versions():
    dated = call({"gen_ai.response.model": "gpt-4o-2024-08-06", INPUT: 1_000_000, "gen_ai.usage.cost": 9})
    assert cost_usd(dated, {"gpt-4o": {"input": 1, "output": 0}}) == 1
    assert cost_usd(dated, {"gpt-4": {"input": 1, "output": 0}}) == 9


def test_a_failed_call_is_free_and_one_that_reports_nothing_is_unknown():
    assert usage_of([call(CHAT, status="error")])["cost_usd"] == 0
    assert usage_of([call(CHAT)])["cost_usd"] is None
    assert cost_usd(call({"gen_ai.request.model": "home-made", INPUT: 5}), {}) is None


def tallied(trials):
    tally = UsageSummarizer()
    for duration_s, usage in trials:
        tally.add({"outcome": "ok", "duration_s": duration_s, "usage": usage})
    return tally.summary()


def spent(tokens, model="m"):
    return usage_of([call({"gen_ai.request.model": model, INPUT: tokens, "gen_ai.usage.cost": tokens / 100})])


def test_percentiles_count_trials_without_a_model_call_but_a_models_own_do_not():
    summary = tallied((n, spent(n * 1001) if n > 50 else no_usage()) for n in range(1, 101))
    assert summary["percentiles"]["duration_s"] == {"p50": 50, "p90": 90, "p99": 99}
    assert summary["percentiles"]["tokens"] == {"p50": 0, "p90": 90090, "p99": 99099}
    assert summary["percentiles"]["cost_usd"]["p90"] == 900.9
    assert summary["usage"]["models"]["m"]["percentiles"]["tokens"]["p50"] == 75075


def test_many_trials_take_little_memory_and_their_percentiles_stay_close():
    draw = random.Random(1).lognormvariate
    durations, idle = [draw(0, 1) for _ in range(30_000)], no_usage()
    tracemalloc.start()
    spread = tallied((each, idle) for each in durations)["percentiles"]["duration_s"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    exact = numpy.percentile(durations, [50, 90, 99], method="inverted_cdf")
    assert list(spread.values()) == pytest.approx(exact, rel=0.005)


def test_endless_model_names_are_grouped():
    models = tallied((0, spent(1, str(n))) for n in range(200))["usage"]["models"]
    assert (len(models), models["(others)"]["llm_calls"]) == (MAX_MODELS + 1, 200 - MAX_MODELS)


def refusal(status, retry_after=None):
    response = httpx.Response(status, headers={"Retry-After": retry_after} if retry_after else {})
    return httpx.HTTPStatusError("no", request=None, response=response)


def wrapped(cause):
    error = RuntimeError("The model failed.")
    error.__cause__ = cause
    return error


def test_which_errors_are_transient():
    import openai

    boto = Exception()
    boto.response = {"ResponseMetadata": {"HTTPStatusCode": 503}}
    request = httpx.Request("POST", "http://127.0.0.1")
    limited = openai.RateLimitError("no", response=httpx.Response(429, request=request), body=None)
    passing = [refusal(500), limited, openai.APITimeoutError(request), boto, ConnectionResetError()]
    passing += [urllib.error.HTTPError("", 502, "", {}, None), ExceptionGroup("", [wrapped(refusal(429))])]
    assert all(0.25 <= wait_s(error, 0) <= 0.5 for error in passing)
    lasting = [refusal(400), wrapped(refusal(401)), ValueError("429"), TimeoutError(), refusal(429, "3600")]
    assert [wait_s(error, 0) for error in lasting] == [None] * 5


def test_the_wait_grows_to_a_bound_and_honours_retry_after():
    assert 2 <= wait_s(refusal(429), 3) <= 4
    assert wait_s(refusal(429), 19) <= 30
    assert wait_s(wrapped(refusal(429, "7")), 0) == 7
    assert 30 < wait_s(refusal(429, email.utils.formatdate(time.time() + 100, usegmt=True)), 0) <= 100
    assert all(wait_s(refusal(429, odd), 0) <= 0.5 for odd in ("soon", "nan", "-5"))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (lambda: {"budget": 5}, "must be a Budget"),
        (lambda: {"budget": Budget(max_steps=1.5)}, "max_steps must be a whole number"),
        (lambda: {"budget": Budget(max_cost_usd=float("nan"))}, "max_cost_usd must be a number"),
        (lambda: {"prices": {"m": {"input": 1}}}, "The price of 'm'"),
        (lambda: {"prices": {"m": {"input": 1, "output": "2"}}}, "The output price of 'm'"),
        (lambda: {"transient_retries": 21}, "at most 20"),
    ],
)
def test_bad_declarations_are_refused(options, said):
    with pytest.raises(InputError, match=said):
        Eval("e", data=[], task=str, **options())


def test_record_usage_does_nothing_in_production():
    assert record_usage("m", input_tokens=None) is None


def test_loading_the_price_list_is_credited_as_a_wait_and_pricing_is_not():
    waiting = []
    _price_list.cache_clear()
    _offer.cache_clear()
    token = context.attach(context.set_value(CLOCK_KEY, WaitClock(SimpleNamespace(waiting=waiting.append))))
    try:
        assert all(cost_usd(call(CHAT | {INPUT: 10}), {}) for _ in range(2))
    finally:
        context.detach(token)
    assert waiting == [True, False]


def test_what_a_runner_imports_during_trials_cannot_deadlock_for_it_shares_no_package():
    def loaded_by(module):
        code = "import sys, evalfleet_workers.runner_process.main; before = {*sys.modules}; "
        code += f"import {module}; print(*{{*sys.modules}} - before)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    for_prices = loaded_by("genai_prices")
    for_programs = loaded_by("evalfleet._boundary.gateway.server, evalfleet._boundary.gateway.authority")
    assert "genai_prices" in for_prices
    assert "certifi" in for_programs
    assert for_prices & for_programs == set()


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:9/v1", "https://api.x.ai/v1", "https://api.deepseek.com/v1"]
)
def test_counts_are_those_that_the_price_list_reads_from_each_usage(url):
    rng = random.Random(0)
    details = {"cached_tokens": int, "audio_tokens": int, "reasoning_tokens": int}
    forms = [
        {"prompt_tokens": int, "completion_tokens": int, "prompt_cache_hit_tokens": int, "queue_time": 0.5},
        {"prompt_tokens": int, "prompt_tokens_details": details, "completion_tokens_details": details},
        {"input_tokens": int, "output_tokens": int, "input_tokens_details": details},
        {
            "input_tokens": int,
            "cache_read_input_tokens": int,
            "cache_creation_input_tokens": int,
            "tier": "a",
        },
        {"promptTokenCount": int, "candidatesTokenCount": int, "thoughtsTokenCount": int},
        {"inputTokens": int, "outputTokens": int, "cacheReadInputTokens": int},
    ]

    def drawn(form):
        if isinstance(form, dict):
            return {key: drawn(value) for key, value in form.items() if rng.random() < 0.9}
        return rng.choice([*rng.sample(range(10**6), 12), 0, None, -1, "7", True]) if form is int else form

    usages = [drawn(form) for form in forms for _ in range(60)]
    counts = [counts_of(usage, url) for usage in usages]
    assert counts == [_extracted(usage, url) for usage in usages]
    assert sum(map(bool, counts)) > 150
