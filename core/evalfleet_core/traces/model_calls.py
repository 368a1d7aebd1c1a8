"""Reading and adding up the model calls in spans, by the GenAI conventions, old and new, and by OpenInference."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from evalfleet_core.base.values import clip
from evalfleet_core.model.results import ModelUsage, Span, Usage
from evalfleet_core.traces.tree import ancestors

OPERATION = "gen_ai.operation.name"
OPENINFERENCE_KIND = "openinference.span.kind"
SCOPE = "otel.scope.name"
BOUNDARY_SCOPE = "evalfleet.models"
"""The scope of the one span that each call has which passed the boundary."""
REPEATS = "evalfleet.repeats"
"""On another's span, the ids of the boundary's spans that it tells of again, with spaces between them."""
UNSENT = "evalfleet.unsent"
"""On a call's span, that no provider took its request: its client failed first, or it was given up while held."""
HELD_S = "evalfleet.held_s"
REPLAYED = "evalfleet.replayed"
"""On a call's span, where its reply was recorded: in an earlier `attempt`, or another `experiment`."""
RECORDED_S = "evalfleet.recorded_s"
"""How long such a call took then."""
STATUS_CODE = "http.response.status_code"
_OLD_OPERATION = "llm.request.type"

# Each fact's attribute names, with the one that evalfleet itself writes first.
MODEL = ("gen_ai.response.model", "llm.model_name", "embedding.model_name", "gen_ai.request.model")
PROVIDER = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")
INPUT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
OUTPUT_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
CACHED_TOKENS = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "gen_ai.usage.details.cache_read_tokens",
    "llm.token_count.prompt_details.cache_read",
)
CACHE_WRITE_TOKENS = (
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.details.cache_write_tokens",
    "llm.token_count.prompt_details.cache_write",
)
COST_USD = ("gen_ai.usage.cost", "llm.cost.total")

_USAGE = (*INPUT_TOKENS, *OUTPUT_TOKENS, *CACHED_TOKENS, *CACHE_WRITE_TOKENS, *COST_USD)
_OURS = (SCOPE, REPEATS, HELD_S, REPLAYED, RECORDED_S, STATUS_CODE)
READ = (OPERATION, OPENINFERENCE_KIND, _OLD_OPERATION, *_OURS, *MODEL, *PROVIDER, *_USAGE)
"""Every attribute that this module reads."""

UNNAMED_MODEL = "(unnamed)"
_OPERATIONS = frozenset({"chat", "text_completion", "generate_content", "embeddings", "rerank"})
_MAX_NUMBER = 2**31 - 1
_MAX_AT_ONCE = 200


class ModelCall(NamedTuple):
    """One request to a model, with what it used."""

    span_id: str
    model: str | None
    provider: str | None
    input_tokens: int
    """The whole input, including the tokens that were read from a cache or written to one."""
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    cost_usd: float | None
    """The cost as the span gives it. A runner writes there what it has priced; no price list is consulted here."""
    reported: bool
    """Whether the span gave any usage. A failed call does not, nor do some streams."""
    failed: bool
    """Whether it failed before a reply began, and so is not billed."""
    duration_s: float = 0
    replayed: str | None = None

    @property
    def is_reused(self) -> bool:
        """Whether another experiment paid for it."""
        return self.replayed == "experiment"


def is_model_span(attributes: Mapping[str, Any]) -> bool:
    """Tell whether a span stands for one request to a model. Unlike its usage, this is known when it starts."""
    if (operation := attributes.get(OPERATION)) is not None:
        return isinstance(operation, str) and operation in _OPERATIONS
    return attributes.get(OPENINFERENCE_KIND) in ("LLM", "EMBEDDING") or _OLD_OPERATION in attributes


