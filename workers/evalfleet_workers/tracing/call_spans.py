"""The span of a model call that passed the boundary, in the GenAI conventions."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, cast

from opentelemetry import context, trace
from opentelemetry.context import Context

from evalfleet._boundary.metering.calls import Received, Sent
from evalfleet._boundary.metering.prompts import Prompt, messages_of, parts_of
from evalfleet._boundary.request import locate
from evalfleet._declare.budget import Prices
from evalfleet._runtime.collector import SINK_KEY
from evalfleet_core.base.ids import random_bits
from evalfleet_core.base.values import clip
from evalfleet_core.model.results import Span
from evalfleet_core.traces import model_calls as names
from evalfleet_core.traces.attributes import UNFINISHED
from evalfleet_workers.tracing.instrumentors import captures_content
from evalfleet_workers.tracing.kept_spans import Sink
from evalfleet_workers.tracing.message_cache import JsonArray, MessageCache, attribute_of
from evalfleet_workers.tracing.prices import counts_of, listed_cost_usd, own_cost_usd
from evalfleet_workers.tracing.tool_spans import stored_parent

HOLD = "eval.hold"

_COUNTS = {
    "input_tokens": names.INPUT_TOKENS[0],
    "output_tokens": names.OUTPUT_TOKENS[0],
    "cache_read_tokens": names.CACHED_TOKENS[0],
    "cache_write_tokens": names.CACHE_WRITE_TOKENS[0],
    "output_reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_MAX_NAME_CHARS = 200
_MAX_REASON_CHARS = 2000


def facts_of_request(sent: Sent) -> dict[str, Any]:
    """Return the attributes that are known before the reply. Calls share them, so nobody may change them."""
    return _facts_of(*sent[:4])


@lru_cache(maxsize=256)
def _facts_of(operation: str, api: str, url: str, model: str | None) -> dict[str, Any]:
    address = locate(url).address
    return {
        names.SCOPE: names.BOUNDARY_SCOPE,
        names.OPERATION: operation,
        names.PROVIDER[0]: api,
        # A server that takes no name goes by its address, for `prices`.
        names.MODEL[-1]: clip(model or str(address), _MAX_NAME_CHARS),
        "server.address": clip(address.host, _MAX_NAME_CHARS),
        "server.port": address.port or 0,
    }


def facts_of_reply(sent: Sent, received: Received, prices: Prices) -> dict[str, Any]:
    counts = counts_of(received.usage, sent.url)
    facts: dict[str, Any] = {name: int(counts[kind]) for kind, name in _COUNTS.items() if kind in counts}
    cost_usd = own_cost_usd(counts, prices, received.model, facts_of_request(sent)[names.MODEL[-1]])
    if cost_usd is None:
        cost_usd = received.cost_usd if math.isfinite(received.cost_usd or 0) else None
    if cost_usd is None:
        cost_usd = listed_cost_usd(counts, sent, received.model, received.terms)
    further = {
        names.COST_USD[0]: cost_usd,
        names.MODEL[0]: received.model and clip(received.model, _MAX_NAME_CHARS),
        names.STATUS_CODE: received.status,
        names.HELD_S: sum(until_ns - since_ns for _, since_ns, until_ns in received.holds) / 1e9 or None,
        names.UNSENT: None if received.was_taken else True,
        names.REPLAYED: received.replayed and received.replayed[0],
        names.RECORDED_S: received.replayed and received.replayed[1],
        "error.type": received.error,
    }
    return facts | {name: value for name, value in further.items() if value is not None}


@dataclass(eq=False)
class CallSpan:
    """What a call's span is made from."""

    span_id: int
    parent_id: int
    sent: Sent
    prompt: Prompt
    facts: dict[str, Any]
    prices: Prices
    receive: Callable[[], Received] | None = None
    """What reads its reply, once it has ended."""

    @cached_property
    def reply(self) -> tuple[Received, dict[str, Any]]:
        assert self.receive
        received = self.receive()
        return received, facts_of_reply(self.sent, received, self.prices)


class CallSpans:
    """The maker of one trial's spans of calls. No code runs under them, so they need no tracer."""

    def __init__(self, root: Context | None, prices: Prices) -> None:
        self._prices = prices
        self._sink = cast("Sink | None", context.get_value(SINK_KEY, root))
        self._root_id = trace.get_current_span(root).get_span_context().span_id
        self._messages = MessageCache()
        self._with_content = captures_content()

    def start(self, sent: Sent, facts: dict[str, Any], prompt: Prompt, within: trace.SpanContext) -> CallSpan:
        """Begin a span below `within`, or below the root if that is not in the trial's trace."""
        is_ours = self._sink and within.trace_id == self._sink.trace_id
        parent_id = stored_parent(within.span_id) if is_ours else self._root_id
        span = CallSpan(random_bits(64), parent_id, sent, prompt, facts, self._prices)
        if self._sink:
            self._sink.begin(span.span_id, partial(self._describe, span))
        return span

    def end(self, span: CallSpan, receive: Callable[[], Received], holds: list[tuple[str, int, int]]) -> None:
        span.receive = receive
        if self._sink:
            for hold in holds:
                self._sink.begin(hold_id := random_bits(64), partial(_describe_hold, hold_id, span, *hold))
                self._sink.finish(hold_id)
            self._sink.finish(span.span_id, span.prompt.body_bytes)

    def _describe(self, span: CallSpan) -> Span:
        received, facts = span.reply if span.receive else (None, {})
        attributes = span.facts | facts
        if self._with_content:
            if system := span.prompt.system:
                attributes["gen_ai.system_instructions"] = self._messages.attribute(system, parts_of)
            if items := span.prompt.items:
                attributes["gen_ai.input.messages"] = self._messages.attribute(items, messages_of)
            if received and received.messages:
                attributes["gen_ai.output.messages"] = attribute_of(received.messages)
        if received is None:
            # A span that has only begun is passed on as it is, and not by way of the pool.
            attributes |= {
                key: str(value) for key, value in attributes.items() if isinstance(value, JsonArray)
            }
            attributes[UNFINISHED] = True
        title = f"{span.sent.operation} {span.facts[names.MODEL[-1]]}"
        end_ns = received.end_ns if received else time.time_ns()
        body = _span(span.span_id, span.parent_id, title, span.sent.start_ns, end_ns, attributes)
        body["kind"] = "client"
        if received and (error := received.error):
            body["status"], body["status_message"] = "error", f"HTTP {error}" if error.isdecimal() else error
        return body


def _describe_hold(span_id: int, call: CallSpan, reason: str, since_ns: int, until_ns: int) -> Span:
    why = {"evalfleet.hold.reason": clip(reason, _MAX_REASON_CHARS)}
    return _span(span_id, call.span_id, HOLD, since_ns, until_ns, why)


def _span(
    span_id: int, parent_id: int, name: str, start_ns: int, end_ns: int, attributes: dict[str, Any]
) -> Span:
    return {
        "span_id": f"{span_id:016x}",
        "parent_span_id": f"{parent_id:016x}",
        "name": name,
        "start_ns": start_ns,
        "end_ns": end_ns,
        "status": "unset",
        "attributes": attributes,
    }
