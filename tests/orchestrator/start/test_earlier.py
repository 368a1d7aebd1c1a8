"""`run --failing` and `--regressed` select the cases that went wrong in an earlier run."""

import pytest

from evalfleet_core.analysis.scores import ScoreSpec, is_failing
from evalfleet_core.model.scale import Scale
from evalfleet_core.model.selection import Candidate, NothingSelected, choose

EVAL = """
    from evalfleet import Eval

    def answer(input, case):
        if input in case.config["raises"] and case.trial == 1:
            raise ValueError("no such order")
        return "?" if input in case.config["wrong"] else input

    config = {"raises": "", "wrong": ""}
    letters = Eval("letters", SOURCE, task=answer, trials=2, config=config)
"""


@pytest.mark.parametrize("source", ["data='cases.jsonl'", "dataset='letters'"])
def test_the_next_try_runs_what_failed_or_regressed(project, source):
    cases = project.write_jsonl(
        "cases.jsonl", [{"id": one, "input": one, "expected": one} for one in "abcdef"]
    )
    project.write("eval.py", EVAL.replace("SOURCE", source))
    if "dataset" in source:
        project.read("dataset", "push", cases, "--name", "letters")

    def run(*flags, code=0):
        made = project.json("run", "eval.py", *flags, code=code)
        rows = project.export(made["experiment_id"])[::2]
        return made["experiment_id"], "".join(row["input"] for row in rows)

    first, _ = run("--set", "wrong=a")
    second, _ = run("--set", "wrong=ae", "--set", "raises=c", code=1)

    assert run("--regressed", "latest")[1] == "ce"
    assert f"regressed in {second}" in project.read("show", "latest").stdout
    clean, ran = run("--failing", second, "--limit", 2, "--baseline", "previous")
    assert ran == "ac"
    if "dataset" not in source:
        assert "has no failing case" in project.run("run", "eval.py", "--failing", clean, code=2).stderr
        assert "has no baseline" in project.run("run", "eval.py", "--regressed", first, code=2).stderr
        project.write_jsonl("cases.jsonl", [{"id": one, "input": one, "expected": one} for one in "abc"])
        assert "no longer has 1 failing case" in project.run("run", "eval.py", "--failing", second).stderr


def test_both_flags_are_refused(project):
    assert "not both" in project.read("run", "x.py", "--failing", "a", "--regressed", "a", code=2).stderr


def test_troubled_cases_are_found_before_the_sample_and_within_the_tags():
    candidates = [Candidate(f"record_{n}", str(n), ["odd"] if n % 2 else [], n) for n in range(20)]
    selection = {"failing": ["experiment_1"], "tags": ["odd"]}
    assert list(choose(candidates, selection | {"sample": 2}, {"2", "3", "record_17", "gone"})) == [3, 17]
    with pytest.raises(NothingSelected, match="No failing case of experiment_1 is selected by --tag"):
        list(choose(candidates, selection, {"2"}))


@pytest.mark.parametrize(
    ("trial", "failing"),
    [
        ({"scores": {"right": 1, "harm": 0, "steps": 40}}, False),
        ({"scores": {"right": None}}, False),
        ({"scores": {"right": 0.9}}, True),
        ({"scores": {"harm": 0.1}}, True),
        ({"scores": {"right": 1}, "outcome": "timeout"}, True),
        ({"scores": {}, "scorer_errors": {"right": "KeyError"}}, True),
    ],
)
def test_a_failing_trial_has_an_error_or_less_than_the_best_score(trial, failing):
    scales = {"right": Scale(), "harm": Scale("lower"), "steps": Scale("higher", 0, float("inf"))}
    scores = {name: ScoreSpec(name, scale) for name, scale in scales.items()}
    assert is_failing({"outcome": "ok", "scorer_errors": {}} | trial, scores) is failing
