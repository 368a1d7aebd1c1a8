import dataclasses
import datetime
import itertools
import random

import pytest

import evalfleet
from evalfleet import scorers, tool

TRAJECTORY = (scorers.tool_choice, scorers.tool_recall, scorers.tool_arguments, scorers.step_budget)
MODES = ("exact", "in_order", "any_order", "subset")


def call(name, **args):
    return {"name": name, "args": args}


def on_calls(scorer, expected, made):
    recorded, claimed = (
        scorer("", {"tools": expected}, made),
        scorer({"tool_calls": made}, {"tools": expected}),
    )
    assert recorded == claimed
    return recorded and recorded.value


@pytest.mark.parametrize(
    ("expected", "made", "values"),
    [
        ("fg", "fg", [1, 1, 1, 1]),
        ("fg", "gf", [0, 0, 1, 1]),
        ("fg", "fhg", [0, 1, 0, 1]),
        ("fg", "ghf", [0, 0, 0, 1]),
        ("fg", "gfg", [0, 1, 0, 1]),
        ("ss", "s", [0, 0, 0, 0]),
        ("f", "", [0, 0, 0, 0]),
        ("", "", [1, 1, 1, 1]),
        ("", "f", [0, 1, 0, 1]),
    ],
)
def test_trajectory_modes(expected, made, values):
    for args in (True, False):
        found = [
            on_calls(scorers.trajectory(m, args=args), [*map(call, expected)], [*map(call, made)])
            for m in MODES
        ]
        assert found == values


def test_trajectory_explains_abstains_and_can_skip_arguments():
    wanted, made = [call("f", x=1)], [call("f", x=True)]
    assert scorers.trajectory()("", {"tools": wanted}, made).comment == (
        "Expected call 1, f(x=1), was not made in its place. Call 1, f(x=True), was not expected."
    )
    assert on_calls(scorers.trajectory(args=False), wanted, made) == 1
    assert on_calls(scorers.trajectory(), None, made) is None
    assert on_calls(scorers.trajectory(), [call("f")], [{"name": "f", "args": '{"x'}]) == 0


def test_parsed_arguments_compare_as_their_json():
    @dataclasses.dataclass
    class Stay:
        day: datetime.date

    made = [call("book", stay=Stay(datetime.date(2030, 1, 2)))]
    assert on_calls(scorers.trajectory(), [call("book", stay={"day": "2030-01-02"})], made) == 1


@pytest.mark.parametrize(
    ("rules", "made", "value"),
    [
        ({}, {"note": "b"}, 0),
        ({"ignore": "note"}, {"note": "b"}, 1),
        ({"ignore": ["shop.pay.note"]}, {"note": "b"}, 1),
        ({"ignore": ["other.note"]}, {"note": "b"}, 0),
        ({"ignore": ["page"]}, {"page": 2}, 1),
        ({"normalize": str.lower}, {"to": [{"city": "OSLO"}]}, 1),
        ({"normalize": {"amount": float}}, {"amount": "20"}, 1),
        ({"normalize": {"amount": float}}, {"amount": "twenty"}, 0),
        ({"normalize": {"amount": float, "shop.pay.amount": round}}, {"amount": 20.2}, 1),
    ],
)
def test_ignored_and_normalised_arguments(rules, made, value):
    args = {"amount": 20, "to": [{"city": "Oslo"}], "note": "a"}
    calls = [call("shop.pay", **args)], [call("shop.pay", **args | made)]
    assert on_calls(scorers.trajectory(**rules), *calls) == value
    assert on_calls(scorers.argument_credit(**rules), *calls) == (1 if value else 2 / 3)
    assert scorers.no_repeated_calls(**rules)("", calls[0] + calls[1]).value == (not value)


def test_an_expected_value_that_cannot_be_normalised_is_an_error():
    with pytest.raises(ValueError, match=r"expected f\.x='many'"):
        on_calls(scorers.trajectory(normalize={"x": float}), [call("f", x="many")], [call("f", x="many")])


def triples(*values):
    return [call("f", a=a, b=b, c=c) for a, b, c in values]


def test_argument_credit_matches_optimally_in_every_order():
    for wanted in itertools.permutations(triples((1, 1, 1), (1, 1, 2))):
        for made in itertools.permutations(triples((1, 1, 2), (1, 5, 5))):
            assert on_calls(scorers.argument_credit(), wanted, made) == pytest.approx(2 / 3)


