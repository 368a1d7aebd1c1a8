"""The span of a model call that passed the boundary, in the GenAI conventions."""

import os
from collections.abc import Iterator
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from evalfleet._boundary.metering.calls import Received, Sent
from evalfleet._boundary.metering.prompts import Prompt, messages_of, parts_of
from evalfleet._boundary.request import locate
from evalfleet._declare.budget import Prices
from evalfleet._runtime.collector import own_provider
from evalfleet_core.base.values import clip
from evalfleet_core.traces import model_calls as names
from evalfleet_workers.tracing.instrumentors import CAPTURE_CONTENT
from evalfleet_workers.tracing.message_cache import MessageCache
from evalfleet_workers.tracing.prices import counts_of, listed_cost_usd, own_cost_usd

HOLD = "eval.hold"

_COUNTS = {
    "input_tokens": names.INPUT_TOKENS[0],
    "output_tokens": names.OUTPUT_TOKENS[0],
    "cache_read_tokens": names.CACHED_TOKENS[0],
    "cache_write_tokens": names.CACHE_WRITE_TOKENS[0],
    "output_reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_MAX_NAME_CHARS = 200
_tracer = own_provider().get_tracer(names.BOUNDARY_SCOPE)


def model_name(sent: Sent) -> str:
    """Return the model that was asked for. A server that takes no name goes by its address, for `prices`."""
    return clip(sent.model or str(locate(sent.url).address), _MAX_NAME_CHARS)


def facts_of_request(sent: Sent) -> dict[str, Any]:
    address = locate(sent.url).address
    return {
        names.SCOPE: names.BOUNDARY_SCOPE,
        names.OPERATION: sent.operation,
        names.PROVIDER[0]: sent.api,
        names.MODEL[-1]: model_name(sent),
        "server.address": address.host,
        "server.port": address.port or 0,
    }


def facts_of_reply(sent: Sent, received: Received, prices: Prices) -> dict[str, Any]:
    counts = counts_of(received.usage, sent.url)
    facts: dict[str, Any] = {name: int(counts[kind]) for kind, name in _COUNTS.items() if kind in counts}
    cost_usd = own_cost_usd(counts, prices, received.model, model_name(sent))
    if cost_usd is None:
        cost_usd = received.cost_usd
    if cost_usd is None:
        cost_usd = listed_cost_usd(counts, sent, received.model, received.terms)
    further = {
        names.COST_USD[0]: cost_usd,
        names.MODEL[0]: received.model and clip(received.model, _MAX_NAME_CHARS),
        names.STATUS_CODE: received.status,
        names.HELD_S: sum(until_ns - since_ns for _, since_ns, until_ns in received.holds) / 1e9 or None,
        names.UNSENT: None if received.was_taken else True,
        "error.type": received.error,
    }
    return facts | {name: value for name, value in further.items() if value is not None}


class CallSpans:
    """The maker of one trial's spans of calls."""

    def __init__(self) -> None:
        self._messages = MessageCache()
        self._with_content = os.environ.get(CAPTURE_CONTENT, "").upper() not in ("NO_CONTENT", "FALSE")

    def start(self, sent: Sent, facts: dict[str, Any], prompt: Prompt, parent: Context | None) -> trace.Span:
        attributes = dict(facts)
        if self._with_content and prompt.system:
            attributes["gen_ai.system_instructions"] = self._messages.attribute(prompt.system, parts_of)
        if self._with_content and prompt.items:
            attributes["gen_ai.input.messages"] = self._messages.attribute(prompt.items, messages_of)
        name = f"{sent.operation} {facts[names.MODEL[-1]]}"
        return _tracer.start_span(name, parent, trace.SpanKind.CLIENT, attributes, start_time=sent.start_ns)

    def end(self, span: trace.Span, facts: dict[str, Any], received: Received) -> None:
        span.set_attributes(facts)
        if self._with_content and received.messages:
            span.set_attribute(
                "gen_ai.output.messages", self._messages.attribute(received.messages, _as_it_is)
            )
        if error := received.error:
            span.set_status(trace.StatusCode.ERROR, f"HTTP {error}" if error.isdecimal() else error)
        for reason, since_ns, until_ns in received.holds:
            within, why = trace.set_span_in_context(span), {"evalfleet.hold.reason": reason}
            _tracer.start_span(HOLD, within, attributes=why, start_time=since_ns).end(until_ns)
        span.end(received.end_ns)


def _as_it_is(message: object) -> Iterator[object]:
    yield message
