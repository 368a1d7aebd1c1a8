"""Counting what a trial uses as its spans start and end, and holding it to its budget."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from evalfleet._declare.budget import Budget, Prices
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import Trial
from evalfleet_core.model.results import Span, ToolCall, Usage
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.model_calls import (
    COST_USD,
    READ,
    SCOPE,
    UNNAMED_MODEL,
    ModelCall,
    is_model_span,
    model_call,
    model_calls,
    usage_of,
)
from evalfleet_workers.tracing.framework_tools import FrameworkTools, tool_name
from evalfleet_workers.tracing.prices import cost_usd

log = logging.getLogger(__name__)

METER_KEY = "evalfleet.meter"
_NOT_ENDED_NS = 2**63


class Meter:
    """The count of what an agent uses through all its tries, or else of what a trial's scorers use."""

    def __init__(self, prices: Prices, budget: Budget | None = None) -> None:
        self.on_over_budget: Callable[[], object] = lambda: None
        self._budget = budget
        self._calls = _ModelCalls(prices)
        self._tools: dict[Trial, FrameworkTools] = {}
        self._tool_calls = 0
        self._open: dict[int, tuple[Trial, int]] = {}
        """Each open span's trial, and how many tool calls that had made before it."""
        self._closed = False
        self._lock = threading.RLock()

    def close(self) -> Usage | None:
        """Return what it has counted, or None if no model was called."""
        with self._lock:
            self._closed = True
            self._tools.clear()  # Its trials refer back to it, and would be left to the garbage collector.
            self._open.clear()
            return usage_of(self._calls.calls()) if self._calls else None

    def admit(self, trial: Trial, call: ToolCall) -> int | None:
        """Count a `@tool` call that is starting, or return the place that a framework's span took for it."""
        with self._lock:
            index = self._tools_of(trial).claim(call["name"])
            if index is None:
                self._count_tool_call(trial)
                trial.stop_if_over_budget()
            return index

    def started(self, span: ReadableSpan, trial: Trial) -> None:
        """Note a span that is starting. This raises `BudgetExceeded` to keep a call from being made."""
        span_id, parent_id = span.context.span_id, span.parent.span_id if span.parent else 0
        attributes = span.attributes or {}
        is_model, tool = is_model_span(attributes), tool_name(span)
        # OpenInference says what a span is only later, so any of its spans may be a call.
        if is_model or tool or _scope(span).startswith("openinference."):
            trial.stop_if_over_budget()
        with self._lock:
            if self._closed:
                return
            calls_before = len(trial.tool_calls)
            self._calls.note_parent(span_id, parent_id)
            if is_model:
                self._calls.enter(span)
                self._check(trial)
                if trial.over_budget:
                    self._calls.withdraw(span_id)
                    trial.stop_if_over_budget()
            elif tool and trial.agent_running:
                tools = self._tools_of(trial)
                within = scope.get().call
                repeat = tools.repeats(parent_id, tool) or bool(within and within.goes_by(tool))
                if not repeat:
                    self._count_tool_call(trial)
                    trial.stop_if_over_budget()
                tools.started(span, tool, repeat)
            elif attrs.STUBBED in attributes:
                self._tools_of(trial).note_decorated(span_id, span.name)
            self._open[span_id] = trial, calls_before

    def ended(self, span: ReadableSpan) -> dict[str, Any]:
        """Note a span's end, and return the attributes that a model call's span gains in the stored trace."""
        trial, calls_before = self._open.pop(span.context.span_id, (None, 0))
        if trial is None or not trial.is_here():
            return {}
        with self._lock:
            if trial.agent_running and self._tools_of(trial).ended(span, calls_before):
                self._count_tool_call(trial)
            if attrs.STUBBED in (span.attributes or {}) or (call := self._calls.enter(span)) is None:
                return {}
            self._check(trial)
        if call.cost_usd is not None:
            return {SCOPE: _scope(span), COST_USD[0]: call.cost_usd}
        if call.reported and self._budget and self._budget.max_cost_usd is not None:
            _warn_of_no_price(call.model or UNNAMED_MODEL)
        return {SCOPE: _scope(span)}

    def _tools_of(self, trial: Trial) -> FrameworkTools:
        return self._tools.get(trial) or self._tools.setdefault(trial, FrameworkTools(trial))

    def _count_tool_call(self, trial: Trial) -> None:
        self._tool_calls += 1
        self._check(trial)

    def _check(self, trial: Trial) -> None:
        if self._budget is None or trial.over_budget or not (trial.agent_running and self._excess()):
            return
        self._calls.recount()
        if excess := self._excess():
            trial.impose("over_budget", excess)
            trial.over_budget = True
            self.on_over_budget()

    def _excess(self) -> str | None:
        calls = self._calls
        used = {
            "max_llm_calls": calls.llm_calls,
            "max_tool_calls": self._tool_calls,
            "max_steps": calls.llm_calls + self._tool_calls,
            "max_tokens": calls.tokens,
            "max_cost_usd": round(calls.cost_usd, 12),
        }
        for name, amount in used.items():
            if (limit := getattr(self._budget, name)) is not None and amount > limit:
                return f"The agent was stopped for passing its budget of {name}={limit}."
        return None


