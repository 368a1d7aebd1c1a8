"""The model calls that an agent, or a trial's scorers, have made so far."""

from collections.abc import Mapping
from typing import Any

from evalfleet._declare.budget import Prices
from evalfleet_core.model.results import Span
from evalfleet_core.traces.model_calls import (
    COST_USD,
    READ,
    ModelCall,
    model_call,
    model_calls,
)
from evalfleet_workers.tracing.prices import cost_usd

_NOT_ENDED_NS = 2**63


class Ledger:
    """Kept apart from the trace, so that a call counts even where its span is dropped for size."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._parents: dict[int, int] = {}
        self._spans: dict[int, Span] = {}
        # Upper bounds, which count a call once for each of its spans until `recount` makes them exact.
        self.llm_calls = self.tokens = 0
        self.cost_usd = 0.0

    def __bool__(self) -> bool:
        return bool(self._spans)

    def place(self, span_id: int, parent_id: int) -> None:
        self._parents[span_id] = parent_id

    def enter(
        self, span_id: int, attributes: Mapping[str, Any], start_ns: int, end_ns: int | None, failed: bool
    ) -> ModelCall | None:
        """Note a span as it starts, and again as it ends. Gives its call, priced, if it tells of one."""
        span: Span = {
            "span_id": str(span_id),
            "parent_span_id": None,
            "name": "",
            "start_ns": start_ns,
            "end_ns": end_ns or _NOT_ENDED_NS,
            "status": "error" if failed else "ok",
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
        """For a call that was refused."""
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