def model_call(span: Span) -> ModelCall | None:
    """Return the call that one span describes, or None if it is no model call and reports no usage."""
    attributes = span["attributes"]
    given, produced = _number(attributes, INPUT_TOKENS), _number(attributes, OUTPUT_TOKENS)
    cost_usd = _number(attributes, COST_USD)
    reported = not (given is None and produced is None and cost_usd is None)
    if not (reported or is_model_span(attributes)) or UNSENT in attributes:
        return None
    input_tokens = int(given or 0)
    cached, written = (int(_number(attributes, keys) or 0) for keys in (CACHED_TOKENS, CACHE_WRITE_TOKENS))
    if cached + written > input_tokens:  # Anthropic's own count leaves them out, and some spans copy it.
        input_tokens += cached + written
    return ModelCall(
        span["span_id"],
        _text(attributes, MODEL),
        _text(attributes, PROVIDER),
        input_tokens,
        int(produced or 0),
        cached,
        written,
        cost_usd,
        reported,
        span["status"] == "error" and attributes.get(STATUS_CODE) != 200,
        _number(attributes, (RECORDED_S,))
        or max(0, (span["end_ns"] - span["start_ns"]) / 1e9 - (_number(attributes, (HELD_S,)) or 0)),
        _text(attributes, (REPLAYED,)),
    )


def model_calls(spans: Iterable[Span]) -> list[ModelCall]:
    """Return the model calls of one trace, in the order in which they started, each counted once.

    The boundary's spans count, and those that repeat them only fill in what they lack.
    """
    by_id = {span["span_id"]: span for span in spans}
    calls = {span_id: call for span_id, span in by_id.items() if (call := model_call(span))}
    seen = {i: calls.pop(i) for i in list(calls) if by_id[i]["attributes"].get(SCOPE) == BOUNDARY_SCOPE}
    for span_id in list(calls):
        repeated = (_text(by_id[span_id]["attributes"], (REPEATS,)) or "").split()
        if known := [seen[each] for each in repeated if each in seen]:
            seen |= {call.span_id: call for call in _completed(known, calls.pop(span_id))}
    counted = [*seen.values(), *_told_once(calls, by_id)]
    return sorted(counted, key=lambda call: by_id[call.span_id]["start_ns"])


def no_usage() -> Usage:
    return {"input_tokens": 0, "output_tokens": 0, "llm_calls": 0, "tool_calls": 0, "cost_usd": None}


def usage_of(calls: Iterable[ModelCall], tool_calls: int = 0) -> Usage:
    """Add up calls that have been priced. A cost is None unless every call's is known."""
    by_model: dict[str, list[ModelCall]] = {}
    for call in calls:
        by_model.setdefault(clip(call.model or UNNAMED_MODEL, 200), []).append(call)
    if not by_model:
        return {**no_usage(), "tool_calls": tool_calls}
    total = _sum(every := [call for own in by_model.values() for call in own])
    usage: Usage = {
        "input_tokens": total["input_tokens"],
        "output_tokens": total["output_tokens"],
        "llm_calls": total["llm_calls"],
        "tool_calls": tool_calls,
        "cost_usd": total["cost_usd"],
        "models": {model: _sum(own) for model, own in by_model.items()},
    }
    if reused := [call for call in every if call.is_reused]:
        usage["reused_calls"], usage["reused_cost_usd"] = len(reused), _sum(reused)["known_cost_usd"]
    return usage


def known_cost_usd(usage: Usage) -> float:
    """Return the cost of the calls that have a price."""
    return usage["cost_usd"] or sum(model["known_cost_usd"] for model in usage.get("models", {}).values())


def _completed(seen: list[ModelCall], told: ModelCall) -> list[ModelCall]:
    """Return calls that the boundary saw, with what only another's account of them gives. A total goes to the first."""
    seen = [call for call in seen if not call.failed]
    if not (seen and told.reported):
        return []
    if not any(call.reported for call in seen):
        cost_usd = seen[0].cost_usd if told.cost_usd is None else told.cost_usd
        own = {name: getattr(seen[0], name) for name in ("span_id", "duration_s", "replayed")}
        first = told._replace(cost_usd=cost_usd, **own)
        return [first, *(call._replace(reported=True, cost_usd=0) for call in seen[1:])]
    if told.cost_usd is not None and all(call.cost_usd is None for call in seen):
        return [seen[0]._replace(cost_usd=told.cost_usd), *(call._replace(cost_usd=0) for call in seen[1:])]
    return []


