"""A trial's tool calls, and which of them answers which expected call."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from evalfleet_core.base.errors import SideEffectBlocked
from evalfleet_core.base.figures import as_json, as_text
from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.messages import decoded
from evalfleet_core.traces.tool_calls import AS_THEY_ARE, expected_calls, identity
from evalfleet_registry.viewer.trial.waterfall import is_tool

PER_PAGE = 50
_CANDIDATES = 10
_MAX_MATCHED = 150
"""Matching two sequences takes cubic time at worst."""


class Call(NamedTuple):
    number: int
    """From 1."""
    name: str
    args: Any
    result: Any = None
    error: str | None = None
    stubbed: bool = False

    @property
    def blocked(self) -> bool:
        return (self.error or "").startswith(f"{SideEffectBlocked.__name__}:")


class Made(NamedTuple):
    stored: Sequence[Any]
    part: str
    """Where they were found: `tool_calls`, `output` or `spans`."""

    def calls(self) -> list[Call]:
        return [_call(number, entry) for number, entry in enumerate(self.stored, 1)]


class Row(NamedTuple):
    left: Call | None
    right: Call | None
    verdict: str


def made(result: Result, spans: Sequence[Span]) -> Made:
    """The recorded calls; else those that the output reports, as for the scorers; else those among `spans`."""
    if result["tool_calls"]:
        return Made(result["tool_calls"], "tool_calls")
    match result["output"]:
        case {"tool_calls": [_, *_] as reported}:
            return Made(reported, "output")
    traced = [_traced(span) for span in spans if is_tool(span)]
    return Made(traced, "spans" if traced else "tool_calls")


def expected(result: Result) -> list[Call] | None:
    """None where the case expects nothing of the calls, or says it in a form that the scorers refuse."""
    try:
        wanted = expected_calls(result["expected"])
    except ValueError:
        return None
    return None if wanted is None else [Call(number, *call) for number, call in enumerate(wanted, 1)]


def aligned(wanted: Sequence[Call], actual: Sequence[Call]) -> list[Row]:
    """The calls in the order made. An expected call that was not made follows the one expected before it."""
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
        in_place = "as expected" if partner.number > furthest else "out of order"
        rows += [Row(partner, call, in_place if same else "other arguments"), *unmade[partner.number]]
        furthest = max(furthest, partner.number)
    return rows


def side_by_side(
    before: list[Call], after: list[Call], parting: int
) -> list[tuple[Call | None, Call | None]]:
    """By position as far as the index `parting`. From there on, calls of the same tool face each other."""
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
    """The arguments in which two calls of one tool differ, as the scorers judge it."""
    if other is None or other.name != call.name:
        return set()
    own, others = (one.args if isinstance(one.args, dict) else {None: one.args} for one in (call, other))
    return {key for key in own | others if not _same(own.get(key, ...), others.get(key, ...))}


def _same(value: object, other: object) -> bool:
    """Python takes True for 1 and the scorers do not, but their own way is slow on a large value."""
    if value != other:
        return False
    return as_json(value) == as_json(other) or identity(("", [value]), AS_THEY_ARE) == identity(
        ("", [other]), AS_THEY_ARE
    )


def _partners(wanted: Sequence[Call], actual: Sequence[Call]) -> dict[int, tuple[Call, bool]]:
    """By an actual call's number: its expected call, and whether they are equal. Equal ones pair first."""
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
            _, nearest = min(_distances(call, choices))
            partners[choices.pop(nearest).number] = call, False
    return partners


def _distances(call: Call, choices: Mapping[int, Call]) -> Iterator[tuple[int, int]]:
    for number, choice in islice(choices.items(), _CANDIDATES):
        yield len(differing(call, choice)), number


def _identity(call: Call) -> Hashable:
    return identity((call.name, call.args), AS_THEY_ARE)


def _call(number: int, entry: object) -> Call:
    if not (isinstance(entry, Mapping) and isinstance(entry.get("name"), str)):
        return Call(number, as_text(entry), {})  # Such as the mark of a list that was cut short.
    error = entry.get("error")
    return Call(
        number,
        entry["name"],
        entry.get("args") or {},
        entry.get("result"),
        None if error is None else as_text(error),
        entry.get("stubbed") is True,
    )


def _traced(span: Span) -> dict[str, Any]:
    attributes = span["attributes"]
    given, returned = (
        next((decoded(attributes[key]) for key in keys if key in attributes), None)
        for keys in (names.INPUTS, names.OUTPUTS)
    )
    return {
        "name": as_text(attributes.get(names.TOOL_NAME, span["name"])),
        "args": given,
        "result": returned,
        "error": span.get("status_message", "error") if span["status"] == "error" else None,
    }
