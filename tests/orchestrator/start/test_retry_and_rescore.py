"""`retry` and `rescore`, judged by the call logs of the agent and the scorers."""

import sqlite3
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from tests.support import Project, wait_until

EVAL = """
import os

import probe
from evalfleet import Eval, Score, record_usage, tool


def mended():
    return os.path.exists(os.path.join(probe.FOLDER, "mended.open"))


@tool
def look_up(key):
    return {"found": key}


def agent(text):
    probe.log(text)
    look_up(text)
    record_usage("agent-model", input_tokens=10, output_tokens=2, cost_usd=0.5)
    if text == "raises" and not mended():
        raise ValueError("not yet")
    return {"pair": range(2), "huge": "x" * 8_100_000}.get(text, text)


def judge(input):
    probe.log(input, "judge")
    record_usage("judge-model", input_tokens=5, output_tokens=1, cost_usd=0.25)
    return {"tone": Score(0.5, comment="fair"), "facts": 1}


def shaky(input, output):
    probe.log(input, "shaky")
    if input in ("unscored", "pair") and not mended():
        raise ConnectionError("away")
    return output == input


names = os.environ.get("CASES", "fine raises unscored pair huge").split()
Cases = [{"id": name, "input": name} for name in names]
ev = Eval("nightly", data=Cases, task=agent, scores=[judge, shaky], config={"model": "a"})

if __name__ == "__main__":
    ev.run()
"""

NEW_SCORERS = """
import probe
from evalfleet import Eval


def echoes(input, output):
    if isinstance(output, list):
        output.clear()
    return output == input


def looked_up(input, tool_calls, usage):
    probe.log(input, "rescored")
    if input == "slow":
        probe.wait_at()
    return tool_calls[0]["result"] == {"found": input} and usage["input_tokens"] == 10


def gave_up(error):
    return error is not None


ev = Eval("nightly", data="absent.jsonl", task=probe.log, scores=[echoes, looked_up, gave_up], trials=3)
"""


def write_evals(project):
    project.write("nightly.py", EVAL)
    project.write("new.py", NEW_SCORERS)


def logs(project):
    return {name: Counter(project.calls(name)) for name in ("calls", "judge", "shaky")}


def new_calls(project, before):
    return {name: sorted((calls - before[name]).elements()) for name, calls in logs(project).items()}


def spans_of(project, experiment, case_id):
    spans = project.read_json("trace", experiment["experiment_id"], case_id)["spans"]
    assert {span["attributes"]["atlan.eval.experiment_id"] for span in spans} == {experiment["experiment_id"]}
    by_name = {span["name"]: span for span in spans}
    assert {span["parent_span_id"] for span in spans} <= {None, *(span["span_id"] for span in spans)}
    return by_name, Counter(span["name"] for span in spans)


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("night")) as project:
        write_evals(project)
        source = project.json("run", "nightly.py", code=1)
        project.open_gate("mended")
        project.write("nightly.py", "raise SystemExit('The pinned code should run.')")
        yield SimpleNamespace(
            project=project, source=source, id=source["experiment_id"], results=project.results()
        )


def test_retry_runs_only_what_failed(night):
    project, before = night.project, logs(night.project)
    retried = project.json("retry", night.id, "--max-errors", "1")
    assert new_calls(project, before) == {
        "calls": ["raises"],
        "judge": ["raises"],
        "shaky": ["raises", "unscored"],
    }
    assert retried["plan"]["source"]["experiment_id"] == night.id
    assert (retried["scorers"], retried["config"]) == (night.source["scorers"], night.source["config"])
    assert retried["summary"]["outcomes"] == {"ok": 5}
    assert retried["summary"]["stats"]["tone"]["scored"] == 5
    results = project.results()
    assert [results[name] == night.results[name] for name in ("fine", "huge")] == [True, True]
    assert results["unscored"]["scores"] == {"tone": 0.5, "facts": 1, "shaky": 1}
    assert results["unscored"]["scorer_usage"]["cost_usd"] == 0.25
    assert "--as-stored" in results["pair"]["scorer_errors"]["shaky"]
    spans, counts = spans_of(project, retried, "unscored")
    assert [counts[name] for name in ("eval.task", "scorer.judge", "scorer.shaky", "score.tone")] == [1] * 4
    assert spans["scorer.shaky"]["status"] == "ok"
    assert "eval.task" in spans_of(project, retried, "fine")[0]

    before = logs(project)
    report = project.run("retry", "latest", "--as-stored").stdout
    assert f"a retry of {retried['experiment_id']}" in report
    assert "Nothing to retry" in project.run("retry", "latest").stderr
    assert new_calls(project, before) == {"calls": [], "judge": [], "shaky": ["pair"]}


