"""Gates, through the real commands."""

import socket

from evalfleet_core.client import registry
from tests.support.processes import strict_json

EVAL = """
import probe
from evalfleet import Eval, tool
from policy import ORDER

@tool
def look_up(order):
    return "found"

def agent(number, case):
    probe.log(number)
    probe.wait_at()
    wrong = ORDER != "A" and number < 10
    look_up(ORDER if wrong else "A")
    return "<b>@all\\x1b[2J" if wrong else "yes"

cases = [
    {"id": f"c{n}", "input": n, "expected": "yes", "tags": ["refunds" if n < 12 else "other"]}
    for n in range(40)
]
shop = Eval("shop", data=cases, task=agent)
"""


def test_two_nights(project):
    project.write("shop.py", EVAL)
    project.write("policy.py", "ORDER = 'A'")
    project.open_gate()

    typo = project.run("run", "shop.py", "--min-score", "exact=mach=0.9", code=2)
    assert "'exact=mach'" in typo.stderr and "exact_match" in typo.stderr
    assert "No experiment matches" in project.run("run", "shop.py", "--baseline", "latest", code=2).stderr
    assert project.calls() == []

    first = project.run("run", "shop.py", "--baseline", "previous", "--max-p90-latency", "600", "--json")
    assert "no passing run" in first.stderr
    assert (first.json["comparison"], first.json["passed"]) == (None, True)

    project.write("policy.py", "ORDER = 'B'")
    gates = ("--baseline", "previous", "--tolerance", "0.1", "--min-score", "exact_match=0.8")
    report = project.run("run", "shop.py", *gates, code=1).stdout
    for said in (
        "-0.250",
        "exact McNemar",
        "tag=refunds",
        "policy.py",
        "part at tool call 1",
        "at least 0.8",
    ):
        assert said in report
    assert "\x1b" not in report

    pinned = project.json("resume", "latest", code=1)
    assert pinned["comparison"]["baseline"]["experiment_id"] == first.json["experiment_id"]
    assert (pinned["comparison"]["tolerance"], pinned["gates"][0]["passed"]) == (0.1, False)
    markdown = project.read("show", "latest", "--markdown").stdout
    assert markdown.startswith("## Gate failed: `shop`\n")
    assert '`"<b>@all\\u001b[2J"`' in markdown

    lenient = ("compare", "previous", "latest", "--tolerance", "0.25")
    assert project.read(*lenient, "--markdown").stdout.startswith("## Passed: `shop`\n")
    assert "Total cost is unknown" in project.read(*lenient, "--max-total-cost", "5", code=1).stdout
    project.read(*lenient, "--min-score", "exact_mach=0", code=2)
    case = project.read("compare", "previous", "latest", "--case", "c3").stdout
    assert 'look_up {"order": "A"}' in case and 'look_up {"order": "B"}' in case


def test_an_unfinished_run_has_no_verdict_and_a_misspelt_score_never_passes(project):
    project.write("shop.py", EVAL.replace("task=agent", "task=agent, scores=[lambda output: {'kind': 1}]"))
    project.write("policy.py", "ORDER = 'A'")
    run = project.start("run", "shop.py", "--min-score", "kind=1", "--min-score", "knid=1", "--json")
    run.wait_until(project.calls, "a trial started")

    assert project.read_json("compare", "latest", "latest", code=3)["verdict"] == "error"

    project.open_gate()
    run.wait().expect(2)
    assert [gate["passed"] for gate in strict_json(run.stdout)["gates"]] == [True, False]
    assert "'knid', which is not a score" in run.stderr
    assert "must be" not in run.stderr


def test_a_registry_that_is_down_is_no_verdict(project, monkeypatch):
    patience = registry.patience
    monkeypatch.setattr(registry, "patience", lambda seconds: patience(0))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        project.env["EVALFLEET_REGISTRY_URL"] = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        down = project.read("compare", "previous", "latest", "--json", code=3)
    assert (down.stdout, "Cannot reach the registry" in down.stderr) == ("", True)
