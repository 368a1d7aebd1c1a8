"""An experiment whose evidence does not read back fails, and names the cases."""

import sqlite3
from contextlib import closing

import pytest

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
SPAN = """
    WHERE json_extract(body, '$.name') = ?
    AND trace_id IN (SELECT trace_id FROM results WHERE case_id IN ('apple', 'cedar'))
"""
DELETE = "DELETE FROM spans"
MISCITE = """UPDATE spans SET body = json_set(body, '$.attributes."atlan.score.scorer_version"', 99)"""


@pytest.mark.parametrize(
    ("damage", "span", "cause"),
    [(DELETE, "lookup", "span"), (DELETE, "eval.case", "root"), (MISCITE, "score.exact_match", "version")],
    ids=["tool span deleted", "root span deleted", "wrong scorer version"],
)
def test_damaged_evidence_fails_the_experiment(project, damage, span, cause):
    project.write("echo.py", EVAL)
    run = project.start("run", "echo.py", "--concurrency", 1)
    run.wait_until(lambda: "last" in project.calls(), "the other trials were committed")
    with closing(sqlite3.connect(project.database, timeout=30)) as store, store:
        assert store.execute(damage + SPAN, [span]).rowcount == 2
    project.open_gate()

    report = run.wait().expect(3).output
    assert "apple" in report and "cedar" in report and "birch" not in report

    # Resuming gives no second chance: a failed experiment is frozen.
    failed = project.json("resume", "latest", code=3)
    assert failed["status"] == "failed"
    assert failed["failure"]["case_ids"] == ["apple", "cedar"]
    assert cause in failed["failure"]["reason"]
    assert len(project.calls()) == 4
