"""What a trace's spans say, whoever wrote them. An attribute of the wrong type says nothing."""

from collections.abc import Sequence
from functools import cached_property

from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces import model_calls

_MAX_NUMBER = 1e100
"""Larger numbers are ignored, so that no sum overflows."""


class TraceFacts:
    """The figures of one trace, which has at least one span."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        roots = [span for span in spans if span["parent_span_id"] is None]
        self.root = min(roots, key=lambda span: span["start_ns"], default=None)
        # A trial starts when it is claimed, so the wait before that does not count.
        self.start_ns = min(span["end_ns" if span["name"] == attrs.QUEUE else "start_ns"] for span in spans)
        self.end_ns = max(span["end_ns"] for span in spans)
        self.error_count = sum(span["status"] == "error" for span in spans)

    @property
    def duration_ns(self) -> int:
        """The root's duration, or until the root has arrived, that of the spans so far."""
        return duration_ns(self.root) if self.root else max(0, self.end_ns - self.start_ns)

    @property
    def status(self) -> str:
        """The root's status, since an agent may recover from a call that failed."""
        if self.root:
            return self.root["status"]
        return "error" if self.error_count else "unset"

    @cached_property
    def calls(self) -> dict[str, model_calls.ModelCall]:
        """The model calls by span id, each counted once."""
        return {call.span_id: call for call in model_calls.model_calls(self.spans)}

    @property
    def cost_usd(self) -> float:
        return sum(call.cost_usd or 0 for call in self.calls.values())


def duration_ns(span: Span) -> int:
    return max(0, span["end_ns"] - span["start_ns"])


def text(span: Span, *keys: str) -> str | None:
    values = map(span["attributes"].get, keys)
    return next((value for value in values if isinstance(value, str) and value), None)


def number(span: Span, *keys: str) -> float | None:
    for value in map(span["attributes"].get, keys):
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MAX_NUMBER:
            return value
    return None


def span_type(span: Span) -> str:
    if declared := text(span, attrs.TYPE):
        return declared
    if model_calls.is_model_span(span["attributes"]):
        return "llm"
    kind = text(span, model_calls.OPERATION, model_calls.OPENINFERENCE_KIND)
    return "tool" if kind in ("execute_tool", "TOOL") or text(span, attrs.TOOL_NAME) else "function"


def tool_name(span: Span) -> str | None:
    if span_type(span) != "tool":
        return None
    return text(span, attrs.TOOL_NAME, "tool.name") or span["name"]


def scorer_version(span: Span) -> int | None:
    version = number(span, attrs.SCORER_VERSION)
    return None if version is None else int(version)
