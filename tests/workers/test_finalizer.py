"""An experiment whose evidence does not read back fails, and names the cases."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.stored import whole_traces

EVAL = """
    import probe
    from evalfleet import Eval, tool

    @tool
    def lookup(name):
        return name

    def agent(name):
        probe.log(name)
        if name == "last":
            probe.wait_at()
        return lookup(name)

    cases = [{"id": name, "input": name, "expected": name} for name in ("apple", "birch", "cedar", "last")]
    echo = Eval("echo", data=cases, task=agent, verify_timeout_s=0.5)
"""
TRACE_IDS = "SELECT trace_id FROM results WHERE case_id IN ('apple', 'cedar')"


def delete(spans, span):
    spans.remove(span)


def miscite(spans, span):
    span["attributes"]["atlan.score.scorer_version"] = 99


@pytest.mark.drill
@pytest.mark.parametrize(
    ("damage", "name", "cause"),
    [(delete, "lookup", "span"), (delete, "eval.case", "root"), (miscite, "score.exact_match", "version")],
    ids=["tool span deleted", "root span deleted", "wrong scorer version"],
)
def test_damaged_evidence_fails_the_experiment(project, damage, name, cause):
    project.write("echo.py", EVAL)
    run = project.start("run", "echo.py", "--concurrency", 1)
    run.wait_until(lambda: "last" in project.calls(), "the other trials were committed")
    with closing(sqlite3.connect(project.database, timeout=30)) as store, store:
        for (trace_id,) in store.execute(TRACE_IDS).fetchall():
            spans = whole_traces(f"sqlite:///{project.database}")[trace_id]
            damage(spans, next(span for span in spans if span["name"] == name))
            store.execute("UPDATE traces SET spans = ? WHERE trace_id = ?", [json.dumps(spans), trace_id])
    project.open_gate()

    report = run.wait().expect(3).output
    assert "apple" in report and "cedar" in report and "birch" not in report

    # Resuming gives no second chance: a failed experiment is frozen.
    failed = project.json("resume", "latest", code=3)
    assert failed["status"] == "failed"
    assert failed["failure"]["case_ids"] == ["apple", "cedar"]
    assert cause in failed["failure"]["reason"]
    assert len(project.calls()) == 4
