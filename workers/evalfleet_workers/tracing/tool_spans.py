"""The spans of tool calls.

Such a span never becomes OpenTelemetry's current one. So the agent's own tracing is as it is in production, and a call
costs no tracer. What is made within the call goes beneath it only in the stored trace.
"""

import time
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace

from evalfleet._runtime.scope import scope
from evalfleet_core.base.ids import random_bits
from evalfleet_core.base.values import clip, describe_error, redact, user_traceback
from evalfleet_core.model.results import Span, ToolCall
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.tracing.kept_spans import Sink


def stored_parent(span_id: int) -> int:
    """Return the parent to store for what starts within this span: the caller's tool call, if that has come between."""
    call = scope.get().call
    span = call.span if call else None
    return span.span_id if isinstance(span, ToolSpan) and span.within_id == span_id else span_id


@dataclass(eq=False)
class ToolSpan:
    """What one call's span is made from."""

    sink: Sink
    span_id: int
    within_id: int
    """The span that was current as the call began."""
    parent_id: int
    name: str
    args: dict[str, Any]
    call: ToolCall
    start_ns: int
    end_ns: int | None = None
    is_blocked: bool = False
    raised: dict[str, str] | None = None

    def end(self, is_blocked: bool, error: BaseException | None, end_ns: int) -> None:
        if isinstance(error, Exception):
            self.raised = {
                "exception.type": type(error).__qualname__,
                "exception.message": describe_error(error).partition(": ")[2],
                "exception.stacktrace": user_traceback(error),
            }
        self.is_blocked, self.end_ns = is_blocked, end_ns
        self.sink.finish(self.span_id)

    def describe(self) -> Span:
        call, name = self.call, clip(self.name, 500)
        attributes = {
            attrs.TYPE: "tool",
            attrs.TOOL_NAME: name,
            attrs.INPUT: redact(attrs.stored_payload(self.args)),
            attrs.STUBBED: call["stubbed"],
        }
        if self.end_ns is None:
            attributes[attrs.UNFINISHED] = True
        elif call["error"] is None:
            attributes[attrs.OUTPUT] = redact(attrs.stored_payload(call["result"]))
        if self.is_blocked:
            attributes[attrs.BLOCKED] = True
        body: Span = {
            "span_id": f"{self.span_id:016x}",
            "parent_span_id": f"{self.parent_id:016x}",
            "name": name,
            "start_ns": self.start_ns,
            "end_ns": self.end_ns or time.time_ns(),
            "status": "unset",
            "attributes": attributes,
        }
        if self.raised:
            body["status"], body["status_message"] = "error", clip(call["error"] or "", 2000)
            body["events"] = [{"name": "exception", "time_ns": body["end_ns"], "attributes": self.raised}]
        return body


def start(sink: Sink, root_id: int, call: ToolCall, start_ns: int) -> ToolSpan:
    """Begin a span below the current one, or below the root if that is not in the trial's trace."""
    within = trace.get_current_span().get_span_context()
    parent_id = stored_parent(within.span_id) if within.trace_id == sink.trace_id else root_id
    span = ToolSpan(
        sink, random_bits(64), within.span_id, parent_id, call["name"], call["args"], call, start_ns
    )
    sink.begin(span.span_id, span.describe)
    return span
