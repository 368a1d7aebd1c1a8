"""Where the tool calls of two trials part."""

import pytest

from evalfleet_core.gates.differences import divergence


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
