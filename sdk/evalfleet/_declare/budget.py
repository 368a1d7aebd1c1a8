"""The limits on one trial: its budget, the prices that it is counted in, and its retries."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from evalfleet_core.base.checks import check_amount, quote
from evalfleet_core.base.errors import InputError

Prices = Mapping[str, Mapping[str, float]]
"""US dollars for a million tokens, by model and kind of token."""
_REQUIRED = {"input", "output"}
_KINDS = {*_REQUIRED, "cached", "cache_write"}
MAX_RETRIES = 20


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
    """The error that stops an agent at its budget. It is no `Exception`, so a loop that retries lets it through."""


def check_budget(budget: object) -> Budget | None:
    if not isinstance(budget, Budget | None):
        raise InputError(f"budget must be a Budget, such as Budget(max_steps=20), not {quote(budget)}.")
    return budget


def check_prices(prices: object) -> Prices:
    example = 'as in prices={"my-model": {"input": 0.5, "output": 2}}'
    if not isinstance(prices, Mapping | None):
        raise InputError(f"prices must be a dict, {example}, not {quote(prices)}.")
    for model, price in (prices or {}).items():
        if not (isinstance(model, str) and isinstance(price, Mapping) and _REQUIRED <= set(price) <= _KINDS):
            raise InputError(
                f"The price of {quote(model)} cannot be {quote(price)}. Give US dollars for a million tokens "
                f"of input and output, and optionally of cached and cache_write, {example}."
            )
        for kind, usd in price.items():
            check_amount(f"The {kind} price of {quote(model)}", usd, whole=False)
    return {model: dict(price) for model, price in (prices or {}).items()}


def check_retries(retries: int) -> int:
    check_amount("transient_retries", retries, whole=True)
    if retries > MAX_RETRIES:
        raise InputError(f"transient_retries can be at most {MAX_RETRIES}, not {retries}.")
    return retries
