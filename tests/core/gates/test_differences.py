"""Where the tool calls of two trials part."""

import pytest

from evalfleet_core.gates.differences import between, divergence


def call(name, result=None, **args):
    return {"name": name, "args": args, "result": result, "error": None}


@pytest.mark.parametrize(
    ("candidate", "parting"),
    [
        ([call("find", b=2, a=1), call("pay")], None),
        ([call("find", a=1, b=3), call("pay")], (0, "arguments", None)),
        ([call("find", "empty", a=1, b=2), call("ask")], (1, "tool", 0)),
        ([call("find", "empty", a=1, b=2), call("pay")], (0, "result", 0)),
        ([call("find", a=1, b=2)], (1, "missing", None)),
        ([call("find", a=1, b=2), call("pay"), call("pay")], (2, "extra", None)),
        ([call("find", a=1, b=2), "[9 more items]"], None),
    ],
)
def test_where_trajectories_part(candidate, parting):
    found = divergence([call("find", a=1, b=2), call("pay")], candidate)
    assert (found and (found["index"], found["kind"], found["first_changed_result"])) == parting


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (call("pay", express=True), call("pay", express=1), "arguments"),
        (call("pay", items=[{"gift": 0}]), call("pay", items=[{"gift": False}]), "arguments"),
        (call("pay", True), call("pay", 1), "result"),
        (call("pay", amount=1), call("pay", amount=1.0), None),
    ],
)
def test_true_is_not_1(before, after, kind):
    assert (divergence([before], [after]) or {}).get("kind") == kind


def test_true_is_not_1_within_a_setting():
    assert [row["name"] for row in between("config", {"a": [True], "b": [1]}, {"a": [1], "b": [1.0]})] == [
        "a"
    ]
