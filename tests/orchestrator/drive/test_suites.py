"""A suite runs, stops and goes on as one, in real processes."""

from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.support.receiver import Receiver

EVAL = """
    import probe
    from evalfleet import Eval, record_usage

    def agent(number, case):
        probe.log(["NAME", case.config["model"], case.id])
        record_usage("m", input_tokens=1, output_tokens=1, cost_usd=1)
        if ("NAME", case.config["model"], number) >= tuple(case.config["gate"]):
            probe.wait_at()
        return number

    cases = [{"id": f"c{number}", "input": number, "expected": number} for number in range(6)]
    ev = Eval("NAME", data=cases, task=agent, config={"model": "", "gate": ["z"]})
"""
MODELS = "m1", "m2", "m3"
CASES = [f"c{number}" for number in range(6)]


def write(project, names):
    project.write("pyproject.toml", "")
    for name in names:
        project.write(f"evals/{name}_eval.py", EVAL.replace("NAME", name))


def states(suite):
    return [(one["status"], one["progress"]["done"], one["paused"]) for one in suite["experiments"]]


def check_whole_night(project, suite, receiver):
    assert (suite["status"], suite["verdict"]["result"]) == ("completed", "pass")
    arms = [(one["name"], one["config"]["model"], one["status"]) for one in suite["experiments"]]
    assert arms == [(name, model, "completed") for name in "abcde" for model in MODELS]
    assert {one["suite_id"] for one in suite["experiments"]} == {suite["suite_id"]}
    results = [(one["experiment_id"], one["case_id"]) for one in project.export(suite["suite_id"])]
    assert results == [(one["experiment_id"], case) for one in suite["experiments"] for case in CASES]
    # Only the trials that were running at the kill ran twice.
    assert Counter(Counter(map(tuple, project.calls())).values()) == {1: 86, 2: 4}
    receiver.wait_for(1)
    [message] = receiver.messages
    assert (message["event"], message["suite_id"]) == ("suite.ended", suite["suite_id"])
    assert message["verdict"] == suite["verdict"]
    assert [one["arm"] for one in message["experiments"]] == [{"model": model} for model in MODELS] * 5


NIGHT = "run", "evals", "--sweep", "model=m1,m2,m3", "--set", 'gate=["c","m2",4]', "--concurrency", 4


def reach_the_gate(project, process):
    """Wait until 46 trials are done, and the next four, of two experiments, hold all the slots."""
    process.wait_until(lambda: len(project.calls()) == 50, "four trials waited at the gate")
    halfway = project.read_json("show", "latest")
    assert [done for _, done, _ in states(halfway)] == [6] * 7 + [4] + [0] * 7
    assert halfway["verdict"] is None
    return halfway["suite_id"]


@pytest.mark.drill
def test_five_evals_by_three_models_are_killed_halfway_and_resumed(project):
    write(project, "abcde")
    with Receiver() as receiver:
        hook = {"EVALFLEET_WEBHOOK_URL": receiver.url}
        run = project.start(*NIGHT, env=hook)
        suite_id = reach_the_gate(project, run)

        def runners():
            commands = []
            for process in run.family():
                with suppress(psutil.NoSuchProcess):
                    commands.append(" ".join(process.cmdline()))
            return sum("runner_process" in command for command in commands)

        # Nine have had one. Two have trials, and two more may be idle.
        run.wait_until(lambda: runners() <= 4, "the finished experiments' runners stopped", timeout_s=10)
        run.kill()
        assert run.stderr.startswith(
            f"Running a suite of 15 experiments (5 evals by 3 arms): 90 trials ({suite_id})"
        )
        project.open_gate()
        project.write("evals/e_eval.py", "This edit comes too late.")

        check_whole_night(project, project.json("resume", suite_id[:12], env=hook), receiver)


@pytest.mark.drill
@pytest.mark.parametrize("lease_s", [3])
@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_on_a_fleet_they_outlive_the_orchestrator_and_the_workers(project, fleet):
    write(project, "abcde")
    with Receiver() as receiver:
        fleet.registry.env["EVALFLEET_WEBHOOK_URL"] = receiver.url
        fleet.registry.restart()
        first = [fleet.add_orchestrator(), fleet.add_worker(concurrency=3), fleet.add_worker(concurrency=3)]
        submitted = project.run(*NIGHT, "--detach").stdout
        first[0].wait_until(lambda: len(project.calls()) == 50, "four trials waited at the gate")
        for process in first:
            process.kill()
        halfway = project.read_json("show", "latest")
        assert (submitted, len(project.calls())) == (f"{halfway['suite_id']}\n", 50)
        assert sum(done for _, done, _ in states(halfway)) == 46
        project.open_gate()
        fleet.add_worker(concurrency=8)
        fleet.add_orchestrator(name="second")  # It drives beside the command.

        check_whole_night(project, project.json("resume", halfway["suite_id"]), receiver)


