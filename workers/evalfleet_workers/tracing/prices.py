"""What a model call used, by kind of token, and what that costs."""

import functools

# genai-prices is loaded while trials run, and enters this package by a submodule. Had another thread just entered it
# from the top, as certifi does, Python would raise its deadlock error in one of the two.
import importlib.resources  # noqa: F401
import itertools
import math
import operator
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from evalfleet._boundary.metering.calls import BEDROCK, OLLAMA, Sent
from evalfleet._declare.budget import Prices
from evalfleet._runtime.trial import current_clock
from evalfleet_core.traces.model_calls import ModelCall

Counts = dict[str, Any]
"""What a call used, by genai-prices' names. `input_tokens` includes every other kind of input."""
Terms = tuple[tuple[str, str], ...]
_Shape = tuple[tuple[str, Any], ...]
"""A usage with `int` in place of each number."""

_DATE_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")
_CLOSED_MODELS = {
    "openai": re.compile(r"gpt-(?!oss)|o\d|chatgpt-|text-embedding-(3|ada)-"),
    "anthropic": re.compile(r"claude-"),
    "google": re.compile(r"gemini-"),
    "x-ai": re.compile(r"grok-(?![12]\b)"),
}
"""By maker, the models that nobody else can host. At an unknown address, one is behind a gateway or a stand-in."""
_USUAL = {
    "input_tokens": 100,
    "cache_read_tokens": 10,
    "cache_write_tokens": 10,
    "cache_write_5m_tokens": 1,
    "output_tokens": 10,
    "output_reasoning_tokens": 1,
}
"""A small call with each kind of token that most calls have."""
_MAX_NUMBERS = 50
_RATES_LAST_S = 900
"""Listed prices change with the date and the time of day, on a quarter of an hour."""


class _Rates(NamedTuple):
    """A list price as a sum, which holds for the usual kinds of token until a long prompt costs more."""

    per_call_usd: float
    per_token_usd: dict[str, float]
    max_input_tokens: float


class _Offer(NamedTuple):
    """A model as one seller lists it."""

    model: str
    terms: Terms
    whose: Mapping[str, str | None]
    rates: _Rates


def counts_of(usage: Mapping[str, Any], url: str) -> Counts:
    """Read the usage in a provider's reply. There are no counts if it cannot be read."""
    numbers: list[int] = []
    if (shape := _shape(usage, numbers)) is None or len(numbers) > _MAX_NUMBERS:
        return _extracted(usage, url)
    weights = _weights(shape, len(numbers), url)
    return {kind: sum(map(operator.mul, own, numbers)) for kind, own in weights.items()}


def _shape(usage: Mapping[str, Any], numbers: list[int]) -> _Shape | None:
    """Add its numbers to the list and return the rest, if it holds nothing but counts, texts and nulls."""
    shape: list[tuple[str, Any]] = []
    for key, value in usage.items():
        if type(value) is int and value >= 0:
            numbers.append(value)
            value = int
        elif isinstance(value, dict):
            if (value := _shape(value, numbers)) is None:
                return None
        elif isinstance(value, str):
            value = ""
        elif value is not None:
            return None
        shape.append((key, value))
    return tuple(shape)


@functools.lru_cache(maxsize=256)
def _weights(shape: _Shape, size: int, url: str) -> dict[str, list[int]]:
    """Ask the list what each number of a usage adds to each count. Asking it about every reply is slow."""

    def filled(shape: _Shape, numbers: Iterator[int]) -> dict[str, Any]:
        return {
            k: next(numbers) if v is int else filled(v, numbers) if type(v) is tuple else v for k, v in shape
        }

    alone = [_extracted(filled(shape, (int(n == one) for n in range(size))), url) for one in range(size)]
    return {
        kind: [own[kind] for own in alone] for kind in _extracted(filled(shape, itertools.repeat(0)), url)
    }


