"""Scorers that compare the agent's calls with `expected["tools"]`. Each abstains on a case without that.

Calls count whether or not they succeeded. An argument that a call leaves out has its tool's default.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Set
from typing import Any, Literal

from evalfleet._declare.scorer import Score, factory, inline, reads
from evalfleet.scorers._declaring import named
from evalfleet.scorers._tools.calls import made_calls, wanted_calls
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces.tool_calls import (
    AS_THEY_ARE,
    Normalize,
    Recorded,
    arguments,
    describe,
    identity,
    read_rules,
    rule_labels,
    with_defaults,
)

_MODES = ("exact", "in_order", "any_order", "subset")


@inline
@reads("tools")
def tool_choice(
    output: Any, expected: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()
) -> float | Score | None:
    """Whether the agent called the expected names, in order, and no others.

    Calling nothing when nothing is expected scores 1.
    """
    if (wanted := wanted_calls(expected)) is None:
        return None
    made = made_calls(output, tool_calls, tool_requests, wanted)
    return made.bare([name for name, _ in wanted] == [name for name, _ in made.calls])


@inline
@reads("tools")
def tool_recall(
    output: Any, expected: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()
) -> float | Score | None:
    """The share of the distinct expected names that were called, in any order.

    Extra calls cost nothing. Abstains when no call is expected.
    """
    if not (wanted := wanted_calls(expected)):
        return None
    made, names = made_calls(output, tool_calls, tool_requests, wanted), {name for name, _ in wanted}
    return made.bare(len(names & {name for name, _ in made.calls}) / len(names))


@inline
@reads("tools")
def tool_arguments(
    output: Any, expected: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()
) -> float | Score | None:
    """The share of expected calls made with exactly their arguments, in any order.

    Each actual call matches once, so making one of two equal calls scores 0.5. Arguments compare as JSON
    does: `1` equals `1.0` but not `True`, and a tuple equals a list. Abstains when no call is expected.
    """
    if not (wanted := wanted_calls(expected)):
        return None
    made = made_calls(output, tool_calls, tool_requests, wanted)
    needed, given = (
        Counter(identity(call, AS_THEY_ARE) for call in with_defaults(calls, made.defaults))
        for calls in (wanted, made.calls)
    )
    return made.bare((needed & given).total() / len(wanted))


@inline
@reads("tools")
def step_budget(
    output: Any, expected: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()
) -> float | Score | None:
    """min(1, expected calls / actual calls), each counted as at least 1.

    It only charges for extra calls: an agent that calls nothing scores 1, so pair it with `tool_recall`.
    """
    if (wanted := wanted_calls(expected)) is None:
        return None
    made = made_calls(output, tool_calls, tool_requests, wanted)
    return made.bare(min(1.0, max(1, len(wanted)) / max(1, len(made.calls))))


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

    def match(
        output: Any, expected: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()
    ) -> Score | None:
        if (wanted := wanted_calls(expected)) is None:
            return None
        made = made_calls(output, tool_calls, tool_requests, wanted)
        needed, given = with_defaults(wanted, made.defaults), with_defaults(made.calls, made.defaults)
        missing, extra = _differences(
            mode,
            [identity(call, rules, trusted=True) if args else call[0] for call in needed],
            [identity(call, rules) if args else call[0] for call in given],
        )
        faults = []
        if missing is not None:
            place = " in its place" if mode in ("exact", "in_order") else ""
            faults.append(f"Expected call {missing + 1}, {describe(wanted[missing])}, was not made{place}.")
        if extra is not None and mode in ("exact", "any_order"):
            faults.append(f"Call {extra + 1}, {describe(made.calls[extra])}, was not expected.")
        return made.score(not faults, " ".join(faults))

    reads("tools")(named(match, "trajectory", mode, "" if args else "names", *rule_labels(rules)))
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
    earns its equal arguments over all that either names, so an extra argument costs as a wrong one does. A
    default that the case does not name earns nothing. An expected call without a partner earns 0, and extra
    calls cost nothing. Abstains when no call is expected.
    `ignore` and `normalize` are as in `trajectory`.
    """
    rules = read_rules(ignore, normalize)

    def credit(
        output: Any, expected: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()
    ) -> Score | None:
        if not (wanted := wanted_calls(expected)):
            return None
        made = made_calls(output, tool_calls, tool_requests, wanted)
        needed, given = with_defaults(wanted, made.defaults), with_defaults(made.calls, made.defaults)
        total, faults = 0.0, []
        for name in dict.fromkeys(name for name, _ in wanted):
            rows = [
                (arguments(call, rules, trusted=True), stated.keys())
                for call, (_, stated) in zip(needed, wanted, strict=True)
                if call[0] == name
            ]
            columns = [arguments(call, rules) for call in given if call[0] == name]
            for row, column in _best_pairs([[_share(*row, column) for column in columns] for row in rows]):
                total += _share(*rows[row], columns[column])
                if wrong := _differing(rows[row][0], columns[column]):
                    faults.append(f"{name} differs in {', '.join(str(key or 'its args') for key in wrong)}.")
            if len(columns) < len(rows):
                faults.append(f"{name} got {len(columns)} of {len(rows)} expected calls.")
        return made.score(total / len(wanted), " ".join(faults))

    return reads("tools")(named(credit, "argument_credit", *rule_labels(rules)))


def _differing(wanted: Mapping[Any, Hashable], made: Mapping[Any, Hashable]) -> list[Any]:
    return [key for key in {**wanted, **made} if wanted.get(key, ...) != made.get(key, ...)]


def _share(wanted: Mapping[Any, Hashable], stated: Set[Any], made: Mapping[Any, Hashable]) -> float:
    wrong = _differing(wanted, made)
    count = len({*(wanted.keys() & stated), *wrong})
    return (count - len(wrong)) / count if count else 1.0


def _best_pairs(credits: list[list[float]]) -> list[tuple[int, int]]:
    # A looping agent makes thousands of calls, but a best pairing needs only each row's few best columns.
    ranked = [sorted(range(len(row)), key=row.__getitem__, reverse=True) for row in credits]
    columns = sorted({column for best in ranked for column in best[: len(credits)]})
    if len(credits) == 1 or not columns:
        return [(0, column) for column in columns]
    from munkres import Munkres

    costs = [[1 - row[column] for column in columns] for row in credits]
    return [(row, columns[place]) for row, place in Munkres().compute(costs)]
