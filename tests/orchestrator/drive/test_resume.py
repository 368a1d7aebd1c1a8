"""An interrupted run goes on from where it was, and ends as if nothing had happened."""

import signal
from collections import Counter

import pytest

EVAL = """
    import probe
    from evalfleet import Eval, tool

    @tool
    def double(number):
        return 2 * number

    def agent(number, case):
        probe.log([case.id, case.trial])
        if number >= 6:
            probe.wait_at()
        return double(number) + (number % 4 == case.trial)

    cases = [{"id": f"c{number}", "input": number, "expected": 2 * number} for number in range(10)]
    doubling = Eval("doubling", data=cases, task=agent, trials=2)
"""
TRIALS = [(f"c{number}", trial) for number in range(10) for trial in range(2)]
BEFORE_THE_GATE = TRIALS[:12]


def start_and_reach_the_gate(project):
    project.write("doubling.py", EVAL)
    run = project.start("run", "doubling.py", "--concurrency", 4)
    # With all four slots at the gate, every earlier trial has been committed.
    run.wait_until(lambda: len(project.calls()) == 16, "four trials waited at the gate")
    return run


def trials(results):
    return [(result["case_id"], result["trial"]) for result in results]


def without_times(summary):
    return {key: summary[key] for key in ("outcomes", "scores", "stats", "usage")}


@pytest.mark.drill
def test_kill_9_twice_and_an_edit_then_resume_matches_an_unbroken_run(project):
    run = start_and_reach_the_gate(project)
    run.kill()
    halfway = project.read_json("show", "latest")
    committed = project.export()
    assert (halfway["status"], halfway["progress"]) == ("running", {"done": 12, "total": 20})
    assert trials(committed) == BEFORE_THE_GATE

    project.write("doubling.py", EVAL.replace("2 * number", "3 * number", 1))
    second = project.start("resume", halfway["experiment_id"])
    second.wait_until(lambda: len(project.calls()) == 20, "the four trials waited at the gate again")
    second.kill()
    assert "pinned" in second.stderr

    project.open_gate()
    resumed = project.json("resume", halfway["experiment_id"])

    assert (resumed["experiment_id"], resumed["status"]) == (halfway["experiment_id"], "completed")
    results = project.export()
    assert trials(results) == TRIALS
    assert results[:12] == committed
    runs = Counter(map(tuple, project.calls()))
    assert [runs[trial] for trial in TRIALS] == [1] * 12 + [3] * 4 + [1] * 4

    assert project.json("resume", "latest")["summary"] == resumed["summary"]
    assert len(project.calls()) == runs.total(), "Resuming a completed experiment ran the agent."

    project.write("doubling.py", EVAL)
    unbroken = project.json("run", "doubling.py")
    assert without_times(resumed["summary"]) == without_times(unbroken["summary"])
    assert resumed["summary"]["stats"]["exact_match"]["value"] == pytest.approx(14 / 20)


@pytest.mark.parametrize("cause", ["Ctrl-C", "SIGTERM"])
def test_an_interrupt_pauses_and_prints_how_to_resume(project, cause):
    run = start_and_reach_the_gate(project)
    if cause == "SIGTERM":
        run.signal(signal.SIGTERM)
    else:
        run.interrupt()
    interrupted = run.wait().expect(3)

    paused = project.read_json("show", "latest")
    assert paused["status"] == "running"
    assert paused["paused"] == f"Interrupted with {cause}."
    assert paused["summary"]["outcomes"] == {"ok": 12}, "An interrupted trial was charged to the agent."
    assert "Traceback" not in interrupted.output
    reference = interrupted.output.split("evalfleet resume ")[1].split()[0]
    assert paused["experiment_id"].startswith(reference)

    project.open_gate()
    project.write("doubling.py", "raise RuntimeError('edited since the start')")
    resumed = project.json("resume", reference)

    assert (resumed["status"], resumed.get("paused")) == ("completed", None)
    assert resumed["summary"]["outcomes"] == {"ok": 20}
    runs = Counter(map(tuple, project.calls()))
    assert [runs[trial] for trial in BEFORE_THE_GATE] == [1] * 12
    assert not run.family()
