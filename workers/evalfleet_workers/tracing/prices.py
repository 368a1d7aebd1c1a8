"""What a model call costs."""

import functools
import re
from contextlib import nullcontext, suppress

from evalfleet._declare.budget import Prices
from evalfleet._runtime.trial import current_clock
from evalfleet_core.traces.model_calls import ModelCall

_DATE_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")


def cost_usd(call: ModelCall, prices: Prices) -> float | None:
    """Return the cost, if known: by the user's price, or else as the span reported it, or else by genai-prices."""
    if call.model is None or not (call.input_tokens or call.output_tokens):
        return 0 if call.cost_usd is None and call.reported and call.model else call.cost_usd
    if price := prices.get(call.model) or prices.get(_DATE_SUFFIX.sub("", call.model)):
        return (
            (call.input_tokens - call.cached_tokens - call.cache_write_tokens) * price["input"]
            + call.cached_tokens * price.get("cached", price["input"])
            + call.cache_write_tokens * price.get("cache_write", price["input"])
            + call.output_tokens * price["output"]
        ) / 1e6
    return _listed_cost_usd(call, call.model) if call.cost_usd is None else call.cost_usd


@functools.cache
def _load_price_list() -> None:
    """Load the list. That takes tenths of a second, which are credited to the agent as a wait for a permit is."""
    with current_clock() or nullcontext():
        import genai_prices

        with suppress(LookupError):  # The list itself is read by the first look-up.
            genai_prices.calc_price(genai_prices.Usage(), "")


def _listed_cost_usd(call: ModelCall, model: str) -> float | None:
    _load_price_list()
    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        cache_read_tokens=call.cached_tokens,
        cache_write_tokens=call.cache_write_tokens,
    )
    # A span names the client's maker as the provider, also where that client called someone else's model.
    for provider in dict.fromkeys((call.provider, None)):
        try:
            return float(genai_prices.calc_price(usage, model, provider_id=provider).total_price)
        except (LookupError, ValueError):
            continue
    return None
