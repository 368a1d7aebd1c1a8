"""`evalfleet init` writes an eval that runs, and never overwrites."""

import shlex


def test_its_advice_can_be_followed(project):
    advice = project.read("init", "my evals/first").stdout
    run, trace = (shlex.split(line)[1:] for line in advice.splitlines() if line.startswith("  evalfleet "))

    summary = project.json(*run)["summary"]

    assert summary["outcomes"] == {"ok": 3}
    assert [stats["value"] for stats in summary["stats"].values()] == [1, 1, 1]
    assert "issue_refund" in project.read(*trace).stdout


def test_it_writes_nothing_if_a_file_is_in_the_way(project):
    mine = project.write("starter_cases.jsonl", "mine")

    assert "starter_cases.jsonl exists" in project.read("init", code=2).stderr
    assert "Cannot write" in project.read("init", "starter_cases.jsonl/inner", code=2).stderr

    assert mine.read_text() == "mine"
    assert not (project.root / "starter_eval.py").exists()
