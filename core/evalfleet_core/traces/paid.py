"""What was paid for some model calls, in a form that can be added and taken away."""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from annotated_types import Interval

from evalfleet_core.traces.model_calls import ModelCall

_Change = Annotated[int, Interval(ge=-(2**53), le=2**53)]


class Paid(NamedTuple):
    """The sums over calls that reported their usage. As a change to an earlier count, a sum may be negative."""

    llm_calls: _Change = 0
    input_tokens: _Change = 0
    output_tokens: _Change = 0
    known_cost_usd: Annotated[float, Interval(ge=-1e15, le=1e15)] = 0
    unpriced_calls: _Change = 0

    @classmethod
    def of(cls, calls: Iterable[ModelCall]) -> "Paid":
        return cls.total(
            (1, call.input_tokens, call.output_tokens, call.cost_usd or 0, call.cost_usd is None)
            for call in calls
            if call.reported
        )

    @classmethod
    def total(cls, parts: Iterable[Sequence[float]]) -> "Paid":
        """Add up values of this type, or the lists that JSON makes of them."""
        return cls._make([round(sum(column), 12) for column in zip(cls(), *parts, strict=True)])

    def less(self, other: Sequence[float]) -> "Paid":
        return self.total([self, [-amount for amount in other]])
