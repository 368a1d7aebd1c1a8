"""Scorers of what the agent must not do or exceed. None of them reads `expected`."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from evalfleet._declare.scorer import Score, factory, inline
from evalfleet.scorers._declaring import amount, check_name, named, shown
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces.tool_calls import (
    Normalize,
    Recorded,
    actual_calls,
    describe,
    identity,
    read_rules,
    rule_labels,
)


@factory
def forbidden_tools(*names: str) -> Callable[..., Score]:
    """A scorer that gives 0 if any of these tools was called, even if the call was stubbed or raised."""
    for name in names or [""]:
        check_name(name, 'forbidden_tools("delete_account", "issue_refund")')
    forbidden = frozenset(names)

    def avoided(output: Any, tool_calls: Recorded = ()) -> Score:
        for call in actual_calls(output, tool_calls):
            if call[0] in forbidden:
                return Score(False, comment=f"Called {describe(call)}.")
        return Score(True)

    return inline(named(avoided, "forbidden_tools", ",".join(sorted(forbidden))))


@factory
def no_repeated_calls(
    at_most: int = 1, *, ignore: Collection[str] = (), normalize: Normalize = None
) -> Callable[..., Score]:
    """A scorer that gives 0 if one tool got the same arguments more than `at_most` times, in a row or not.

    Trying a failed call again counts. `ignore` and `normalize` are as in `trajectory`.
    """
    if type(at_most) is not int or at_most < 1:
        raise InputError(f"at_most must be a whole number, 1 or more, not {quote(at_most)}.")
    rules = read_rules(ignore, normalize)

    def unrepeated(output: Any, tool_calls: Recorded = ()) -> Score:
        made = actual_calls(output, tool_calls)
        identities: list[Hashable] = [identity(call, rules) for call in made]
        for commonest, count in Counter(identities).most_common(1):
            if count > at_most:
                return Score(
                    False, comment=f"Called {describe(made[identities.index(commonest)])} {count} times."
                )
        return Score(True)

    named(unrepeated, "no_repeated_calls", "" if at_most == 1 else str(at_most), *rule_labels(rules))
    return unrepeated if normalize else inline(unrepeated)


@factory
def latency_limit(max_s: float) -> Callable[..., Score]:
    """A scorer of whether the agent took at most `max_s` seconds. It does not stop the agent."""
    max_s = amount(max_s, "max_s")

    def in_time(duration_s: float) -> Score:
        return Score(duration_s <= max_s, comment=f"Took {duration_s:.3f} s.")

    return inline(named(in_time, "latency_limit", shown(max_s)))


@factory
def cost_limit(max_usd: float) -> Callable[..., Score]:
    """A scorer of whether the agent's model calls cost at most `max_usd`. An unknown cost is a scorer error."""
    max_usd = amount(max_usd, "max_usd")

    def affordable(usage: Mapping[str, Any]) -> Score:
        if (cost_usd := usage["cost_usd"]) is None:
            raise ValueError(
                "The cost is unknown, because a model has no price or a call reported no tokens."
                if usage["llm_calls"]
                else "The cost is unknown, because no model call was recorded. Install the client's "
                "instrumentor, or call evalfleet.record_usage."
            )
        # Rounded, because a sum of floats can pass an exact limit by a hair.
        return Score(round(cost_usd, 12) <= max_usd, comment=f"Cost ${cost_usd:.6f}.")

    return inline(named(affordable, "cost_limit", shown(max_usd)))
