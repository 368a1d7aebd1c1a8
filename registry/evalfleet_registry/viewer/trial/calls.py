"""A trial's tool calls, and which of them answers which expected call."""

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from typing import Any, Literal, NamedTuple

from evalfleet_core.base.figures import as_text
from evalfleet_core.gates.differences import same
from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.messages import decoded
from evalfleet_core.traces.repeats import is_tool, tool_name
from evalfleet_core.traces.tool_calls import AS_THEY_ARE, expected_calls, identity

PER_PAGE = 50
_CANDIDATES = 10
_MAX_MATCHED = 150
"""Matching two sequences takes cubic time at worst."""


class Call(NamedTuple):
    """A tool call that was made or expected. `number` counts from 1."""

    number: int
    name: str
    args: Any
    result: Any = None
    error: str | None = None
    stubbed: bool = False
    blocked: bool = False


class Made(NamedTuple):
    """The calls that a trial made, as stored and as shown, and the part of its result that they are from."""

    stored: Sequence[Any]
    part: Literal["tool_calls", "output", "spans"]
    calls: list[Call]


NONE_MADE = Made([], "tool_calls", [])


class Row(NamedTuple):
    """An expected call beside the one that was made for it. Either may be absent."""

    left: Call | None
    right: Call | None
    verdict: Literal["as expected", "out of order", "other arguments", "not called", "extra"]


def made(result: Result, spans: Sequence[Span], *, outside: bool) -> Made:
    """Return the recorded calls, or else those that the output reports, as the scorers do.

    Only an outside harness's result can lack a record of the calls in its trace, which then come from there.
    """
    stored: Sequence[Any] = result["tool_calls"]
    part: Literal["tool_calls", "output", "spans"] = "tool_calls"
    match result["output"]:
        case {"tool_calls": [_, *_] as reported} if not stored:
            stored, part = reported, "output"
    if outside and not stored and (traced := [_traced(span) for span in spans if is_tool(span)]):
        stored, part = traced, "spans"
    # A tool is blocked for a whole trial. Once the trace is pruned, only the call that ended the trial is known.
    blocked = {tool_name(span) for span in spans if span["attributes"].get(names.BLOCKED)}
    reason = result["error"] if result["outcome"] == "blocked" else None
    return Made(
        stored, part, [_call(number, entry, blocked, reason) for number, entry in enumerate(stored, 1)]
    )


def expected(result: Result) -> list[Call] | None:
    """Return the expected calls, or None if the case expects none or gives a form that the scorers refuse."""
    try:
        wanted = expected_calls(result["expected"])
    except ValueError:
        return None
    return None if wanted is None else [Call(number, *call) for number, call in enumerate(wanted, 1)]


def aligned(wanted: Sequence[Call], actual: Sequence[Call]) -> list[Row]:
    """Pair the calls in the order made. An expected call that was not made follows the one before it."""
    partners = _partners(wanted, actual)
    paired = {call.number for call, _ in partners.values()}
    unmade: dict[int, list[Row]] = defaultdict(list)
    previous = 0
    for call in wanted:
        if call.number in paired:
            previous = call.number
        else:
            unmade[previous].append(Row(call, None, "not called"))
    rows, furthest = unmade[0], 0
    for call in actual:
        partner, same = partners.get(call.number, (None, False))
        if partner is None:
            rows.append(Row(None, call, "extra"))
            continue
        row = Row(partner, call, "as expected" if partner.number > furthest else "out of order")
        rows += [row if same else row._replace(verdict="other arguments"), *unmade[partner.number]]
        furthest = max(furthest, partner.number)
    return rows


def side_by_side(
    before: list[Call], after: list[Call], parting: int
) -> list[tuple[Call | None, Call | None]]:
    """Pair calls by position as far as the index `parting`, and from there on by their tool."""
    start = parting + 1
    pairs: list[tuple[Call | None, Call | None]] = list(zip_longest(before[:start], after[:start]))
    old, new = before[start:], after[start:]
    matcher = SequenceMatcher(
        a=[call.name for call in old[:_MAX_MATCHED]],
        b=[call.name for call in new[:_MAX_MATCHED]],
        autojunk=False,
    )
    for _, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        pairs += zip_longest(old[old_start:old_stop], new[new_start:new_stop])
    return [*pairs, *zip_longest(old[_MAX_MATCHED:], new[_MAX_MATCHED:])]


def differing(call: Call, other: Call | None) -> set[Any]:
    """Return the arguments in which two calls of one tool differ, as the scorers judge it."""
    if other is None or other.name != call.name:
        return set()
    own, others = (one.args if isinstance(one.args, dict) else {None: one.args} for one in (call, other))
    return {key for key in own | others if not same(own.get(key, ...), others.get(key, ...))}


def _partners(wanted: Sequence[Call], actual: Sequence[Call]) -> dict[int, tuple[Call, bool]]:
    """Map an actual call's number to its expected call, and whether they are equal. Equal ones pair first."""
    wanted_names = {call.name for call in wanted}
    relevant = [call for call in actual if call.name in wanted_names]
    equal: dict[Hashable, deque[Call]] = defaultdict(deque)
    for call in relevant:
        equal[_identity(call)].append(call)
    partners, unequal = {}, []
    for call in wanted:
        if twins := equal[_identity(call)]:
            partners[twins.popleft().number] = call, True
        else:
            unequal.append(call)
    spare: dict[str, dict[int, Call]] = defaultdict(dict)
    for call in relevant:
        if call.number not in partners:
            spare[call.name][call.number] = call
    for call in unequal:
        if choices := spare[call.name]:
            nearest = min(islice(choices.values(), _CANDIDATES), key=lambda one: len(differing(call, one)))
            partners[choices.pop(nearest.number).number] = call, False
    return partners


def _identity(call: Call) -> Hashable:
    return identity((call.name, call.args), AS_THEY_ARE)


def _call(number: int, entry: object, blocked_tools: Container[str], blocked_reason: str | None) -> Call:
    if not (isinstance(entry, Mapping) and isinstance(entry.get("name"), str)):
        return Call(number, as_text(entry), {})  # Such as the mark of a list that was cut short.
    error = None if entry.get("error") is None else as_text(entry["error"])
    return Call(
        number,
        entry["name"],
        entry.get("args") or {},
        entry.get("result"),
        error,
        entry.get("stubbed") is True,
        error is not None
        and (entry["name"] in blocked_tools or bool(blocked_reason and blocked_reason in error)),
    )


def _traced(span: Span) -> dict[str, Any]:
    attributes = span["attributes"]
    given, returned = (
        next((decoded(attributes[key]) for key in keys if key in attributes), None)
        for keys in (names.INPUTS, names.OUTPUTS)
    )
    return {
        "name": tool_name(span),
        "args": given,
        "result": returned,
        "error": span.get("status_message", "error") if span["status"] == "error" else None,
    }
