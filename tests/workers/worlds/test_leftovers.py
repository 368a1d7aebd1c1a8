"""No folder and no process outlives its trial, whatever is killed."""

import os
import signal
import sys

import pytest

from tests.support.processes import wait_until

pytestmark = [pytest.mark.drill, pytest.mark.skipif(sys.platform != "linux", reason="It takes /proc.")]


def runner_of(project, number):
    return wait_until(lambda: dict(project.calls()).get(number), "the trial to start")


def trials_files(project):
    return [path for path in project.temporary.glob("*/*") if path.is_dir()]


def test_200_rough_trials_leave_nothing_on_a_worker_that_goes_on(world, fleet):
    worker = fleet.add_worker(concurrency=16, env=world.env)
    running = world.start("run", "rough.py:many", "--json")
    os.kill(runner_of(world, 100), signal.SIGKILL)
    world.open_gate()
    summary = running.wait().json["summary"]

    assert summary["outcomes"] == {"ok": 176, "crashed": 4, "error": 10, "timeout": 10}
    assert (summary["stats"]["left_a_file"]["scored"], summary["scores"]["left_a_file"]["mean"]) == (176, 1)
    assert (trials_files(world), world.sleepers()) == ([], [])
    worker.signal(signal.SIGTERM)
    worker.wait()
    assert world.leftovers() == []


def test_a_worker_clears_what_a_killed_one_left_and_nothing_of_a_live_ones(world, fleet):
    killed = fleet.add_worker(env=world.env)
    world.start("run", "rough.py:held")
    runner_of(world, 100)
    wait_until(lambda: len(world.sleepers()) == 2, "the daemon and the child")
    [dead_folder], dead_sleepers = trials_files(world), set(world.sleepers())
    world.start("run", "stages.py:waiting", env=dict.fromkeys(fleet.env))
    wait_until(lambda: len(world.sleepers()) == len(dead_sleepers) + 4, "the other run's trials")
    alive = set(world.sleepers()) - dead_sleepers

    os.kill(killed.pid, signal.SIGKILL)
    world.run("cancel", "latest")  # Only now, since a live worker that heard of it would clear the trial.
    wait_until(lambda: len(dead_sleepers & set(world.sleepers())) == 1, "only the daemon to be left")
    assert dead_folder.exists()
    fleet.add_worker(env=world.env)

    wait_until(lambda: not dead_folder.parent.exists(), "the folder to be cleared")
    assert (set(world.sleepers()), len(trials_files(world))) == (alive, 2)
