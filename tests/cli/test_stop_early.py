"""`--stop-early`, through the real commands."""

import pytest

from tests.support.pages import every_page
from tests.support.processes import strict_json, wait_until

EVAL = """
import os

import probe
from evalfleet import Eval, record_usage

def agent(number, case):
    probe.log(number)
    record_usage("local", input_tokens=1, output_tokens=1, cost_usd=0.01)
    if os.environ.get("HOLD") and len(probe.calls_so_far()) > int(os.environ["HOLD"]):
        probe.wait_at()
    return "no" if os.environ.get("BROKEN") and number >= 168 else "yes"

cases = [{"id": f"c{n}", "input": n, "expected": "yes"} for n in range(240)]
shop = Eval("shop", data=cases, task=agent, trials=2)
""".replace("probe.calls_so_far()", "open(probe.FOLDER + '/calls.jsonl').readlines()")
STOPPING = "run", "shop.py", "--baseline", "previous", "--stop-early", "0.05"


def trials_of(project, experiment_id):
    return {(row["case_id"], row["trial"]) for row in project.export(experiment_id)}


def test_a_pass_and_a_regression_stop_early_and_neither_is_a_baseline(project):
    project.write("shop.py", EVAL)
    for flags, said in (
        (("--stop-early", "0.05"), "needs --baseline"),
        (("--baseline", "previous", "--stop-early", "0"), "a drop above 0"),
        (("--baseline", "previous", "--stop-early", "nan"), "a drop above 0"),
        (("--baseline", "previous", "--stop-early", "0.05", "--tolerance", "0.05"), "above --tolerance"),
    ):
        assert said in project.read("run", "shop.py", *flags, code=2).stderr

    first = project.json(*STOPPING)
    assert first["progress"] == {"done": 480, "total": 480} and "stopped_early" not in first["summary"]

    passed = project.json(*STOPPING)
    passed_id = passed["experiment_id"]
    assert (passed["status"], passed["progress"]) == ("completed", {"done": 120, "total": 480})
    assert passed["summary"]["stopped_early"] == {
        "reason": "ruled_out",
        "drop": 0.05,
        "trials": 120,
        "saved_trials": 360,
        "saved_cost_usd": 3.6,
    }
    assert len(project.calls()) == 480 + 120 == 480 + len(trials_of(project, passed_id))
    assert (passed["verdict"]["result"], passed["verdict"]["compared_cases"]) == ("pass", 120)
    cases = passed["comparison"]["cases"]
    assert (cases["unsampled"], cases["missing"]["count"]) == (120, 0)
    for flags in ((), ("--markdown",)):
        shown = project.read("show", passed_id, *flags).stdout
        assert "saved 360 trials and about $3.6000" in shown and "of a sample of 120 trials" in shown
    junit = project.read("export", passed_id, "--format", "junit").stdout
    assert 'name="stopped_early"' in junit and "<error" not in junit and "<failure" not in junit
    assert "only a sample" in project.read("accept", passed_id, code=2).stderr
    assert "only a sample" in project.run("run", "shop.py", "--baseline", passed_id, code=2).stderr
    assert "`evalfleet retry`" in project.run("rescore", passed_id, "shop.py", code=2).stderr
    backwards = project.read_json("compare", passed_id, first["experiment_id"])
    assert (
        backwards["cases"]["added"]["count"] == 0 and "The baseline stopped early" in backwards["warnings"][0]
    )

    # The broken cases are the last in the file.
    red = project.run(*STOPPING, env={"BROKEN": "1"}, code=1)
    assert "a regression was certain" in red.stdout and "newly broken" in red.stdout
    assert "evalfleet accept" not in red.stdout
    stored = project.read_json("show", "latest")
    assert stored["verdict"]["baseline"] == first["experiment_id"] and stored["progress"]["done"] == 40

    whole = project.json("retry", stored["experiment_id"], env={"BROKEN": "1"}, code=1)
    assert whole["progress"]["done"] == 480 and whole["summary"]["stats"]["exact_match"]["value"] == 0.7
    assert len(project.calls()) == 480 + 120 + 480
    project.read("accept", whole["experiment_id"])


def test_a_run_that_is_killed_or_capped_stops_on_the_same_trials(project):
    project.write("shop.py", EVAL)
    project.run("run", "shop.py")
    straight = project.json(*STOPPING)

    killed = project.start(*STOPPING, env={"HOLD": str(480 + 120 + 60)})
    killed.wait_until(lambda: len(project.calls()) > 480 + 120 + 60)
    killed.kill()
    capped = project.json("resume", "latest", "--max-cost", "0.8", code=3)
    assert "--max-cost" in capped["paused"] and capped["progress"]["done"] <= 120
    resumed = project.json("resume", "latest", "--max-cost", "100")
    assert resumed["verdict"]["result"] == "pass" and resumed["progress"] == straight["progress"]
    assert trials_of(project, resumed["experiment_id"]) == trials_of(project, straight["experiment_id"])

    reseeded = project.json(*STOPPING, "--seed", "7")
    assert trials_of(project, reseeded["experiment_id"]) != trials_of(project, straight["experiment_id"])


def test_a_suites_arms_stop_on_samples_that_pair(project):
    project.write("shop.py", EVAL.replace("trials=2", "config={'model': 'a'}"))
    sweep = "--sweep", "model=a,b"
    project.run("run", "shop.py", *sweep)
    suite = project.json(*STOPPING, *sweep)
    one, other = suite["experiments"]
    assert suite["verdict"]["result"] == "pass" and one["progress"]["done"] == 120
    assert trials_of(project, one["experiment_id"]) == trials_of(project, other["experiment_id"])
    shown = project.read("show", suite["suite_id"]).stdout
    assert "tied" in shown or "best" in shown
    assert "Every experiment: This run stopped early" in shown
    assert "keeps its baseline" in project.read("accept", suite["suite_id"]).stderr
    lines = project.read("export", suite["suite_id"]).stdout.splitlines()
    assert len(list(map(strict_json, lines))) == 240


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_a_detached_run_stops_with_nobody_watching(fleet, project):
    project.write(
        "shop.py",
        EVAL.replace('os.environ.get("BROKEN")', 'case.config["broken"]').replace(
            "trials=2", "config={'broken': False}"
        ),
    )
    fleet.add_worker()
    fleet.add_worker()
    fleet.add_orchestrator()
    project.run("run", "shop.py")
    for broken, reason in (("false", "ruled_out"), ("true", "regression")):
        detached = project.json(*STOPPING, "--set", f"broken={broken}", "--detach")["experiment_id"]
        wait_until(lambda one=detached: project.read_json("show", one)["verdict"], "it had a verdict")
        shown = project.read_json("show", detached)
        assert shown["status"] == "completed" and shown["summary"]["stopped_early"]["reason"] == reason
        assert shown["verdict"]["result"] == ("pass" if broken == "false" else "regression")
    pages = every_page(
        fleet.registry.url, fleet.api_key, of=lambda path: "case" not in path and "trial" not in path
    )
    for said in ("This run stopped early", "newly broken"):
        assert any(said in text for path, text in pages.items() if path.startswith("/compare"))
    assert any(
        "This run stopped early" in text
        for path, text in pages.items()
        if detached in path and "compare" not in path
    )