class _ModelCalls:
    """The model calls so far. They are kept apart from the trace, so one counts even if its span is dropped."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._parents: dict[int, int] = {}
        self._spans: dict[int, Span] = {}
        # Upper bounds, which count a call once for each of its spans until `recount` makes them exact.
        self.llm_calls = self.tokens = 0
        self.cost_usd = 0.0

    def __bool__(self) -> bool:
        return bool(self._spans)

    def note_parent(self, span_id: int, parent_id: int) -> None:
        self._parents[span_id] = parent_id

    def enter(self, source: ReadableSpan) -> ModelCall | None:
        """Note a span as it starts, and again as it ends. Return its call, priced, if it tells of one."""
        span_id, attributes = source.context.span_id, {**(source.attributes or {}), SCOPE: _scope(source)}
        span: Span = {
            "span_id": str(span_id),
            "parent_span_id": None,
            "name": "",
            "start_ns": source.start_time or 0,
            "end_ns": source.end_time or _NOT_ENDED_NS,
            "status": "error" if source.status.status_code is StatusCode.ERROR else "ok",
            "attributes": {key: attributes[key] for key in READ if key in attributes},
        }
        if (call := model_call(span)) is None:
            return None
        call = call._replace(cost_usd=cost_usd(call, self._prices))
        if call.cost_usd is not None:
            span["attributes"][COST_USD[0]] = call.cost_usd
        self.llm_calls += span_id not in self._spans
        self.tokens += call.input_tokens + call.output_tokens
        self.cost_usd += call.cost_usd or 0
        self._spans[span_id] = span
        return call

    def withdraw(self, span_id: int) -> None:
        """Forget a call that was refused."""
        self._spans.pop(span_id, None)

    def recount(self) -> None:
        calls = self.calls()
        self.llm_calls = len(calls)
        self.tokens = sum(call.input_tokens + call.output_tokens for call in calls)
        self.cost_usd = sum(call.cost_usd or 0 for call in calls)

    def calls(self) -> list[ModelCall]:
        for span_id, span in self._spans.items():
            above = self._parents.get(span_id)
            while above and above not in self._spans:
                above = self._parents.get(above)
            span["parent_span_id"] = str(above) if above else None
        return [
            call._replace(duration_s=0) if self._spans[int(call.span_id)]["end_ns"] == _NOT_ENDED_NS else call
            for call in model_calls(self._spans.values())
        ]


def _scope(span: ReadableSpan) -> str:
    return span.instrumentation_scope.name if span.instrumentation_scope else ""


@functools.lru_cache(maxsize=100)
def _warn_of_no_price(model: str) -> None:
    log.warning(
        "%r has no known price, so max_cost_usd cannot limit it. Give one with Eval(prices=...).", model
    )
