"""`--baseline previous` and `accept`, night after night, through the real commands."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest

from tests.support import wait_until
from tests.support.receiver import Receiver

PREVIOUS = ("--baseline", "previous")
EVAL = """
import os
import probe
from evalfleet import Eval

MODE = os.environ.get("MODE", "")

def agent(number, case):
    probe.log(number)
    if MODE == "flaky" and number < 6:
        raise KeyError(number)
    return "bad" if (MODE == "broken" or case.config) and number >= 30 else "ok"

def right(output):
    assert os.environ.get("MODE") != "judge down"
    return output == "ok"

numbers = {"swapped": [*range(2, 62)], "halved": range(30)}.get(MODE, range(60))
cases = [{"id": f"c{n}", "input": n} for n in numbers]
nightly = Eval("nightly", data=cases, task=agent, scores=[right])
"""
STRICTER = EVAL.replace('return output == "ok"', 'return output == "ok" and len(output) > 2')


@pytest.fixture
def night(project):
    project.write("nightly.py", EVAL)

    def night(mode, *flags, code):
        return project.json("run", "nightly.py", *flags, env={"MODE": mode}, code=code)

    return night


def against(run):
    verdict = run["verdict"]
    return verdict["result"], verdict["baseline"], verdict["compared_cases"]


def test_a_broken_agent_is_red_until_it_is_mended_or_accepted(project, night):
    first = night("", *PREVIOUS, code=0)
    assert against(first) == ("pass", None, 0)
    night("", "--limit", 3, code=0)
    # It asks for no baseline, and so passes, but it is worse than the one that it would have had.
    night("broken", code=0)
    for _ in range(2):
        assert against(night("broken", *PREVIOUS, code=1)) == ("regression", first["experiment_id"], 60)

    swapped = night("swapped", *PREVIOUS, code=0)
    assert against(swapped) == ("pass", first["experiment_id"], 58)
    assert "Left out 2 cases only in the baseline: c0, c1." in swapped["verdict"]["warnings"]

    report = project.run("run", "nightly.py", *PREVIOUS, env={"MODE": "halved"}, code=1).stdout
    assert "of the baseline's 60 cases are gone or changed" in report
    command, *arguments = report.splitlines()[-1].split()
    assert (command, arguments[0]) == ("evalfleet", "accept")
    project.read(*arguments)
    assert "error, accepted" in project.read("list").stdout
    assert against(night("halved", *PREVIOUS, code=0)) == ("pass", arguments[1], 30)


def test_every_report_shows_the_stored_verdict(project, night):
    baseline = night("", code=0)["experiment_id"]
    with Receiver() as receiver:
        project.env["EVALFLEET_WEBHOOK_URL"] = receiver.url
        verdict = night("broken", *PREVIOUS, "--max-score", "right=0.4", code=1)["verdict"]
        del project.env["EVALFLEET_WEBHOOK_URL"]
    assert (verdict["result"], verdict["failed"]) == ("regression", ["step", "limit"])

    [message] = receiver.messages
    assert message["verdict"] == verdict and "regression" in message["text"] and baseline in message["text"]
    assert project.read_json("show", "latest")["verdict"] == verdict
    assert project.json("resume", "latest", code=1)["verdict"] == verdict
    assert project.read_json("list")[0]["verdict"] == verdict
    assert project.read("export", "latest", "--format", "json").json["verdict"] == verdict
    assert f"60 cases with {baseline}" in project.read("list").stdout.splitlines()[1]
    for flags in ((), ("--markdown",)):
        report = project.read("show", "latest", *flags).stdout.replace("`", "")
        assert all(said in report for said in [*verdict["reasons"], f"60 cases with the baseline {baseline}"])

    junit = ElementTree.fromstring(project.read("export", "latest", "--format", "junit").stdout)
    properties = {own.get("name"): own.get("value") for own in junit.iter("property")}
    assert (
        properties.items() >= {"verdict": "regression", "baseline": baseline, "compared_cases": "60"}.items()
    )
    assert junit.find(".//testcase[@name='[the verdict]']/failure").get("message") == " ".join(
        verdict["reasons"]
    )


def test_a_second_chance_is_shown_beside_the_first_try_and_is_no_baseline(project, night):
    healthy = night("", code=0)["experiment_id"]
    flaky = night("flaky", *PREVIOUS, code=1)["experiment_id"]
    report = project.run("retry", "latest").stdout
    assert [line.split()[:4] for line in report.strip().splitlines()[3:5]] == [
        ["Score", "Value", "First", "try"],
        ["right", "1.000", "0.900", "0.940"],
    ]
    assert project.read("compare", flaky, "latest").stdout.startswith("Warning: The candidate is a retry")
    assert against(night("", *PREVIOUS, code=0))[1] == healthy


def test_a_retry_of_failed_scorers_stands_in_for_its_source(project, night):
    night("judge down", code=1)
    retried = project.json("retry", "latest")
    assert "first_try" not in retried["verdict"]
    assert against(night("broken", *PREVIOUS, code=1))[1] == retried["experiment_id"]


def test_a_changed_scorer_has_the_baseline_rescored_first(project, night):
    healthy = night("", code=0)["experiment_id"]
    project.write("nightly.py", STRICTER)

    # Every score falls to 0, and the agent is not to blame.
    tonight = night("", *PREVIOUS, code=0)
    rescored = project.read_json("show", tonight["verdict"]["baseline"])
    assert rescored["plan"]["source"]["experiment_id"] == healthy
    assert (rescored["summary"]["stats"]["right"]["value"], len(project.calls())) == (0, 120)

    unlike = project.read_json("compare", healthy, tonight["experiment_id"], code=1)
    assert (unlike["verdict"], unlike["scores"]["right"]["verdict"]) == ("error", "error")
    _, *mend = unlike["reasons"][0].split("`")[1].split()
    project.read("compare", project.json(*mend)["experiment_id"], tonight["experiment_id"])


def test_a_run_that_is_killed_while_its_baseline_is_rescored_resumes_both(project, night):
    night("", code=0)
    waiting = EVAL.replace(
        "def right(output):", "def right(output):\n    probe.log(1, 'scored')\n    probe.wait_at()"
    )
    project.write("nightly.py", waiting)
    killed = project.start("run", "nightly.py", *PREVIOUS, env={"MODE": "broken"})
    killed.wait_until(lambda: project.calls("scored"), "the rescore began")
    killed.kill()
    project.open_gate()

    resumed = project.json("resume", "latest", env={"MODE": "broken"}, code=1)
    assert against(resumed)[::2] == ("regression", 60)
    assert len(project.calls()) == 120


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_a_detached_run_gets_its_verdict_with_nobody_watching(fleet, project, night):
    fleet.add_worker()
    fleet.add_orchestrator()
    night("", code=0)
    project.write("nightly.py", EVAL.replace('output == "ok"', 'output in ("ok", "fine")'))
    detached = night("", *PREVIOUS, "--set", "broken=true", "--detach", code=0)
    assert detached["verdict"] is None

    wait_until(lambda: project.read_json("show", detached["experiment_id"])["verdict"], "it had a verdict")
    shown = project.read_json("show", detached["experiment_id"])
    assert against(shown)[::2] == ("regression", 60)
    assert project.read_json("show", shown["verdict"]["baseline"])["plan"]["source"]["command"] == "rescore"


def test_scores_with_a_direction_and_a_range(project):
    project.write(
        "edits.py",
        """
        from evalfleet import Eval

        def agent(number, case):
            if number == 0:
                raise KeyError
            return case.config["edits"]

        scores = [
            {"name": "edits", "scorer": lambda output: output, "better": "lower", "range": (0, None)},
            {"name": "rate", "scorer": lambda output: output / 10, "better": "lower"},
        ]
        edits = Eval("edits", data=[{"id": n, "input": n} for n in range(20)], task=agent, scores=scores)
        """,
    )
    flags = ("run", "edits.py", "--max-errors", 1, "--max-score", "edits=5", *PREVIOUS)
    assert "outside 0 to 1" in project.run(*flags, "--max-score", "rate=5", code=2).stderr
    good = project.json(*flags, "--set", "edits=2")
    stats = good["summary"]["stats"]
    assert [(stats[name]["value"], stats[name]["failed"]) for name in stats] == [
        (2, 1),
        (pytest.approx(0.24), 1),
    ]

    rows = list(csv.DictReader(io.StringIO(project.read("export", "latest", "--format", "csv").stdout)))
    for name, own in stats.items():
        counted = [json.loads(cell) for row in rows if (cell := row[f"counted:{name}"])]
        assert sum(counted) / len(counted) == pytest.approx(own["value"])

    report = project.run(*flags, "--set", "edits=9", code=1).stdout
    for said in (
        "edits rose by 7",
        "rate rose by",
        "must be at most 5",
        "1 failed (left out)",
        "(counted as 1)",
    ):
        assert said in report