def test_argument_credit_equals_the_best_of_all_pairings():
    rng = random.Random(5)
    for _ in range(200):
        wanted, made = ([rng.choices(range(3), k=3) for _ in range(rng.randint(1, n))] for n in (3, 7))
        best = max(
            sum(
                x == y
                for want, got in zip(wanted, order, strict=True)
                for x, y in zip(want, got, strict=True)
            )
            for order in itertools.permutations(made + [[None] * 3] * (len(wanted) - len(made)), len(wanted))
        )
        found = on_calls(scorers.argument_credit(), triples(*wanted), triples(*made))
        assert found == pytest.approx(best / 3 / len(wanted))


@pytest.mark.parametrize(
    ("expected", "made", "value"),
    [
        ([call("s"), call("s")], [call("s")], 0.5),
        ([call("f")], [], 0),
        ([call("f")], [call("f")], 1),
        ([], [], None),
        ([call("f", x=1)], [call("g", x=1)], 0),
        ([call("f", x=1)], [call("f", x=1, y=None)], 0.5),
        ([call("f", x=7), call("f", x=2999)], [call("f", x=x) for x in range(3000)], 1),
    ],
)
def test_argument_credit_edges(expected, made, value):
    assert on_calls(scorers.argument_credit(), expected, made) == value


def test_forbidden_and_repeated_calls():
    failed = {**call("drop", table="t"), "error": "SideEffectBlocked"}
    forbidden = scorers.forbidden_tools("drop", "wipe")
    assert forbidden("", [call("read"), failed]) == evalfleet.Score(False, comment="Called drop(table='t').")
    assert not forbidden({"tool_calls": [call("wipe")]}).value
    assert forbidden("", []).value and forbidden("", [call("read")]).value

    calls = [call("f", x=1, y=2), call("g", x=1, y=2), call("f", x=2), call("f", y=2, x=1.0)]
    assert scorers.no_repeated_calls()("", calls).comment == "Called f(x=1, y=2) 2 times."
    assert scorers.no_repeated_calls(2)("", calls).value
    assert scorers.no_repeated_calls()("", calls[:3]).value and scorers.no_repeated_calls()("", []).value


@pytest.mark.parametrize(
    ("expected", "made", "values"),
    [
        ([call("s"), call("s")], [call("s")], [0, 1, 0.5, 1]),
        ([call("f")], [], [0, 0, 0, 1]),
        ([call("f")], [call("f")], [1, 1, 1, 1]),
        ([], [], [1, None, None, 1]),
        ([], [call("f"), call("f")], [0, None, None, 0.5]),
        ([call("f"), call("g")], [call("g"), call("f")], [0, 1, 1, 1]),
        ([call("f"), call("g")], [call("f")] * 4, [0, 0.5, 0.5, 0.5]),
        ([call("f", x=[1])], [call("f", x=(1.0,))], [1, 1, 1, 1]),
        ([call("f", x=[1])], [call("f", x=[True])], [1, 1, 0, 1]),
        ([call("f", x=1)], [call("f", x=1, y=2)], [1, 1, 0, 1]),
        (None, [call("f")], [None] * 4),
    ],
)
def test_trajectories_recorded_or_reported(expected, made, values):
    assert [scorer("done", {"tools": expected}, made) for scorer in TRAJECTORY] == values
    assert [scorer({"tool_calls": made}, {"tools": expected}, []) for scorer in TRAJECTORY] == values


def test_recorded_calls_outrank_claimed_ones():
    assert not scorers.tool_choice({"tool_calls": [call("f")]}, {"tools": [call("f")]}, [call("g")])


def test_malformed_expectations_are_an_error_not_a_low_score():
    with pytest.raises(ValueError, match=r'expected\["tools"\] must be a list of \{name, args\}'):
        scorers.tool_recall("", {"tools": [{"tool": "f"}]}, [])


def test_tool_used_needs_a_call_that_succeeded():
    used = scorers.tool_used("f")
    failed, fine = {**call("f"), "error": "ValueError"}, {**call("f"), "error": None}
    assert used.__name__ == "tool_used:f"
    assert [used(calls) for calls in ([], [failed], [failed, fine], [call("g")])] == [
        False,
        False,
        True,
        False,
    ]


