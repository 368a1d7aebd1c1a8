"""Scorers of the time and the money that the agent took. Neither reads `expected`."""

from collections.abc import Callable, Mapping
from typing import Any

from evalfleet._declare.scorer import Score, factory, inline
from evalfleet.scorers._declaring import amount, named, shown


@factory
def latency_limit(max_s: float) -> Callable[..., Score]:
    """A scorer of whether the agent took at most `max_s` seconds. It does not stop the agent."""
    max_s = amount(max_s, "max_s")

    def in_time(duration_s: float) -> Score:
        return Score(duration_s <= max_s, comment=f"Took {duration_s:.3f} s.")

    return inline(named(in_time, "latency_limit", shown(max_s)))


@factory
def cost_limit(max_usd: float) -> Callable[..., Score]:
    """A scorer of whether the agent's model calls cost at most `max_usd`. An unknown cost is a scorer error."""
    max_usd = amount(max_usd, "max_usd")

    def affordable(usage: Mapping[str, Any]) -> Score:
        if (cost_usd := usage["cost_usd"]) is None:
            raise ValueError(
                "The cost is unknown, because a model has no price or a call reported no tokens."
                if usage["llm_calls"]
                else "The cost is unknown, because no model call was recorded. Report one that is not made "
                "over HTTP with evalfleet.record_usage."
            )
        # Rounded, because a sum of floats can pass an exact limit by a hair.
        return Score(round(cost_usd, 12) <= max_usd, comment=f"Cost ${cost_usd:.6f}.")

    return inline(named(affordable, "cost_limit", shown(max_usd)))
