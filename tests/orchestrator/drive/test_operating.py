"""A standing fleet, run by its commands: detaching, watching, sharing, pausing and cancelling."""

import json
import signal
import sys
from contextlib import closing

import pytest

from evalfleet_core.client.registry import Registry
from tests.support import Fleet, wait_until

EVALS = """
    import time
    import probe
    from evalfleet import Eval

    def cases(count):
        return [{"id": f"c{n}", "input": n, "expected": n} for n in range(count)]

    def gated(number):
        probe.log(number)
        probe.wait_at()
        return number

    def slow(number):
        probe.log("nightly", "order")
        probe.wait_at("nightly")
        time.sleep(0.25)
        return number

    def quick(number):
        probe.log("check", "order")
        return number

    def logged(number):
        probe.log(number)
        if number >= 100:
            probe.wait_at()
        return number

    held = Eval("held", data=cases(12), task=gated)
    nightly = Eval("nightly", data=cases(5000), task=slow)
    check = Eval("check", data=cases(20), task=quick)
    halves = Eval("halves", data=cases(300), task=logged)
"""


def client(fleet):
    return closing(Registry(fleet.registry.url, fleet.api_key))


def ended(registry, experiment_id):
    def look():
        experiment = registry.experiment(experiment_id)
        return experiment["status"] != "running" and experiment

    return wait_until(look, "the experiment to end", interval_s=0.2)


def done(registry, experiment_id):
    return registry.experiment(experiment_id, summary=False)["progress"]["done"]


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("standing")) as fleet:
        fleet.add_worker("--grace-s", "0.5", "--runner-memory-mb", "400", concurrency=4)
        fleet.add_orchestrator()
        yield fleet


@pytest.fixture
def registry(standing, project):
    """The client of a fleet with one orchestrator and four slots, which `project` then uses."""
    project.env |= standing.env
    project.write("evals.py", EVALS)
    with client(standing) as registry:
        wait_until(lambda: registry.status()["slots"], "the worker")
        yield registry
        for _, experiment_id in registry.fleet_experiments():
            registry.end(experiment_id, {"reason": "The test is over.", "case_ids": []})


def test_a_detached_run_is_watched_paused_and_resumed_on_its_pinned_code(project, registry):
    submitted = project.run("run", "evals.py:held", "--detach")
    experiment_id = submitted.stdout.strip()
    assert "No orchestrator" not in submitted.stderr
    assert "No workers" not in submitted.stderr
    wait_until(lambda: len(project.calls()) == 4, "every slot to be taken")

    status = project.read_json("status")
    totals = {name: status[name] for name in ("orchestrators", "slots", "slots_in_use", "waiting")}
    assert totals == {"orchestrators": 1, "slots": 4, "slots_in_use": 4, "waiting": 8}
    assert status["queued"] == 8
    assert [(one["experiment_id"], one["running"]) for one in status["experiments"]] == [(experiment_id, 4)]
    assert {trial["case_id"] for trial in status["slowest"]} == {f"c{n}" for n in project.calls()}

    paused = project.read_json("pause", "latest")
    assert (paused["status"], paused["paused"]) == ("running", "Stopped with `evalfleet pause`.")
    project.open_gate()
    wait_until(lambda: done(registry, experiment_id) == 4, "the running trials to finish")
    assert "paused: Stopped with" in project.read("status").stdout
    assert len(project.calls()) == 4

    project.write("evals.py", "raise SystemExit('edited')")
    resumed = project.run("resume", experiment_id, "--detach")
    assert "Using the pinned code" in resumed.stderr
    assert ended(registry, experiment_id)["summary"]["stats"]["exact_match"]["value"] == 1
    assert sorted(project.calls()) == list(range(12))
    assert "already completed" in project.read("cancel", experiment_id, code=2).stderr


def test_a_foreground_run_notices_a_pause_and_a_cancel(project, registry):
    run = project.start("run", "evals.py:nightly", "--json")
    run.wait_until(lambda: registry.status()["slots_in_use"], "a trial started")
    project.read("pause", "latest")
    project.open_gate("nightly")
    assert run.wait().expect(3).json["paused"]

    run = project.start("run", "evals.py:held")
    run.wait_until(lambda: len(project.calls()) == 4, "every slot was taken")
    cancelled = project.read_json("cancel", "latest")
    assert (cancelled["status"], cancelled["progress"]["done"]) == ("failed", 0)
    assert "Cancelled with `evalfleet cancel`." in run.wait().expect(3).stdout

    # The gate stays shut, so this gets a slot only if the cancelled trials were stopped.
    assert project.json("run", "evals.py:check")["summary"]["outcomes"] == {"ok": 20}
    assert len(project.calls()) == 4