def test_ctrl_c_pauses_it_all_and_one_cap_covers_it_all(project):
    write(project, "ab")
    run = project.start("run", "evals", "--set", 'gate=["a","",3]', "--concurrency", 1)
    run.wait_until(lambda: len(project.calls()) == 4, "a trial waited at the gate")
    run.interrupt()
    stopped = run.wait().expect(3)
    suite = project.read_json("show", "latest")
    assert states(suite) == [("running", done, "Interrupted with Ctrl-C.") for done in (3, 0)]
    assert f"evalfleet resume {suite['suite_id']}" in stopped.output
    assert "has not ended" in project.read("accept", "latest", code=2).stderr
    assert "has not ended" in project.read("delete", "latest", "--yes", code=2).stderr
    project.open_gate()

    capped = project.json("resume", "latest", "--max-cost", 9, code=3)

    spent = project.read_json("show", suite["experiments"][0]["experiment_id"])["summary"].get(
        "superseded_usage"
    )
    left = 9 - 6 - (spent["cost_usd"] if spent else 0)
    assert states(capped) == [("completed", 6, None), ("running", left, "The cost has reached --max-cost 9.")]

    cancelled = project.read_json("cancel", "latest")
    assert [one["status"] for one in (cancelled, *cancelled["experiments"])] == [
        "failed",
        "completed",
        "failed",
    ]
    accepted = project.read("accept", suite["suite_id"])
    assert ("baseline of a." in accepted.stdout, "b failed" in accepted.stderr) == (True, True)
    assert "is a suite" in project.read("trace", suite["suite_id"], "c0", code=2).stderr


def test_one_evals_failure_stops_no_other_and_its_retry_stands_apart(project):
    write(project, "b")
    project.write(
        "evals/a_eval.py",
        """
        import os
        from evalfleet import Eval

        def agent(number):
            return int(os.environ["MENDED"])

        broken = Eval("a", data=[{"input": number, "expected": 1} for number in range(40)], task=agent)
        """,
    )
    ran = project.run("run", "evals", "--json", code=3)

    suite, (broken, sound) = ran.json, ran.json["experiments"]
    assert [one["status"] for one in (suite, broken, sound)] == ["failed", "failed", "completed"]
    assert (suite["verdict"]["result"], suite["verdict"]["failing"]) == ("error", [broken["experiment_id"]])
    assert "b: 6/6 trials (100%), 0 errors, exact_match 1.000, pass\n" in ran.stderr

    assert "takes one experiment" in project.run("retry", "latest", code=2).stderr
    retried = project.json("retry", broken["experiment_id"], env={"MENDED": 1})
    assert (retried["status"], retried["suite_id"]) == ("completed", None)
    project.read("delete", broken["experiment_id"], "--yes")
    assert project.read_json("show", suite["suite_id"])["verdict"] == suite["verdict"]
    project.read("delete", suite["suite_id"], "--yes")
    assert [one["experiment_id"] for one in project.read_json("list")] == [retried["experiment_id"]]
    assert "No suite matches" in project.read("show", suite["suite_id"], code=2).stderr


def test_each_arms_baseline_is_rescored_within_the_suite(project):
    source = """
        from evalfleet import Eval

        def near(output, expected):
            return abs(output - expected) < 1

        def agent(number, case):
            return number + case.config["off"]

        ev = Eval("a", data=[{"input": n, "expected": n} for n in range(3)], task=agent, scores=[near])
    """
    night = "run", "a.py", "--sweep", "off=0,1", "--baseline", "previous"
    project.write("a.py", source)
    first = project.json(*night)
    project.write("a.py", source.replace("< 1", "< 2"))

    second = project.json(*night)

    baselines = [project.read_json("show", one["verdict"]["baseline"]) for one in second["experiments"]]
    sources = [one["plan"]["source"]["experiment_id"] for one in baselines]
    assert sources == [one["experiment_id"] for one in first["experiments"]]
    assert [one["plan"]["sweep_keys"] for one in baselines] == [["off"]] * 2
    assert [one["plan"]["gates"]["alarm_share"] for one in second["experiments"]] == [0.5, 0.5]
