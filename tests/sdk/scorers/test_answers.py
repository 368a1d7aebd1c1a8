import pytest

from evalfleet import scorers

TRAJECTORY = (scorers.tool_choice, scorers.tool_recall, scorers.tool_arguments, scorers.step_budget)


def call(name, **args):
    return {"name": name, "args": args}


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


def test_answers():
    assert scorers.exact_match(1, 1.0) and not scorers.exact_match("1", 1)
    for output, expected, value in [
        ({"answer": "It SHIPPED."}, {"answer_contains": "shipped"}, True),
        ("STRASSE 5", "straße", True),
        ("It is 0", {"answer_contains": 0}, True),
        ("a and b", ["a", "c"], False),
        ({"other": "none"}, "none", False),
        ("anything", {"tools": []}, None),
        ("anything", "", None),
    ]:
        assert scorers.answer_contains(output, expected) is value