def _extracted(usage: Mapping[str, Any], url: str) -> Counts:
    if "prompt_tokens" in usage:
        maker, form, usage = "openai", "chat", {"completion_tokens": 0, **usage}
    elif "promptTokenCount" in usage:
        maker, form = "google", "default"
    elif "inputTokens" in usage:
        maker, form, usage = "aws", "default", {"outputTokens": 0, **usage}
    elif "input_tokens" not in usage:
        return {}
    elif "/images/" in url:
        maker, form = "openai", "images"
    elif "input_tokens_details" in usage:
        maker, form = "openai", "responses"
    else:
        maker, form, usage = "anthropic", "default", {"output_tokens": 0, **usage}
    reply = {"usage": usage, "usageMetadata": usage}
    # Hosts that speak OpenAI's API differ, as in whether reasoning is among the output.
    for reader in filter(None, (maker == "openai" and _host_at(url, form), maker)):
        with suppress(LookupError, ValueError, TypeError, AttributeError):
            return dict(vars(_price_list().extract_usage(reply, provider_id=reader, api_flavor=form).usage))
    return {}


@functools.lru_cache(maxsize=256)
def _host_at(url: str, form: str) -> str | None:
    """Return the provider at an address, if the list knows it and how it writes this form of OpenAI's."""
    sample = {
        "usage": dict.fromkeys(("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"), 1)
    }
    try:
        return str(_price_list().extract_usage(sample, provider_api_url=url, api_flavor=form).provider.id)
    except (LookupError, ValueError):
        return None


def own_cost_usd(counts: Counts, prices: Prices, *names: str | None) -> float | None:
    """Return the cost at the user's price for one of a model's names. With no counts, only a free one's is known."""
    for name in filter(None, names if prices else ()):
        if price := prices.get(name) or prices.get(_DATE_SUFFIX.sub("", name)):
            if not counts:
                return None if any(price.values()) else 0
            cached, written = counts.get("cache_read_tokens", 0), counts.get("cache_write_tokens", 0)
            micro_usd: float = (
                max(0, counts.get("input_tokens", 0) - cached - written) * price["input"]
                + cached * price.get("cached", price["input"])
                + written * price.get("cache_write", price["input"])
                + counts.get("output_tokens", 0) * price["output"]
            )
            return micro_usd / 1e6
    return None


def listed_cost_usd(
    counts: Counts, sent: Sent, answered_by: str | None, terms: Mapping[str, str]
) -> float | None:
    """Return the cost at the list price of the provider that a call was sent to."""
    if not counts or sent.api == OLLAMA:
        return None
    names, stated = (answered_by, sent.model), tuple(terms.items())
    costs = (_listed(counts, offer) for offer in _offers(names, sent.url, sent.api, stated, _period()))
    return next((cost for cost in costs if cost is not None), None)


@functools.lru_cache(maxsize=256)
def _offers(names: tuple[str | None, ...], url: str, api: str, terms: Terms, period: int) -> list[_Offer]:
    """Return the list's prices that may apply to a call, with the likeliest first."""
    sellers = (seller for name in dict.fromkeys(filter(None, names)) for seller in _sellers(name, url, api))
    return [offer for model, whose in sellers if (offer := _offer(model, terms, period, **whose))]


def _sellers(model: str, url: str, api: str) -> Iterator[tuple[str, dict[str, str]]]:
    yield model, {"provider_api_url": url}
    if api == BEDROCK:
        yield model, {"provider_id": "aws"}
    bare = model.rpartition("/")[2].lower()
    yield from ((bare, {"provider_id": maker}) for maker, own in _CLOSED_MODELS.items() if own.match(bare))