def test_a_small_check_does_not_wait_behind_a_nightly_run(project, registry):
    def queued():
        return {one["name"]: one["queued"] for one in registry.status()["experiments"]}

    nightly = project.json("run", "evals.py:nightly", "--detach")
    assert (nightly["status"], nightly["summary"]["outcomes"]) == ("running", {})
    wait_until(lambda: len(project.calls("order")) == 4, "the nightly run to take every slot")
    backlog = queued()["nightly"]
    check = project.start("run", "evals.py:check", "--json")
    check.wait_until(lambda: queued().get("check"), "its first trials were queued")

    project.open_gate("nightly")

    assert check.wait().expect(0).json["summary"]["outcomes"] == {"ok": 20}
    assert project.calls("order").index("check") < backlog, "The check waited for what was queued before it."
    before = done(registry, nightly["experiment_id"])
    assert before < 2500
    wait_until(lambda: done(registry, nightly["experiment_id"]) > before + 4, "the nightly run to go on")


@pytest.mark.drill
def test_a_worker_caps_its_runners_memory(project, registry):
    project.write(
        "greedy.py",
        """
        import probe
        from evalfleet import Eval

        def agent(_):
            hoard = b"x" * 450_000_000
            probe.wait_at()

        greedy = Eval("greedy", data=[{"id": "big", "input": 1}], task=agent, scores=[])
        """,
    )
    assert "memory cap of 400 MB" in project.run("run", "greedy.py", code=1).stdout


def test_an_eval_that_no_worker_can_import_fails_with_the_import_error(project, registry, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "only_on_the_laptop.py").touch()
    project.write("evals.py", "    import only_on_the_laptop" + EVALS)

    report = project.json("run", "evals.py:check", code=3, env={"PYTHONPATH": installed})

    assert (report["status"], report["progress"]["done"]) == ("failed", 0)
    assert "No worker could load the eval" in report["failure"]["reason"]
    assert "No module named 'only_on_the_laptop'" in report["failure"]["reason"]


def test_a_worker_of_another_wire_version_is_refused(project, registry):
    newer = (
        "from evalfleet_core.model import working; working.WIRE_VERSION += 1\n"
        "from evalfleet_cli.main import main; main()"
    )

    refused = project.run("-c", newer, "worker", program=sys.executable, code=2)

    assert "Install the registry's release on the worker" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert len(registry.status()["workers"]) == 1


def test_an_orchestrator_with_the_wrong_key_says_so_and_exits(project, registry):
    refused = project.run("orchestrator", env={"EVALFLEET_API_KEY": "wrong"}, code=3)
    assert "refused the API key" in refused.stderr


@pytest.mark.drill
def test_either_of_two_orchestrators_finishes_a_run_through_outages(project, fleet):
    project.write("evals.py", EVALS)
    submitted = project.run("run", "evals.py:halves", "--detach")
    experiment_id = submitted.stdout.strip()
    assert "No orchestrator is running" in submitted.stderr
    assert "No workers are running" in submitted.stderr
    first = fleet.add_orchestrator(name="first")
    second = fleet.add_orchestrator("--log-format", "json", name="second")
    fleet.add_worker()

    with client(fleet) as registry:
        wait_until(lambda: done(registry, experiment_id) == 100, "the first hundred results")
        assert registry.status()["orchestrators"] == 2
        first.kill()
        fleet.registry.kill()
        second.wait_until(lambda: "Waiting for it" in second.stderr, "it missed the registry")
        fleet.redis.restart()
        fleet.registry.start()
        project.open_gate()
        assert ended(registry, experiment_id)["summary"]["outcomes"] == {"ok": 300}

    assert sorted(project.calls()) == list(range(300))
    second.wait_until(lambda: "Completed" in second.stderr, "it logged the end")
    second.signal(signal.SIGTERM)
    entries = [json.loads(line) for line in second.wait().expect(0).stderr.splitlines()]
    told = [entry["message"] for entry in entries if entry.get("experiment_id") == experiment_id]
    assert told[-1] == "halves, 300 of 300 trials done. Completed."


@pytest.mark.drill
def test_a_run_without_workers_says_so_while_it_waits(project, fleet):
    project.write("evals.py", EVALS)
    run = project.start("run", "evals.py:check", "--json")
    run.wait_until(lambda: "No workers are running" in run.stderr, "it said that it has no workers")
    fleet.add_worker()
    assert run.wait().expect(0).json["progress"] == {"done": 20, "total": 20}


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["run", "evals.py:check", "--detach"], "--detach needs a standing fleet"),
        (["orchestrator"], "needs EVALFLEET_BROKER_URL and EVALFLEET_REGISTRY_URL"),
        (["worker", "--grace-s", "nan"], "--grace-s must be 0 or more seconds"),
        (["pause", "latest"], "There are no experiments"),
    ],
)
def test_bad_usage_is_refused_and_stores_nothing(project, args, said):
    project.write("evals.py", EVALS)
    assert said in project.run(*args, code=2).stderr
    assert not project.database.exists()
