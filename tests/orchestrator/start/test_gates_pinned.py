"""A run's gates outlive the command that gave them."""

EVAL = """
import os
from evalfleet import Eval, record_usage

def agent(number, case):
    record_usage("model", cost_usd=1)
    if number == 2 and os.environ.get("OUTAGE"):
        raise ConnectionError
    return number != case.config["wrong"]

cases = [{"id": f"c{n}", "input": n, "expected": True} for n in range(4)]
swap = Eval("swap", data=cases, task=agent, config={"wrong": 0})
"""


def test_a_paused_run_and_its_retry_are_judged_against_the_pinned_baseline(project):
    project.write("swap.py", EVAL)
    baseline = project.json("run", "swap.py")["experiment_id"]

    project.env["OUTAGE"] = "1"
    gates = ("--baseline", "previous", "--per-case", "--set", "wrong=1")
    paused = project.json("run", "swap.py", *gates, "--max-cost", "1", "--concurrency", "1", code=3)
    assert (paused["status"], "passed" in paused) == ("running", False)
    resumed = project.run("resume", "latest", "--max-cost", "100", code=1).stdout
    assert "Regressed: 2 cases" in resumed

    del project.env["OUTAGE"]
    retried = project.json("retry", "latest", code=1)
    comparison = retried["comparison"]
    assert (comparison["baseline"]["experiment_id"], comparison["verdict"]) == (baseline, "regression")
    # One case fell and another rose, so only --per-case fails it.
    assert comparison["scores"]["exact_match"]["delta"] == 0
    assert project.read_json("show", "latest") == retried
