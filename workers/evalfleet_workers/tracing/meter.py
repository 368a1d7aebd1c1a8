"""Counting what a trial uses as its spans start and end, and holding it to its budget."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from opentelemetry import context
from opentelemetry.trace import StatusCode

from evalfleet._declare.budget import Budget, Prices
from evalfleet._runtime.trial import Trial
from evalfleet_core.model.results import ToolCall, Usage
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces import model_calls
from evalfleet_core.traces.model_calls import ModelCall, is_model_span
from evalfleet_core.traces.usage import UNNAMED_MODEL, usage_of
from evalfleet_workers.execution.own_spans import AnySpan
from evalfleet_workers.tracing.framework_tools import FrameworkTools, tool_name
from evalfleet_workers.tracing.ledger import Ledger

log = logging.getLogger(__name__)

CONTEXT_KEY = "evalfleet.meter"


class _Open(NamedTuple):
    meter: "Meter"
    trial: Trial
    calls_before: int


_open: dict[int, _Open] = {}


def span_started(span: AnySpan, trial: Trial) -> None:
    """Raises `BudgetExceeded` to keep a model or tool call from being made."""
    meter = context.get_value(CONTEXT_KEY)
    if isinstance(meter, Meter) and trial.is_here() and span.context.span_id not in _open:
        meter.started(span, trial)


def span_ended(span: AnySpan) -> dict[str, Any]:
    """Gives the attributes that a model call's span gains in the stored trace."""
    entry = _open.pop(span.context.span_id, None)
    return entry.meter.ended(span, entry) if entry and entry.trial.is_here() else {}


class Meter:
    """Serves an agent through all its tries, or else a trial's scorers."""

    def __init__(self, prices: Prices, budget: Budget | None = None) -> None:
        self.on_over_budget: Callable[[], object] = lambda: None
        self._budget = budget
        self._ledger = Ledger(prices)
        self._tools: dict[Trial, FrameworkTools] = {}
        self._tool_calls = 0
        self._span_ids: set[int] = set()
        self._closed = False
        self._lock = threading.RLock()

    def close(self) -> Usage | None:
        """What it has counted, or None if no model was called."""
        with self._lock:
            self._closed = True
            self._tools.clear()  # Its trials refer back to it, and would be left to the garbage collector.
            for span_id in self._span_ids:
                _open.pop(span_id, None)
            return usage_of(self._ledger.calls()) if self._ledger else None

    def admit(self, trial: Trial, call: ToolCall) -> int | None:
        """A `@tool` call is starting."""
        with self._lock:
            index = self._tools_of(trial).claim(call["name"])
            if index is None:
                self._count_tool_call(trial)
                trial.stop_if_over_budget()
            return index

    def started(self, span: AnySpan, trial: Trial) -> None:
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
            self._ledger.place(span_id, parent_id)
            if is_model:
                self._enter(span)
                self._check(trial)
                if trial.over_budget:
                    self._ledger.withdraw(span_id)
                    trial.stop_if_over_budget()
            elif tool and trial.agent_running:
                tools = self._tools_of(trial)
                if not (repeat := tools.repeats(parent_id, tool)):
                    self._count_tool_call(trial)
                    trial.stop_if_over_budget()
                tools.started(span, tool, repeat)
            elif attrs.STUBBED in attributes:
                self._tools_of(trial).note_decorated(span_id, span.name)
            self._span_ids.add(span_id)
            _open[span_id] = _Open(self, trial, calls_before)

    def ended(self, span: AnySpan, entry: _Open) -> dict[str, Any]:
        trial = entry.trial
        with self._lock:
            self._span_ids.discard(span.context.span_id)
            if trial.agent_running and self._tools_of(trial).ended(span, entry.calls_before):
                self._count_tool_call(trial)
            if attrs.STUBBED in (span.attributes or {}) or (call := self._enter(span)) is None:
                return {}
            self._check(trial)
        if call.cost_usd is not None:
            return {model_calls.SCOPE: _scope(span), model_calls.COST_USD[0]: call.cost_usd}
        if call.reported and self._budget and self._budget.max_cost_usd is not None:
            _warn_of_no_price(call.model or UNNAMED_MODEL)
        return {model_calls.SCOPE: _scope(span)}

    def _tools_of(self, trial: Trial) -> FrameworkTools:
        return self._tools.get(trial) or self._tools.setdefault(trial, FrameworkTools(trial))

    def _enter(self, span: AnySpan) -> ModelCall | None:
        attributes = {**(span.attributes or {}), model_calls.SCOPE: _scope(span)}
        failed = span.status.status_code is StatusCode.ERROR
        return self._ledger.enter(
            span.context.span_id, attributes, span.start_time or 0, span.end_time, failed
        )

    def _count_tool_call(self, trial: Trial) -> None:
        self._tool_calls += 1
        self._check(trial)

    def _check(self, trial: Trial) -> None:
        if self._budget is None or trial.over_budget or not (trial.agent_running and self._excess()):
            return
        self._ledger.recount()
        if excess := self._excess():
            trial.impose("over_budget", excess)
            trial.over_budget = True
            self.on_over_budget()

    def _excess(self) -> str | None:
        ledger = self._ledger
        used = {
            "max_llm_calls": ledger.llm_calls,
            "max_tool_calls": self._tool_calls,
            "max_steps": ledger.llm_calls + self._tool_calls,
            "max_tokens": ledger.tokens,
            "max_cost_usd": round(ledger.cost_usd, 12),
        }
        for name, amount in used.items():
            if (limit := getattr(self._budget, name)) is not None and amount > limit:
                return f"The agent was stopped for passing its budget of {name}={limit}."
        return None


def _scope(span: AnySpan) -> str:
    return span.instrumentation_scope.name if span.instrumentation_scope else ""


@functools.lru_cache(maxsize=100)
def _warn_of_no_price(model: str) -> None:
    log.warning(
        "%r has no known price, so max_cost_usd cannot limit it. Give one with Eval(prices=...).", model
    )