def _told_once(calls: Mapping[str, ModelCall], by_id: Mapping[str, Span]) -> list[ModelCall]:
    """Count the calls that only others' spans tell of.

    Where spans nest, the innermost that report usage count: those above only repeat it or add it up.
    """
    above = {
        span_id: [outer["span_id"] for outer in ancestors(by_id[span_id], by_id) if outer["span_id"] in calls]
        for span_id in calls
    }
    repeats = {
        outer
        for inner, call in calls.items()
        for outer in above[inner]
        if call.reported or not calls[outer].reported
    }
    counted = [
        _filled_in(call, [calls[outer] for outer in above[span_id]])
        for span_id, call in calls.items()
        if span_id not in repeats and all(outer in repeats for outer in above[span_id])
    ]
    counted.sort(key=lambda call: by_id[call.span_id]["start_ns"])
    return _without_duplicates(counted, by_id)


def _filled_in(call: ModelCall, outer: list[ModelCall]) -> ModelCall:
    """Return the call, with the details that only the other spans of it give."""
    for other in outer:
        if (other.input_tokens, other.output_tokens) == (call.input_tokens, call.output_tokens):
            call = call._replace(
                model=call.model or other.model,
                provider=call.provider or other.provider,
                cached_tokens=call.cached_tokens or other.cached_tokens,
                cache_write_tokens=call.cache_write_tokens or other.cache_write_tokens,
                cost_usd=other.cost_usd if call.cost_usd is None else call.cost_usd,
            )
    return call


def _without_duplicates(calls: list[ModelCall], by_id: Mapping[str, Span]) -> list[ModelCall]:
    """Merge the two spans of a call that a framework and its model's client each traced, side by side."""
    kept: list[ModelCall] = []
    unpaired: list[int] = []
    for call in calls:
        start_ns = by_id[call.span_id]["start_ns"]
        unpaired = [at for at in unpaired[-_MAX_AT_ONCE:] if by_id[kept[at].span_id]["end_ns"] >= start_ns]
        if duplicates := [at for at in unpaired if _are_one_call(kept[at], call, by_id)]:
            at = min(duplicates, key=lambda at: kept[at].reported != call.reported)
            kept[at] = _filled_in(call, [kept[at]]) if call.reported else kept[at]
            unpaired.remove(at)
        else:
            unpaired.append(len(kept))
            kept.append(call)
    return kept


def _are_one_call(outer: ModelCall, inner: ModelCall, by_id: Mapping[str, Span]) -> bool:
    """Tell whether two libraries traced one call: one span lasts through the other, and they agree on it."""
    around, within = by_id[outer.span_id], by_id[inner.span_id]
    shorter, longer = sorted((outer.model or "", inner.model or ""), key=len)
    same_tokens = (outer.input_tokens, outer.output_tokens) == (inner.input_tokens, inner.output_tokens)
    return (
        around["attributes"].get(SCOPE) != within["attributes"].get(SCOPE)
        and around["end_ns"] >= within["end_ns"]
        and longer.startswith(shorter)
        and (same_tokens or not (outer.reported and inner.reported))
    )


def _sum(calls: list[ModelCall]) -> ModelUsage:
    known_usd = round(sum(call.cost_usd or 0.0 for call in calls), 12)
    # A request that failed without using any tokens is not billed.
    unknown = any(call.cost_usd is None and (call.reported or not call.failed) for call in calls)
    return {
        "llm_calls": len(calls),
        "input_tokens": min(sum(call.input_tokens for call in calls), _MAX_NUMBER),
        "output_tokens": min(sum(call.output_tokens for call in calls), _MAX_NUMBER),
        "cached_tokens": min(sum(call.cached_tokens for call in calls), _MAX_NUMBER),
        "duration_s": round(sum(call.duration_s for call in calls), 6),
        "cost_usd": None if unknown else known_usd,
        "known_cost_usd": known_usd,
    }


def _number(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> float | None:
    for key in keys:
        value = attributes.get(key)
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _MAX_NUMBER:
            return value
    return None


def _text(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((value for key in keys if isinstance(value := attributes.get(key), str) and value), None)
