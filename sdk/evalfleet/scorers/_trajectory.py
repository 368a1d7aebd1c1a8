"""Scorers of the tools that the agent called.

All but `tool_used` compare the calls with `expected["tools"]`, a list of `{name, args}`, and abstain on a
case without one. A missing `args` means no arguments. Calls count whether or not they succeeded. Where
nothing was recorded they read `output["tool_calls"]`, which is how a remote agent reports its calls.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from evalfleet._declare.scorer import factory, inline
from evalfleet.scorers._declaring import check_name
from evalfleet_core.traces.tool_calls import AS_THEY_ARE, Recorded, actual_calls, expected_calls, identity


@inline
def tool_choice(output: Any, expected: Any, tool_calls: Recorded = ()) -> bool | None:
    """Whether the agent called the expected names, in order, and no others.

    Calling nothing when nothing is expected scores 1.
    """
    if (wanted := expected_calls(expected)) is None:
        return None
    return [name for name, _ in wanted] == [name for name, _ in actual_calls(output, tool_calls)]


@inline
def tool_recall(output: Any, expected: Any, tool_calls: Recorded = ()) -> float | None:
    """The share of the distinct expected names that were called, in any order.

    Extra calls cost nothing. Abstains when no call is expected.
    """
    if not (names := {name for name, _ in expected_calls(expected) or ()}):
        return None
    return len(names & {name for name, _ in actual_calls(output, tool_calls)}) / len(names)


@inline
def tool_arguments(output: Any, expected: Any, tool_calls: Recorded = ()) -> float | None:
    """The share of expected calls made with exactly their arguments, in any order.

    Each actual call matches once, so making one of two equal calls scores 0.5. Arguments compare as JSON
    does: `1` equals `1.0` but not `True`, and a tuple equals a list. Abstains when no call is expected.
    """
    if not (wanted := expected_calls(expected)):
        return None
    needed = Counter(identity(call, AS_THEY_ARE) for call in wanted)
    made = Counter(identity(call, AS_THEY_ARE) for call in actual_calls(output, tool_calls))
    return (needed & made).total() / len(wanted)


@inline
def step_budget(output: Any, expected: Any, tool_calls: Recorded = ()) -> float | None:
    """min(1, expected calls / actual calls), each counted as at least 1.

    It only charges for extra calls: an agent that calls nothing scores 1, so pair it with `tool_recall`.
    """
    if (wanted := expected_calls(expected)) is None:
        return None
    return min(1.0, max(1, len(wanted)) / max(1, len(actual_calls(output, tool_calls))))


@factory
def tool_used(name: str) -> Callable[..., bool]:
    """A scorer, named `tool_used:NAME`, of whether a call to that tool was recorded and succeeded.

    A stubbed call counts. One that raised or was blocked does not, nor does one that the output claims.
    """
    check_name(name, 'tool_used("lookup_order")')

    def used(tool_calls: Recorded) -> bool:
        return any(call["name"] == name and call.get("error") is None for call in tool_calls)

    used.__name__ = f"tool_used:{name}"
    return inline(used)