def test_rescore_calls_no_agent(night):
    project, before = night.project, logs(night.project)
    rescored = project.json("rescore", night.id, "new.py", "--as-stored", code=1)
    assert (rescored["plan"]["source"]["command"], rescored["config"]) == ("rescore", {"model": "a"})
    results = project.results()
    kept = ("outcome", "output", "tool_calls", "usage", "duration_s", "error", "traceback", "truncated")
    assert [key for name in results for key in kept if results[name][key] != night.results[name][key]] == []
    assert {name: result["scores"] for name, result in results.items()} == {
        "fine": {"echoes": 1, "looked_up": 1, "gave_up": 0},
        "unscored": {"echoes": 1, "looked_up": 1, "gave_up": 0},
        "pair": {"echoes": 0, "looked_up": 1, "gave_up": 0},
        "huge": {"looked_up": 1, "gave_up": 0},
        "raises": {"gave_up": 1},
    }
    assert "truncated" in results["huge"]["scorer_errors"]["echoes"]
    assert "scorer_usage" not in results["fine"]
    spans, _ = spans_of(project, rescored, "fine")
    earlier, _ = spans_of(project, night.source, "fine")
    assert "scorer.judge" not in spans
    assert not any("judge-model" in name for name in spans)
    for name in ("eval.case", "eval.queue", "eval.task"):
        assert [spans[name][key] for key in ("start_ns", "end_ns")] == [
            earlier[name][key] for key in ("start_ns", "end_ns")
        ]
    # The agent that a rescore pins is not the one that gave the outputs.
    assert project.json("retry", "latest", code=1)["summary"]["outcomes"] == {"ok": 4, "error": 1}
    assert new_calls(project, before) == {"calls": [], "judge": [], "shaky": []}
    assert project.results(night.id) == night.results


@pytest.mark.drill
def test_an_in_process_experiment_is_rescored_even_when_pruned(project):
    write_evals(project)
    project.python("nightly.py", env={"CASES": "raises slow"})
    assert "Eval.run()" in project.run("retry", "latest", code=2).stderr
    with closing(sqlite3.connect(project.database)) as database, database:
        database.execute("UPDATE experiments SET pruned_at = 1")
        database.execute("DELETE FROM traces")
    killed = project.start("rescore", "latest", "new.py", "--max-errors", "1")
    wait_until(lambda: project.calls("rescored"))
    killed.kill()
    assert "has not ended" in project.run("retry", "latest", code=2).stderr
    project.open_gate()
    rescored = project.json("resume", "latest")
    assert rescored["summary"]["scores"]["looked_up"] == {"mean": 1, "count": 1}
    root = spans_of(project, rescored, "slow")[0]["eval.case"]
    assert root["attributes"]["atlan.eval.evidence_complete"] is False
    assert sorted(project.calls()) == ["raises", "slow"]


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_both_run_on_the_fleet(project, fleet):
    write_evals(project)
    fleet.add_worker(env={"CASES": "fine"})
    project.run("run", "nightly.py", "--trials", "2", code=1, env={"CASES": "fine raises unscored"})
    project.open_gate("mended")
    before = logs(project)
    experiment_id = project.run("retry", "latest", "--detach").stdout.strip()
    assert project.json("resume", experiment_id)["summary"]["outcomes"] == {"ok": 6}
    rescored = project.json("rescore", experiment_id, "new.py", "--concurrency", "2")
    assert rescored["summary"]["scores"]["echoes"] == {"mean": 1, "count": 6}
    assert new_calls(project, before) == {
        "calls": ["raises"] * 2,
        "judge": ["raises"] * 2,
        "shaky": ["raises"] * 2 + ["unscored"] * 2,
    }
    for made in (experiment_id, rescored["experiment_id"]):
        url, key = f"{fleet.registry.url}/eval/v1/experiments/{made}/traces", f"Bearer {fleet.api_key}"
        assert len(httpx.get(url, headers={"Authorization": key}, trust_env=False).json()["items"]) == 6
