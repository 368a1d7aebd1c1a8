"""What one trial may use."""

import math
from dataclasses import dataclass, fields

from evalfleet._checks import quote
from evalfleet.errors import InputError


@dataclass(frozen=True)
class Budget:
    """Limits for the agent in each trial. A step is one model call or one tool call.

    A trial may use a limit in full. One that would pass it is stopped, and its outcome is `over_budget`.
    """

    max_steps: int | None = None
    max_llm_calls: int | None = None
    max_tool_calls: int | None = None
    max_tokens: int | None = None
    max_cost_usd: float | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if (limit := getattr(self, name)) is not None:
                check_amount(name, limit, whole=name != "max_cost_usd")


class BudgetExceeded(BaseException):
    """Stops an agent. Like a cancellation it is no `Exception`, so that a loop that retries lets it through."""


def check_amount(name: str, value: object, *, whole: bool) -> None:
    if isinstance(value, bool) or not (
        isinstance(value, int if whole else int | float) and 0 <= value < math.inf
    ):
        raise InputError(f"{name} must be a {'whole ' * whole}number, 0 or more, not {quote(value)}.")


def check_budget(budget: object) -> Budget | None:
    if not isinstance(budget, Budget | None):
        raise InputError(f"budget must be a Budget, such as Budget(max_steps=20), not {quote(budget)}.")
    return budget
