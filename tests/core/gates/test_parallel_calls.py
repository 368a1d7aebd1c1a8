"""The order of parallel tool calls is no difference, and that of any others is."""

import json

import pytest

from evalfleet_core.gates.differences import divergence
from evalfleet_core.traces.parallel import Trajectory, matched_order
from evalfleet_core.traces.pool import Pool


def trial(*steps):
    """Make a trial from `(call, start, end[, the call that it is within])`. A list of calls is a model's reply."""
    calls, spans = [], []
    for what, start, end, *within in steps:
        if isinstance(what, list):
            parts = [{"type": "tool_call", "name": name} for name in what]
            attributes = {
                "gen_ai.operation.name": "chat",
                "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}]),
            }
        else:
            calls.append({"name": what[0], "args": {"of": what[1:]}})
            attributes = {"gen_ai.tool.name": what[0]}
        ids = {"span_id": str(what), "parent_span_id": within[0] if within else None}
        spans.append({**ids, "name": "span", "start_ns": start, "end_ns": end, "attributes": attributes})
    return Trajectory(calls, spans, Pool({}))


def in_turn(*names):
    return [(name, 10 + 2 * place, 11 + 2 * place) for place, name in enumerate(names)]


def at_once(*names):
    return [(name, 10 + place, 30) for place, name in enumerate(names)]


@pytest.mark.parametrize(
    ("before", "after", "parting"),
    [
        (at_once("a", "b", "c"), at_once("c", "a", "b"), None),
        (at_once("a", "b"), in_turn("b", "a"), None),
        (in_turn("a", "b"), at_once("b", "a"), None),
        (in_turn("a", "b"), in_turn("b", "a"), (0, "tool", "")),
        (in_turn("a1", "a2"), in_turn("a2", "a1"), (0, "arguments", "2")),
        (at_once("a1", "a2"), at_once("a2", "a3"), (0, "arguments", "3")),
        (at_once("a", "b"), at_once("b", "c", "a"), (2, "extra", "")),
        ([*at_once("a", "b"), ("c1", 40, 41)], [*at_once("b", "a"), ("c2", 40, 41)], (2, "arguments", "2")),
        ([*at_once("a", "b"), ("c", 40, 41)], [("c", 0, 1), *at_once("a", "b")], (0, "tool", "")),
        ([(["a", "b"], 0, 1), *in_turn("a", "b")], [(["b", "a"], 0, 1), *in_turn("b", "a")], None),
        (
            [(["a"], 0, 1), ("a", 2, 3), (["b"], 4, 5), ("b", 6, 7)],
            [(["b"], 0, 1), ("b", 2, 3), (["a"], 4, 5), ("a", 6, 7)],
            (0, "tool", ""),
        ),
        (
            [("t", 0, 9), ("a", 1, 2, "t"), ("b", 3, 4, "t")],
            [("t", 0, 9), ("b", 1, 2, "t"), ("a", 3, 4, "t")],
            (1, "tool", ""),
        ),
        (
            [("t", 0, 9), ("u", 1, 9), ("a", 2, 3, "t"), ("b", 4, 5, "u")],
            [("t", 0, 9), ("u", 1, 9), ("b", 2, 3, "u"), ("a", 4, 5, "t")],
            None,
        ),
    ],
)
def test_where_two_trials_part(before, after, parting):
    old, new = trial(*before), trial(*after)
    found = divergence(old.calls, [new.calls[index] for index in matched_order(old, new)])
    assert (found and (found["index"], found["kind"], found["candidate"]["args"]["of"])) == parting


def test_calls_without_a_trace_keep_their_order():
    old, new = (
        Trajectory([*trial(*at_once(*names)).calls, "[9 more]"], [], Pool({})) for names in ("ab", "ba")
    )
    assert matched_order(old, new) == [0, 1, 2]
