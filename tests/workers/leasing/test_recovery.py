"""A standing fleet on Redis and PostgreSQL finishes its experiments unaided, whatever is killed."""

import os
import signal
import time
from collections import Counter

import psycopg
import pytest

from evalfleet_core.model.working import MAX_ATTEMPTS

pytestmark = pytest.mark.parametrize("fleet", ["postgres"], indirect=True)

GATED = """
    import probe
    from evalfleet import Eval

    def agent(name):
        probe.log(name)
        probe.wait_at(name)
        if name == "raises":
            raise KeyError(name)
        return name

    def judge(output):
        if output == "confusing":
            raise RuntimeError("the judge is down")
        return output != "wrong"

    gated = Eval("gated", data=[{"id": name, "input": name} for name in NAMES], task=agent, scores=[judge])
"""


@pytest.fixture
def lease_s():
    return 4


def start(project, *names):
    """Each case waits at a gate of its own name."""
    project.write("gated.py", GATED.replace("NAMES", repr(names)))
    return project.start("run", "gated.py", "--json")


def open_gates(project, *names):
    for name in names:
        project.open_gate(name)


def await_calls(run, project, count):
    run.wait_until(lambda: len(project.calls()) >= count, f"the agent was called {count} times")


def attempts(project):
    return {case_id: result["attempts"] for case_id, result in project.results().items()}


@pytest.fixture
def store(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


@pytest.mark.drill
def test_a_dead_workers_trials_restart_elsewhere_until_they_are_lost(project, fleet, store):
    """Meanwhile a live worker's trial outlasts its lease, and is delivered again."""
    doomed = fleet.add_worker(concurrency=2)
    run = start(project, "wrong", "unlucky", "raises", "confusing", "right")
    await_calls(run, project, 2)
    assert sorted(project.calls()) == ["unlucky", "wrong"]
    tasks = fleet.redis.queued()
    assert len(tasks) >= 3
    survivor = fleet.add_worker(concurrency=8)
    await_calls(run, project, 5)
    store.execute("UPDATE leases SET attempt = %s WHERE case_id = 'unlucky'", [MAX_ATTEMPTS])

    family = doomed.family()
    os.killpg(doomed.pid, signal.SIGKILL)
    await_calls(run, project, 6)
    assert len(family) > 1 and not doomed.family(), "A runner outlived its worker."

    for queue, task in tasks:
        fleet.redis.client().lpush(queue, task)
    survivor.wait_until(lambda: not fleet.redis.queued(), "the queue was empty")
    open_gates(project, "wrong", "raises", "confusing", "right")
    summary = run.wait().expect(1).json["summary"]

    assert Counter(project.calls()) == {"wrong": 2, "unlucky": 1, "raises": 1, "confusing": 1, "right": 1}
    assert attempts(project) == {"wrong": 2, "unlucky": MAX_ATTEMPTS, "raises": 1, "confusing": 1, "right": 1}
    assert summary["outcomes"] == {"ok": 3, "error": 1, "lost": 1}
    stats = summary["stats"]["judge"]
    assert [stats[count] for count in ("scored", "failed", "lost", "scorer_errors")] == [2, 1, 1, 1]
    assert stats["value"] == pytest.approx(1 / 3), "Only the agent's own failures count against it."
    assert [span["status"] for span in project.read_json("trace", "latest", "unlucky")["spans"]] == ["error"]


@pytest.mark.drill
def test_redis_restarts_empty_twice_and_then_the_registry_is_away_for_longer_than_a_lease(
    project, fleet, lease_s
):
    worker = fleet.add_worker(concurrency=2)
    run = start(project, *"abcde")
    await_calls(run, project, 2)

    # Every slot ends while Redis is away, and must be usable afterwards.
    fleet.redis.kill()
    open_gates(project, "a", "b")
    worker.wait_until(lambda: "Cannot reach the broker" in worker.stderr, "it missed the broker")
    fleet.redis.start()
    fleet.redis.restart()
    await_calls(run, project, 4)

    fleet.registry.kill()
    finishes_meanwhile = project.calls()[2]
    open_gates(project, finishes_meanwhile)
    time.sleep(lease_s + 1)
    assert len(project.calls()) == 4
    fleet.registry.start()
    await_calls(run, project, 5)
    open_gates(project, *"cde")

    assert run.wait().expect(0).json["summary"]["outcomes"] == {"ok": 5}
    assert sorted(project.calls()) == list("abcde")
    assert attempts(project) == dict.fromkeys("abcde", 1)
    assert worker.running
    assert "The registry is back" in run.stderr
    assert "Traceback" not in run.stderr + worker.stderr


def test_sigterm_drains_a_worker_and_hands_the_rest_back_at_no_cost(project, fleet):
    leaving = fleet.add_worker("--grace-s", 3, concurrency=2)
    run = start(project, "quick", "slow", "waiting")
    await_calls(run, project, 2)

    leaving.signal(signal.SIGTERM)
    leaving.wait_until(lambda: "Stopping" in leaving.stderr, "it began to drain")
    open_gates(project, "quick", "waiting")
    assert "Traceback" not in leaving.wait().expect(0).stderr
    assert not leaving.family()
    assert sorted(project.calls()) == ["quick", "slow"]

    open_gates(project, "slow")
    fleet.add_worker()
    run.wait().expect(0)
    assert Counter(project.calls()) == {"quick": 1, "slow": 2, "waiting": 1}
    assert attempts(project) == {"quick": 1, "slow": 1, "waiting": 1}


@pytest.mark.drill
def test_sigterm_ends_a_worker_that_cannot_reach_the_registry(project, fleet):
    worker = fleet.add_worker("--grace-s", 0, concurrency=1)
    run = start(project, "first", "second")
    await_calls(run, project, 1)
    fleet.registry.kill()
    waiting = len(fleet.redis.queued())
    open_gates(project, "first")
    worker.wait_until(lambda: len(fleet.redis.queued()) < waiting, "it was claiming the second trial")

    worker.signal(signal.SIGTERM)

    assert "Traceback" not in worker.wait(60).expect(0).stderr
    assert not worker.family()


@pytest.mark.drill
def test_everything_is_killed_between_the_last_commit_and_the_finalizer(project, fleet, store):
    worker = fleet.add_worker()
    run = start(project, "a", "b")
    await_calls(run, project, 2)
    fleet.redis.freeze()
    open_gates(project, "a", "b")
    launched = "SELECT done = total AND finalizer_expires_at > 0 FROM experiments"
    run.wait_until(lambda: store.execute(launched).fetchone()[0], "the finalizer was being launched")
    for process in (run, worker, fleet.redis, fleet.registry):
        process.kill()
    assert store.execute("SELECT status FROM experiments").fetchall() == [("running",)]

    for process in (fleet.redis, worker, fleet.registry):
        process.start()
    resumed = project.json("resume", "latest")

    assert (resumed["status"], resumed["summary"]["outcomes"]) == ("completed", {"ok": 2})
    assert project.json("resume", "latest") == resumed
    assert sorted(project.calls()) == ["a", "b"]
