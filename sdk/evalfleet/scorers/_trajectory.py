"""Scorers of the tools that the agent called.

All but `tool_used` compare the calls with `expected["tools"]`, a list of `{name, args}`, and abstain on a
case without one. A missing `args` means no arguments. Calls count whether or not they succeeded. Where
nothing was recorded they read `output["tool_calls"]`, which is how a remote agent reports its calls.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Literal

from evalfleet._declare.scorer import Score, factory, inline
from evalfleet.scorers._declaring import check_name, named
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces.tool_calls import (
    AS_THEY_ARE,
    Normalize,
    Recorded,
    actual_calls,
    arguments,
    describe,
    expected_calls,
    identity,
    read_rules,
    rule_labels,
)

_MODES = ("exact", "in_order", "any_order", "subset")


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


@factory
def trajectory(
    mode: Literal["exact", "in_order", "any_order", "subset"] = "exact",
    *,
    args: bool = True,
    ignore: Collection[str] = (),
    normalize: Normalize = None,
) -> Callable[..., Score | None]:
    """A scorer of whether the calls match `expected["tools"]`. Its comment gives the first difference.

    Args:
        mode: `exact` and `in_order` require the expected order; `any_order` and `subset` do not. `in_order`
            and `subset` allow other calls too, so anything passes them where no call is expected.
        args: Whether arguments count, or names only.
        ignore: Arguments to leave out, each as `argument` or `tool.argument`.
        normalize: A function to apply to all text in the arguments, or functions by argument, on both sides.
    """
    if mode not in _MODES:
        raise InputError(f"The mode of trajectory is one of {', '.join(_MODES)}, not {quote(mode)}.")
    if not isinstance(args, bool):
        raise InputError(f"args is True, or False to compare names only, not {quote(args)}.")
    rules = read_rules(ignore, normalize)
    if not args and rules != AS_THEY_ARE:
        raise InputError("With args=False no argument is compared, so leave out ignore and normalize.")

    def match(output: Any, expected: Any, tool_calls: Recorded = ()) -> Score | None:
        if (wanted := expected_calls(expected)) is None:
            return None
        made = actual_calls(output, tool_calls)
        missing, extra = _differences(
            mode,
            [identity(call, rules, trusted=True) if args else call[0] for call in wanted],
            [identity(call, rules) if args else call[0] for call in made],
        )
        faults = []
        if missing is not None:
            place = " in its place" if mode in ("exact", "in_order") else ""
            faults.append(f"Expected call {missing + 1}, {describe(wanted[missing])}, was not made{place}.")
        if extra is not None and mode in ("exact", "any_order"):
            faults.append(f"Call {extra + 1}, {describe(made[extra])}, was not expected.")
        return Score(not faults, comment=" ".join(faults) or None)

    named(match, "trajectory", mode, "" if args else "names", *rule_labels(rules))
    return match if normalize else inline(match)


def _differences(mode: str, wanted: list[Hashable], made: list[Hashable]) -> tuple[int | None, int | None]:
    """The places of the first expected call and of the first actual call that have no partner."""
    if mode == "exact":
        same = 0
        while same < min(len(wanted), len(made)) and wanted[same] == made[same]:
            same += 1
        return same if same < len(wanted) else None, same if same < len(made) else None
    if mode == "in_order":
        later = iter(made)
        return next((index for index, call in enumerate(wanted) if call not in later), None), None
    return _first_beyond(wanted, made), _first_beyond(made, wanted)


def _first_beyond(calls: list[Hashable], partners: list[Hashable]) -> int | None:
    left = Counter(partners)
    for index, call in enumerate(calls):
        if not left[call]:
            return index
        left[call] -= 1
    return None


@factory
def argument_credit(
    *, ignore: Collection[str] = (), normalize: Normalize = None
) -> Callable[..., Score | None]:
    """A scorer of the share of right arguments, averaged over the expected calls.

    Calls of the same tool are paired one to one so that the total is highest, whatever their order. A pair
    earns its equal arguments over all that either names, so an extra argument costs as a wrong one does. An
    expected call without a partner earns 0, and extra calls cost nothing. Abstains when no call is expected.
    `ignore` and `normalize` are as in `trajectory`.
    """
    rules = read_rules(ignore, normalize)

    def credit(output: Any, expected: Any, tool_calls: Recorded = ()) -> Score | None:
        if not (wanted := expected_calls(expected)):
            return None
        made = actual_calls(output, tool_calls)
        total, faults = 0.0, []
        for name in dict.fromkeys(name for name, _ in wanted):
            rows = [arguments(call, rules, trusted=True) for call in wanted if call[0] == name]
            columns = [arguments(call, rules) for call in made if call[0] == name]
            for row, column in _best_pairs([[_share(row, column) for column in columns] for row in rows]):
                total += _share(rows[row], columns[column])
                if wrong := _differing(rows[row], columns[column]):
                    faults.append(f"{name} differs in {', '.join(str(key or 'its args') for key in wrong)}.")
            if len(columns) < len(rows):
                faults.append(f"{name} got {len(columns)} of {len(rows)} expected calls.")
        return Score(total / len(wanted), comment=" ".join(faults) or None)

    return named(credit, "argument_credit", *rule_labels(rules))


def _differing(wanted: Mapping[Any, Hashable], made: Mapping[Any, Hashable]) -> list[Any]:
    return [key for key in {**wanted, **made} if wanted.get(key, ...) != made.get(key, ...)]


def _share(wanted: Mapping[Any, Hashable], made: Mapping[Any, Hashable]) -> float:
    count = len(wanted.keys() | made.keys())
    return (count - len(_differing(wanted, made))) / count if count else 1.0


def _best_pairs(credits: list[list[float]]) -> list[tuple[int, int]]:
    # A looping agent makes thousands of calls, but a best pairing needs only each row's few best columns.
    ranked = [sorted(range(len(row)), key=row.__getitem__, reverse=True) for row in credits]
    columns = sorted({column for best in ranked for column in best[: len(credits)]})
    if len(credits) == 1 or not columns:
        return [(0, column) for column in columns]
    from munkres import Munkres

    costs = [[1 - row[column] for column in columns] for row in credits]
    return [(row, columns[place]) for row, place in Munkres().compute(costs)]