def cost_usd(call: ModelCall, prices: Prices, *, listed: bool = True) -> float | None:
    """Price a call that a span tells of: by the user's price, or else as the span does, or else by the list."""
    if call.model is None or not (call.input_tokens or call.output_tokens):
        return 0 if call.cost_usd is None and call.reported and call.model else call.cost_usd
    counts = counts_in(call)
    if (cost := own_cost_usd(counts, prices, call.model)) is not None:
        return cost
    if call.cost_usd is not None or not listed or call.provider == OLLAMA:
        return call.cost_usd
    # A span names the client's maker as the provider, also where that client called someone else's model.
    offers = (
        _offer(call.model, (), _period(), provider_id=each) for each in dict.fromkeys((call.provider, None))
    )
    costs = (_listed(counts, offer) for offer in offers if offer)
    return next((cost for cost in costs if cost is not None), None)


def counts_in(call: ModelCall) -> Counts:
    return {
        "input_tokens": call.input_tokens,
        "output_tokens": call.output_tokens,
        "cache_read_tokens": call.cached_tokens,
        "cache_write_tokens": call.cache_write_tokens,
    }


def _period() -> int:
    return int(time.time() // _RATES_LAST_S)


def _listed(counts: Counts, offer: _Offer) -> float | None:
    model, terms, whose, rates = offer
    used = {kind: count for kind, count in counts.items() if count}
    cached = used.get("cache_read_tokens", 0) + used.get("cache_write_tokens", 0)
    if used.keys() <= _USUAL.keys() and cached <= used.get("input_tokens", 0) <= rates.max_input_tokens:
        return round(rates.per_call_usd + sum(n * rates.per_token_usd[kind] for kind, n in used.items()), 12)
    try:
        return float(_calculated(_with_cache_split(counts), model, terms, whose).total_price)
    except ValueError:
        return None


@functools.lru_cache(maxsize=256)
def _offer(model: str, terms: Terms, period: int, **whose: str | None) -> _Offer | None:
    rates = _rates(model, terms, whose)
    return rates and _Offer(model, terms, whose, rates)


def _rates(model: str, terms: Terms, whose: Mapping[str, str | None]) -> _Rates | None:
    """Ask the list what one more token of each kind costs. Asking it about each call takes as long as all else here."""
    try:
        usual = _calculated(_USUAL, model, terms, whose)
        rates = {
            kind: _calculated({**_USUAL, kind: count + 1}, model, terms, whose).total_price
            - usual.total_price
            for kind, count in _USUAL.items()
        }
    except LookupError:
        return None
    except ValueError:  # It needs to know more, so no call is usual.
        return _Rates(0, {}, -1)
    tiers = [tier.start for price in vars(usual.model_price).values() for tier in getattr(price, "tiers", ())]
    per_call = usual.total_price - sum(count * rates[kind] for kind, count in _USUAL.items())
    return _Rates(
        float(per_call), {kind: float(usd) for kind, usd in rates.items()}, min(tiers, default=math.inf)
    )


def _calculated(counts: Counts, model: str, terms: Terms, whose: Mapping[str, str | None]) -> Any:
    library = _price_list()
    return library.calc_price(library.Usage(**counts), model, price_context=dict(terms), **whose)


def _with_cache_split(counts: Counts) -> Counts:
    """Say how much of each medium was cached, where the reply does not: the list needs it. Text is taken first."""
    if not counts.get("cache_read_tokens"):
        return counts
    media = {kind: counts.get(f"input_{kind}_tokens", 0) for kind in ("image", "video", "audio")}
    if any(f"cache_{kind}_read_tokens" in counts for kind in (*media, "text")):
        return {f"cache_{kind}_read_tokens": 0 for kind in media if media[kind]} | counts
    split, left = (
        {},
        max(0, counts["cache_read_tokens"] - counts.get("input_tokens", 0) + sum(media.values())),
    )
    for kind in filter(media.get, media):
        split[f"cache_{kind}_read_tokens"] = cached = min(left, media[kind])
        left -= cached
    return split | counts


@functools.cache
def _price_list() -> Any:
    """Load genai-prices. That takes tenths of a second, which are credited to the agent as a wait for a permit is."""
    with current_clock() or nullcontext():
        import genai_prices

        with suppress(LookupError):  # The list itself is read by the first look-up.
            genai_prices.calc_price(genai_prices.Usage(), "")
    return genai_prices
