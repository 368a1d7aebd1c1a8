"""Traces and spans as the protocol answers them."""

import json
import sys
from collections.abc import Callable, Collection
from typing import Any

from evalfleet_core.base.values import storable
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces import model_calls
from evalfleet_core.traces.model_calls import model_call
from evalfleet_registry.atlan.envelope import Object
from evalfleet_registry.store.traces import facts
from evalfleet_registry.store.traces.facts import TraceFacts, number, text

_METADATA = "atlan.metadata."
_SERVICE = "service.name"
_RUN_STATUS = {"error": "error", "ok": "completed", "unset": "completed"}


def summary(trace_id: str, trace: TraceFacts, workspace_id: str) -> Object:
    root, calls = trace.root, trace.calls.values()
    input_tokens = sum(call.input_tokens for call in calls)
    output_tokens = sum(call.output_tokens for call in calls)
    return {
        "trace_id": trace_id,
        "workspace_id": workspace_id,
        "is_complete": root is not None,
        "trace_status": trace.status,
        "run_status": root and (text(root, "atlan.trace.status") or _RUN_STATUS[trace.status]),
        **_times(trace.start_ns, trace.end_ns, trace.duration_ns),
        "root_span_id": root and root["span_id"],
        "root_span_name": root and root["name"],
        "service_name": text(root or trace.spans[0], _SERVICE),
        "models": sorted({call.model for call in calls if call.model}),
        "providers": sorted({call.provider for call in calls if call.provider}),
        "summary": {
            "span_count": len(trace.spans),
            "error_count": trace.error_count,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "total_cost_usd": trace.cost_usd,
        },
    }


def span(trace_id: str, stored: Span, fields: Collection[str]) -> Object:
    """`core` holds what a span must have, so it is always given."""
    view: Object = {"trace_id": trace_id}
    for name, group in FIELDS.items():
        if name == "core" or name in fields:
            view |= group(stored)
    return {key: value for key, value in view.items() if value is not None}


def _core(stored: Span) -> Object:
    return {
        "span_id": stored["span_id"],
        "parent_span_id": stored["parent_span_id"],
        "name": stored["name"],
        "span_kind": stored.get("kind", "internal"),
        "span_type": facts.span_type(stored),
        "span_status": stored["status"],
        **_times(stored["start_ns"], stored["end_ns"], facts.duration_ns(stored)),
        "model": text(stored, *model_calls.MODEL),
        "provider": text(stored, *model_calls.PROVIDER),
        "tool_name": facts.tool_name(stored),
        "session_id": text(stored, "session.id"),
        "service_name": text(stored, _SERVICE),
        "score_name": text(stored, attrs.SCORE_NAME),
        "score_value": number(stored, attrs.SCORE_VALUE),
        "scorer_id": text(stored, attrs.SCORER_ID),
        "scorer_version": facts.scorer_version(stored),
    }


def _times(start_ns: int, end_ns: int, duration_ns: int) -> Object:
    return {
        "started_at_unix_seconds": start_ns // 10**9,
        "ended_at_unix_seconds": end_ns // 10**9,
        "duration_ms": round(duration_ns / 1e6),
    }


def io(stored: Span) -> Object:
    attributes = stored["attributes"]
    return {
        side: next((_decoded(attributes[key]) for key in keys if key in attributes), None)
        for side, keys in (("input", attrs.INPUTS), ("output", attrs.OUTPUTS))
    }


def _decoded(payload: Any) -> Any:
    """An object or a list was written as JSON text. Any other text may be the user's own, and stays text."""
    if not (isinstance(payload, str) and payload.startswith(("{", "["))):
        return payload
    try:
        stored = storable(json.loads(payload), sys.maxsize)
    except (ValueError, RecursionError):
        return payload
    return payload if stored.truncated else stored.value


def _metadata(stored: Span) -> Object:
    pairs = stored["attributes"].items()
    return {"metadata": {key.removeprefix(_METADATA): v for key, v in pairs if key.startswith(_METADATA)}}


def _usage(stored: Span) -> Object:
    if (call := model_call(stored)) is None:
        return {}
    usage = {
        "input_tokens": call.input_tokens,
        "output_tokens": call.output_tokens,
        "total_tokens": call.input_tokens + call.output_tokens,
        "cache_read_tokens": call.cached_tokens,
        "cache_write_tokens": call.cache_write_tokens,
    }
    return {"usage": usage}


def _cost(stored: Span) -> Object:
    if (call := model_call(stored)) is None or call.cost_usd is None:
        return {}
    cost = {
        "input_cost_usd": number(stored, "gen_ai.usage.input_cost", "llm.cost.prompt") or 0,
        "output_cost_usd": number(stored, "gen_ai.usage.output_cost", "llm.cost.completion") or 0,
        "total_cost_usd": call.cost_usd,
    }
    return {"cost": cost}


FIELDS: dict[str, Callable[[Span], Object]] = {
    "core": _core,
    "io": io,
    "metadata": _metadata,
    "attributes": lambda stored: {"attributes": stored["attributes"]},
    "events": lambda stored: {"events": stored.get("events", [])},
    "usage": _usage,
    "cost": _cost,
    "error": lambda stored: {"status_message": stored.get("status_message")},
}
