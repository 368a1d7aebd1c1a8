"""The pure parts of a comparison: limits, trajectories and Markdown."""

import pytest
from markdown_it import MarkdownIt

from evalfleet_cli.render.gates import Table, Theirs
from evalfleet_cli.render.markdown import markdown_lines
from evalfleet_core.gates.differences import divergence
from evalfleet_core.gates.thresholds import check_thresholds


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
    ("agent", "judge", "outcome"),
    [(0.1, 0.2, (0.3, True)), (0.2, 0.2, (0.4, False)), (0.1, None, (None, False))],
)
def test_the_cost_limit_counts_scorers_and_is_not_passed_by_an_unknown_cost(agent, judge, outcome):
    summary = {
        "percentiles": {"duration_s": None},
        "usage": {"llm_calls": 1, "cost_usd": agent},
        "scorer_usage": {"llm_calls": 1, "cost_usd": judge},
    }
    [limit] = check_thresholds(summary, {"max_total_cost_usd": 0.3})
    assert (limit["value"], limit["passed"]) == outcome


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x>",
        "[a](http://b.test) @all #1",
        "`",
        "a`` *b* `",
        "a|b\\|c",
        "x\n\n# y",
        "end\\",
        "\x1b[2J",
    ],
)
def test_users_text_stays_in_one_code_span(text):
    lines = markdown_lines(text, False, [text], [text], [Table("T", ("A", "B"), [[Theirs(text), "ours"]])])
    tokens = MarkdownIt("commonmark").enable("table").parse("\n".join(lines))
    parts = [child for token in tokens for child in token.children or () if child.content or child.tag]

    assert [part.type for part in parts if part.type != "text"] == ["code_inline"] * 4
    assert [part.content.strip() for part in parts if part.type == "text"] == [
        *("Gate failed:", "Warning:", "T", "A", "B", "ours")
    ]
    assert all(part.content.isprintable() for part in parts)
