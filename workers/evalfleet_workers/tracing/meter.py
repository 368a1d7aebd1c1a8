"""Counting what a trial uses, as its calls pass the boundary and its spans end, and holding it to its budget."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk.trace import ReadableSpan

from evalfleet._boundary.metering.calls import Call, Received, Sent
from evalfleet._boundary.metering.prompts import Prompt
from evalfleet._declare.budget import Budget, Prices
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import TRIAL_KEY, Trial, current_trial
from evalfleet_core.model.results import ToolCall, Usage
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.model_calls import ModelCall, is_model_span, usage_of
from evalfleet_core.traces.paid import Paid
from evalfleet_workers.tracing.call_spans import CallSpan, CallSpans, facts_of_request
from evalfleet_workers.tracing.framework_tools import FrameworkTools, tool_name
from evalfleet_workers.tracing.ledger import Ledger, Seen, scope_of
from evalfleet_workers.tracing.prices import counts_of

METER_KEY = "evalfleet.meter"
_MAX_UNSETTLED = 32


class Meter:
    """The count of what an agent uses through all its tries, or else of what a role or a trial's scorers use."""

    def __init__(self, prices: Prices, budget: Budget | None = None, role: str | None = None) -> None:
        self.on_over_budget: Callable[[], object] = lambda: None
        self.on_call: Callable[[], object] = lambda: None
        """The listener that is told, on any thread, when a model call has ended."""
        self.tools_asked_for: set[str] = set()
        """The names of the tools in its calls' replies, which is whole once it is closed."""
        self._prices = prices
        self.budget = budget
        self._role = {attrs.ROLE: role} if role else {}
        self._forgiven: dict[str, float] = {}
        self._calls = Ledger(prices)
        self._call_spans: CallSpans | None = None
        self._under_way: dict[Call, tuple[Trial, Seen, CallSpan]] = {}
        self._unsettled: list[tuple[Seen, CallSpan]] = []
        """The calls that have ended, and whose replies are read only when a count is needed."""
        self._context: context.Context | None = None
        self._tools: dict[Trial, FrameworkTools] = {}
        self._tool_calls = 0
        self._open: dict[int, tuple[Trial, int]] = {}
        """Each open span's trial, and how many tool calls that had made before it."""
        self._closed = False
        self._lock = threading.RLock()

    def watch(self, trial: Trial) -> None:
        """Count this trial's model calls. One that is made outside its context gets a span in the present one."""
        trial.meter, self._context = self, context.get_current()

    def restart_budget(self) -> None:
        """Hold only what is used from now on to the budget. What came before stays in the count."""
        self._end_calls()
        with self._lock:
            self._settle()
            self._calls.recount()
            self._forgiven = self._used()

    def paid(self) -> Paid:
        """Return what providers have answered so far."""
        return Paid.of(call for call in self._counted() if not call.replayed)

    def accounted(self) -> Paid:
        """Return the part of the usage that this experiment paid for, in this attempt or an earlier one."""
        return Paid.of(call for call in self._counted() if not call.is_reused)

    def close(self) -> Usage | None:
        """Stop counting, and return the usage, or None if no model was called."""
        self._end_calls()
        with self._lock:
            self._closed = True
            self._tools.clear()  # Its trials refer back to it, and would be left to the garbage collector.
            self._open.clear()
            self._context = self._call_spans = None
        return usage_of(calls) if (calls := self._counted()) else None

    def call_started(self, trial: Trial, call: Call, prompt: Prompt) -> None:
        trial.stop_if_over_budget()
        within = None if current_trial() is trial else self._context
        parent = trace.get_current_span(within).get_span_context()
        with self._lock:
            if self._closed:
                return
            facts = facts_of_request(call.sent)
            seen = self._calls.see(call.sent, facts, parent.span_id)
            self._check(trial)
            if trial.over_budget:
                self._calls.withdraw(seen)
                trial.stop_if_over_budget()
            self._under_way[call] = trial, seen, self._start_span(seen, facts, prompt, parent)
            call.span_id = seen.span["span_id"]

    def call_ended(self, call: Call) -> None:
        if under_way := self._under_way.pop(call, None):
            self._end(*under_way, call.received, call.holds())

    def tokens_of(self, call: Call) -> int:
        counts = counts_of(call.received().usage, call.sent.url)
        return int(counts.get("input_tokens", 0) + counts.get("output_tokens", 0))

    def call_made_in_child(self, trial: Trial, report: list[Any]) -> None:
        sent, prompt, received = Sent(*report[0]), Prompt(*report[1]), Received(*report[2])
        with self._lock:
            if self._closed:
                return
            facts = facts_of_request(sent)
            seen = self._calls.see(sent, facts, 0)
            span = self._start_span(seen, facts, prompt, trace.INVALID_SPAN_CONTEXT)
            self._end(trial, seen, span, lambda: received, received.holds)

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
        if is_model or tool or scope_of(span).startswith("openinference."):
            trial.stop_if_over_budget()
        with self._lock:
            if self._closed:
                return
            calls_before = len(trial.tool_calls)
            self._calls.note_parent(span_id, parent_id)
            if is_model:
                self._settle()
                self._calls.tell(span)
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
            self._open[span_id] = trial, calls_before

    def ended(self, span: ReadableSpan) -> dict[str, Any]:
        """Note a span's end, and return the attributes that a model call's span gains in the stored trace."""
        trial, calls_before = self._open.pop(span.context.span_id, (None, 0))
        if trial is None or not trial.is_here():
            return {}
        with self._lock:
            if trial.agent_running and self._tools_of(trial).ended(span, calls_before):
                self._count_tool_call(trial)
            self._settle()
            if (gained := self._calls.tell(span)) is None:
                return {}
            self._check(trial)
        self.on_call()
        return gained | self._role

    def _counted(self) -> list[ModelCall]:
        with self._lock:
            self._settle()
            return self._calls.calls() if self._calls.llm_calls else []

    def _start_span(
        self, seen: Seen, facts: dict[str, Any], prompt: Prompt, parent: trace.SpanContext
    ) -> CallSpan:
        self._call_spans = self._call_spans or CallSpans(self._context, self._prices)
        span = self._call_spans.start(seen.sent, facts | self._role if self._role else facts, prompt, parent)
        seen.span["span_id"] = f"{span.span_id:016x}"
        return span

    def _end(
        self,
        trial: Trial,
        seen: Seen,
        span: CallSpan,
        receive: Callable[[], Received],
        holds: list[tuple[str, int, int]],
    ) -> None:
        with self._lock:
            if self._call_spans is None:  # It is closed.
                return
            self._call_spans.end(span, receive, holds)
            self._unsettled.append((seen, span))
            if self.budget or len(self._unsettled) >= _MAX_UNSETTLED:
                self._settle()
                self._check(trial)
        self.on_call()

    def _settle(self) -> None:
        unsettled, self._unsettled = self._unsettled, []
        for seen, span in unsettled:
            received, facts = span.reply
            self._calls.settle(seen, facts, received)
            for message in received.messages:
                self.tools_asked_for |= {str(part["name"]) for part in message["parts"] if "name" in part}

    def _end_calls(self) -> None:
        """Count the calls whose replies the agent has left unread or unclosed, as far as they were heard."""
        for call in list(self._under_way):
            call.end(None)

    def _tools_of(self, trial: Trial) -> FrameworkTools:
        return self._tools.get(trial) or self._tools.setdefault(trial, FrameworkTools(trial))

    def _count_tool_call(self, trial: Trial) -> None:
        self._tool_calls += 1
        self._check(trial)

    def _check(self, trial: Trial) -> None:
        if self.budget is None or trial.over_budget or not (trial.agent_running and self._excess()):
            return
        self._calls.recount()
        if excess := self._excess():
            trial.impose("over_budget", excess)
            trial.over_budget = True
            self.on_over_budget()

    def _used(self) -> dict[str, float]:
        calls = self._calls
        return {
            "max_llm_calls": calls.llm_calls,
            "max_tool_calls": self._tool_calls,
            "max_steps": calls.llm_calls + self._tool_calls,
            "max_tokens": calls.tokens,
            "max_cost_usd": calls.cost_usd,
        }

    def _excess(self) -> str | None:
        for name, amount in self._used().items():
            limit = getattr(self.budget, name)
            if limit is not None and round(amount - self._forgiven.get(name, 0), 12) > limit:
                return f"{'It' if self._role else 'The agent'} was stopped for passing its budget of {name}={limit}."
        return None


@contextmanager
def within(trial: Trial, meter: Meter) -> Iterator[None]:
    """Make this the current trial, whose calls this meter counts."""
    token = context.attach(context.set_value(TRIAL_KEY, trial, context.set_value(METER_KEY, meter)))
    meter.watch(trial)
    try:
        yield
    finally:
        context.detach(token)
