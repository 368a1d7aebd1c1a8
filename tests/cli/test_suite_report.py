"""A suite's verdict, its leaderboard and its rows in `list`, through the real commands."""

import csv
import io
import re
from xml.etree import ElementTree

import click
import pytest

from evalfleet_cli.render.listing import listing_lines
from evalfleet_cli.render.suite import suite_lines, suite_markdown_lines
from evalfleet_cli.suite_report import exit_for_suite
from evalfleet_core.base.figures import UNSAFE
from evalfleet_core.suites.cost import spent
from tests.support.suites import Arm, board_of, right, suite_of

EVAL = """
    import os
    from evalfleet import Eval, record_usage

    WRONG = {"large": 0, "medium": 2, "small": 20, "new": 40}
    PRICE = {"large": 0.04, "medium": 0.01, "small": 0.02, "new": 0.01}

    def agent(number, case):
        model = case.config["model"]
        record_usage(model, input_tokens=1, output_tokens=1, cost_usd=PRICE[model])
        return number >= WRONG[model] + int(os.environ.get(model.upper(), 0))

    def right(output):
        return output

    cases = [{"id": f"c{n}", "input": n} for n in range(60)]
    shop = Eval("shop", data=cases, task=agent, scores=[right], config={"model": "large", "heat": 0})
"""


def row_with(text, word):
    [line] = [line for line in text.splitlines() if word in line]
    return re.split(r"\s{2,}", line.strip())


@pytest.mark.drill
def test_two_nights_with_one_arm_broken_on_the_second(project):
    project.write("shop_eval.py", EVAL)

    def night(models, **options):
        flags = "--sweep", f"model={models}", "--baseline", "previous", "--no-confirm"
        return project.json("run", ".", *flags, **options)

    first = night("small,large,medium")
    assert (first["verdict"]["result"], first["verdict"]["compared_cases"]) == ("pass", 0)
    marks = [
        (row["arm"], *map(row["scores"]["right"].get, ("tied_with_best", "frontier")))
        for row in first["leaderboard"]
    ]
    assert marks == [
        ({"model": "large"}, True, True),
        ({"model": "medium"}, True, True),
        ({"model": "small"}, False, False),
    ]

    # Six cases lost would fail an experiment that ran alone, at p = 0.03.
    second = night("small,large,medium,new", code=1, env={"MEDIUM": 15, "LARGE": 6})
    small, large, medium, new = second["experiments"]
    baselines = [one["verdict"]["baseline"] for one in second["experiments"]]
    assert baselines == [*(one["experiment_id"] for one in first["experiments"]), None]
    assert [one["verdict"]["result"] for one in (small, large, medium, new)] == [
        "pass",
        "pass",
        "regression",
        "pass",
    ]
    assert (second["verdict"]["result"], second["verdict"]["failing"]) == (
        "regression",
        [medium["experiment_id"]],
    )
    for one in (large, medium):
        alone = project.read_json("show", one["experiment_id"])
        assert alone["verdict"] == one["verdict"]
        assert alone["comparison"]["scores"]["right"]["verdict"] == one["verdict"]["result"]

    suite_id = second["suite_id"]
    assert project.read_json("show", suite_id) == second
    text, markdown = (project.read("show", suite_id, *flags).stdout for flags in ((), ["--markdown"]))
    assert "shop [model=medium]: right fell by 0.25" in text and "shop [model=medium]: right fell" in markdown
    assert f"evalfleet accept {medium['experiment_id']}" in text
    assert row_with(text, "0.900")[:8] == [
        "shop",
        "right",
        "1",
        "model=large",
        "0.900",
        "0.799 to 0.953",
        "0",
        "$0.0400",
    ]
    assert row_with(text, "0.900")[-1] == "best, frontier"

    junit = ElementTree.fromstring(project.read("export", suite_id, "--format", "junit").stdout.encode())
    assert [case.get("classname") for case in junit.iterfind(".//*[@name='[the verdict]']")] == [
        "shop [model=medium]"
    ]
    board = csv.DictReader(io.StringIO(project.read("export", suite_id, "--leaderboard").stdout))
    assert [row["arm:model"] for row in board] == ["large", "medium", "small", "new"]
    assert len(project.export(suite_id)) == 240
    assert project.read("export", suite_id, "--format", "json").json["leaderboard"] == second["leaderboard"]
    assert "writes CSV" in project.read("export", suite_id, "--leaderboard", "-o", "x.xml", code=2).stderr
    assert "needs a suite" in project.read("export", new["experiment_id"], "--leaderboard", code=2).stderr

    listed = row_with(project.read("list").stdout, medium["experiment_id"])
    assert {"model=medium", "regression", "$0.6000", suite_id} <= set(listed)


def test_the_exit_code_is_the_highest_of_the_experiments():
    good, bad = (Arm("a", right(count), gates={"min_scores": {"right": 0.8}}) for count in (90, 50))
    failed, running = (Arm("b", [], status=status) for status in ("failed", "running"))
    suites = [good, good], [good, bad], [bad, failed], [bad, running]
    assert [exit_for_suite(suite_of(*arms)) for arms in suites] == [0, 1, 3, 3]


def test_a_paused_suite_says_why_once_and_how_to_go_on():
    paused = {"status": "running", "paused": "The cap was reached.", "pause_kind": "cost_cap"}
    arms = [Arm("a", right(50)), Arm("b", right(1, of=1), **paused), Arm("c", [], **paused)]
    for render in (suite_lines, suite_markdown_lines):
        text = click.unstyle("\n".join(render(suite_of(*arms, status="running"), board_of(*arms))))
        assert (text.count("The cap was reached."), text.count("unfinished")) == (1, 2)
        assert "No verdict" in text and "evalfleet resume suite_1 --max-cost USD" in text


def test_names_and_values_stay_text():
    odd = "\x1b[2J|@all`\n"
    arms = [
        Arm(odd, right(50), name=odd, gates={"min_scores": {"right": 0.8}}),
        Arm("b", right(90), name=odd),
    ]
    suite, rows = suite_of(*arms), board_of(*arms)
    terminal = [*suite_lines(suite, rows), *listing_lines(suite["experiments"])]
    markdown = list(suite_markdown_lines(suite, rows))
    assert not any(UNSAFE.search(click.unstyle(line)) or "\x1b[2J" in line for line in [*terminal, *markdown])
    assert "@all" not in re.sub(r"`` .*? ``", "", "\n".join(markdown))


def test_list_shows_only_the_config_that_sets_a_run_apart():
    def run(name, keys=(), **config):
        return Arm("", [1.0], name=name, config=config, plan={"set_keys": keys}, suite_id=None).experiment

    runs = [
        run("shop", prompt=1, heat=0),
        run("shop", prompt=2, heat=0),
        run("other", ["heat"], prompt=3, heat=1),
    ]
    title, *rows = map(click.unstyle, listing_lines(runs))
    assert [re.findall(r"\w+=\w+", row) for row in rows] == [["prompt=1"], ["prompt=2"], ["heat=1"]]
    assert "Config" in title and "Suite" not in title


def test_a_cost_that_is_partly_unknown_is_a_lower_bound():
    priced, unmetered, unpriced = (Arm("a", right(1, of=2), cost).experiment for cost in (0.25, None, 1.0))
    unpriced["summary"]["usage"]["cost_usd"] = None
    groups = [priced, unmetered], [unmetered], [unpriced], [priced, unpriced]
    assert list(map(spent, groups)) == ["$0.5000", "", "unknown", "at least $0.5000"]