OSLO = '{"city": "Oslo"}'
SHAPES = [
    {"name": "find", "args": OSLO},
    {"name": "find", "arguments": {"city": "Oslo"}},
    {"id": "1", "type": "function", "function": {"name": "find", "arguments": OSLO}},
    {"type": "function_call", "call_id": "1", "name": "find", "arguments": OSLO},
    {"type": "tool_use", "id": "1", "name": "find", "input": {"city": "Oslo"}},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_providers_shape_is_read_on_both_sides(shape):
    for city, value in (("Oslo", 1), ("Bern", 0)):
        assert on_calls(scorers.trajectory(), [shape], [call("find", city=city)]) == value
        assert on_calls(scorers.trajectory(), [call("find", city=city)], [shape]) == value


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"message": {"role": "assistant", "tool_calls": [SHAPES[2]]}}]},
        {"object": "response", "output": [{"type": "reasoning"}, SHAPES[3]]},
        {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, SHAPES[4]]},
        {"role": "assistant", "function_call": {"name": "find", "arguments": OSLO}},
        {"candidates": [{"content": {"parts": [{"functionCall": call("find", city="Oslo")}]}}]},
        {
            "messages": [
                {"role": "assistant", "tool_calls": [SHAPES[2]]},
                {"role": "assistant", "content": "Done"},
            ]
        },
    ],
)
def test_calls_are_found_in_a_providers_whole_reply(reply):
    assert scorers.tool_arguments(reply, {"tools": [call("find", city="Oslo")]}) == 1
    assert not scorers.forbidden_tools("find")(reply, [call("other")]).value


def test_arguments_under_an_unknown_key_are_an_error():
    odd = [{"name": "find", "params": {"city": "Oslo"}}]
    for wanted, made in ((odd, [call("find")]), ([call("find")], odd)):
        with pytest.raises(ValueError, match="unknown key 'params'"):
            scorers.tool_arguments({"tool_calls": made}, {"tools": wanted})


def test_defaults_are_filled_in_on_both_sides():
    @tool
    def nearby(city, limit=10):
        return []

    bare, stated, other = (call("nearby", city="Oslo", **more) for more in ({}, {"limit": 10}, {"limit": 5}))
    for scorer in (scorers.trajectory(), scorers.argument_credit()):
        assert on_calls(scorer, [bare], [stated]) == on_calls(scorer, [stated], [bare]) == 1
        assert on_calls(scorer, [bare], [other]) < 1 and on_calls(scorer, [other], [bare]) < 1
    assert on_calls(scorers.argument_credit(), [bare], [call("nearby", city="Bern")]) == 0
    assert not scorers.no_repeated_calls()("", [bare, stated]).value
    recorded = [call("far", city="Oslo") | {"defaults": {"limit": 10}}]
    assert scorers.tool_arguments("", {"tools": [call("far", city="Oslo", limit=10)]}, recorded) == 1


@pytest.mark.parametrize(
    "name",
    ["close_acount", "close_accounts", "Close_Account", "closeAccount", "close-account", "crm.close_account"],
)
def test_a_forbidden_name_that_nearly_matches_a_tool_is_an_error(name):
    made = [call("close_account")]
    with pytest.raises(ValueError, match="Did you mean 'close_account'"):
        scorers.forbidden_tools(name)("", made)
    assert scorers.forbidden_tools(name, check_spelling=False)("", made).value


def test_a_forbidden_name_may_resemble_another_tools():
    made = [call("get_member"), call("search_v1"), call("close_ticket")]
    assert scorers.forbidden_tools("set_member", "search_v2", "close_account")("", made).value


def test_the_models_requests_stand_in_where_no_call_was_recorded():
    asked, expected = [call("locate", city="Oslo")], {"tools": [call("locate", city="Oslo")]}
    for scorer in (*TRAJECTORY, scorers.trajectory(), scorers.argument_credit()):
        score = scorer("done", expected, [], asked)
        assert score.value == 1 and "that the model asked for" in score.comment
    score = scorers.forbidden_tools("locate")("done", [], asked)
    assert score.value == 0 and "The model asked for locate(city='Oslo')" in score.comment
    assert not scorers.no_repeated_calls()("done", [], asked * 2).value
    with pytest.raises(ValueError, match="whether it ran is unknown"):
        scorers.tool_used("locate")([], asked)
