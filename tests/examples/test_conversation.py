"""`examples/conversation`, run as its page says."""

import shutil

import pytest

from tests.support import CHECKOUT


@pytest.mark.framework
def test_the_conversation_example(project):
    shutil.copytree(CHECKOUT / "examples" / "conversation", project.root, dirs_exist_ok=True)
    stats = project.json("run", "conversation_eval.py")["summary"]["stats"]
    assert {name: (s["value"], s["scored"]) for name, s in stats.items()} == {
        "answer_contains": (1, 3),
        "tool_arguments": (1, 3),
        "asks_before_refunding": (1, 1),
    }

    spans = project.read_json("trace", "latest", "refund")["spans"]
    names = {span["span_id"]: span["name"] for span in spans}
    parents = {span["name"]: names.get(span["parent_span_id"]) for span in spans}
    assert [parents[f"turn {number}"] for number in (1, 2, 3)] == ["eval.task"] * 3
    assert (parents["refund"], parents["order_status"]) == ("turn 2", "turn 3")
