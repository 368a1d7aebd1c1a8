"""Adding up the tokens, calls and cost of a trial."""

from collections.abc import Iterable

from evalfleet_core.base.values import clip
from evalfleet_core.model.results import ModelUsage, Usage
from evalfleet_core.traces.model_calls import ModelCall

UNNAMED_MODEL = "(unnamed)"
_MAX_COUNT = 2**31 - 1


def no_usage() -> Usage:
    return {"input_tokens": 0, "output_tokens": 0, "llm_calls": 0, "tool_calls": 0, "cost_usd": None}


def usage_of(calls: Iterable[ModelCall], tool_calls: int = 0) -> Usage:
    """Add up calls that have been priced. A cost is None unless every call's is known."""
    by_model: dict[str, list[ModelCall]] = {}
    for call in calls:
        by_model.setdefault(clip(call.model or UNNAMED_MODEL, 200), []).append(call)
    if not by_model:
        return {**no_usage(), "tool_calls": tool_calls}
    total = _sum([call for own in by_model.values() for call in own])
    return {
        "input_tokens": total["input_tokens"],
        "output_tokens": total["output_tokens"],
        "llm_calls": total["llm_calls"],
        "tool_calls": tool_calls,
        "cost_usd": total["cost_usd"],
        "models": {model: _sum(own) for model, own in by_model.items()},
    }


def known_cost_usd(usage: Usage) -> float:
    """Return the cost of the calls that have a price."""
    return usage["cost_usd"] or sum(model["known_cost_usd"] for model in usage.get("models", {}).values())


def _sum(calls: list[ModelCall]) -> ModelUsage:
    known_usd = round(sum(call.cost_usd or 0.0 for call in calls), 12)
    # A request that failed without using any tokens is not billed.
    unknown = any(call.cost_usd is None and (call.reported or not call.failed) for call in calls)
    return {
        "llm_calls": len(calls),
        "input_tokens": min(sum(call.input_tokens for call in calls), _MAX_COUNT),
        "output_tokens": min(sum(call.output_tokens for call in calls), _MAX_COUNT),
        "cached_tokens": min(sum(call.cached_tokens for call in calls), _MAX_COUNT),
        "duration_s": round(sum(call.duration_s for call in calls), 6),
        "cost_usd": None if unknown else known_usd,
        "known_cost_usd": known_usd,
    }
