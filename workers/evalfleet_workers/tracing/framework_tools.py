"""Recording the tool calls that a framework executes and traces, each once even where `@tool` wraps it too."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan

from evalfleet._runtime.trial import Trial
from evalfleet_core.model.results import ToolCall
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.model_calls import OPENINFERENCE_KIND, OPERATION

_NAME = (attrs.TOOL_NAME, "tool.name")
_ARGUMENTS = ("gen_ai.tool.call.arguments", "tool_arguments", "input.value")
_RESULT = ("gen_ai.tool.call.result", "tool_response", "output.value")


def tool_name(span: ReadableSpan) -> str | None:
    """Return the tool's name, if the span is a framework's execution of one."""
    attributes = span.attributes or {}
    if attributes.get(OPERATION) == "execute_tool" or attributes.get(OPENINFERENCE_KIND) == "TOOL":
        return str(_first(attributes, _NAME) or span.name)
    return None


class FrameworkTools:
    """The pairing of one try's tool spans with its `@tool` calls, by name. `@tool`'s exact record is kept."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._open: dict[int, tuple[str, int | None]] = {}
        """Each open span's tool, and its place in the trial's calls unless `@tool` has that place."""
        self._unpaired: list[tuple[str, int]] = []
        """The names and places of `@tool` calls that no framework's span has been found for."""

    def repeats(self, parent_id: int, name: str) -> bool:
        """Say whether a span that is starting is only a second account of its parent's call."""
        return self._open.get(parent_id, (None,))[0] == name

    def started(self, span: ReadableSpan, name: str, repeat: bool) -> None:
        self._open[span.context.span_id] = name, None if repeat else self._trial.enter(_call(span, name))

    def claim(self, name: str) -> int | None:
        """Return the place that a framework's span has taken for a `@tool` call that is starting."""
        current = trace.get_current_span().get_span_context().span_id
        for span_id in (current, *self._open):
            tool, index = self._open.get(span_id, (None, None))
            if tool == name and index is not None:
                self._open[span_id] = name, None
                return index
        self._unpaired.append((name, len(self._trial.tool_calls)))
        return None

    def ended(self, span: ReadableSpan, calls_before: int) -> bool:
        """Note a span's end, and say whether it is a further call: OpenInference names its kind only now."""
        if known := self._open.pop(span.context.span_id, None):
            if known[1] is not None:
                self._trial.enter(_call(span, known[0]), known[1])
            return False
        if (name := tool_name(span)) is None:
            return False
        for tool, index in self._unpaired:
            if tool == name and index >= calls_before:
                self._unpaired.remove((tool, index))
                return False
        self._trial.enter(_call(span, name))
        return True


def _call(span: ReadableSpan, name: str) -> ToolCall:
    attributes = span.attributes or {}
    args = _decoded(_first(attributes, _ARGUMENTS))
    error = None if span.end_time else "The call had not returned when the agent ended."
    if span.status.status_code is trace.StatusCode.ERROR:
        error = span.status.description or str(attributes.get("error.type", "The tool failed."))
    return {
        "name": name,
        "args": args if isinstance(args, dict) else {} if args is None else {"input": args},
        "result": _decoded(_first(attributes, _RESULT)),
        "error": error,
        "stubbed": False,
    }


def _first(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((attributes[key] for key in keys if key in attributes), None)


def _decoded(value: Any) -> Any:
    """Read an attribute, in which objects and lists are JSON text. Other text stays text."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
