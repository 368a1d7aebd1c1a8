"""A full disk pauses the run with its reason, and `resume` goes on once there is room."""

from contextlib import ExitStack

import pytest

from tests.support import ServiceMissing
from tests.support.disks import SmallDisk

pytestmark = pytest.mark.drill

EVAL = """
    import probe
    from evalfleet import Eval

    def agent(number):
        probe.log(number)
        if number >= 2:
            probe.wait_at()
        return str(number) * 100_000

    def answered(output):
        return bool(output)

    wordy = Eval("wordy", data=[{"input": n} for n in range(6)], task=agent, scores=[answered])
"""


@pytest.fixture
def mount(project, tmp_path):
    """Puts a small disk on a folder of the project. Gives it, and a way to start commands that see it."""
    project.write("wordy.py", EVAL)
    with ExitStack() as stack:

        def mount(folder):
            try:
                disk = stack.enter_context(SmallDisk(project.root / folder, 32, tmp_path / "disk"))
            except ServiceMissing as missing:
                pytest.skip(str(missing))
            program, *prefix = disk.enter(project.root)
            return disk, lambda *args: project.start(*prefix, *args, program=program)

        yield mount


def check_complete(finished):
    experiment = finished.expect(0).json
    assert (experiment["status"], experiment["summary"]["outcomes"]) == ("completed", {"ok": 6})


def test_a_disk_that_is_filling_pauses_the_run_while_running_trials_still_fit(project, mount):
    disk, start = mount(".evalfleet")
    run = start("run", "wordy.py", "--concurrency", 2)
    run.wait_until(lambda: len(project.calls()) == 4, "two trials waited at the gate")
    disk.fill(leaving_mb=8)
    run.wait_until(lambda: start("show", "latest", "--json").wait().json["paused"], "it was paused")
    project.open_gate()

    output = run.wait().expect(3).output
    assert "disk is full" in output and "evalfleet resume" in output
    assert len(project.calls()) == 4

    disk.make_room()
    check_complete(start("resume", "latest", "--json").wait())
    assert sorted(project.calls()) == list(range(6))


def test_a_disk_that_fills_at_once_stops_the_run_and_keeps_what_was_stored(project, mount):
    disk, start = mount(".evalfleet")
    run = start("run", "wordy.py", "--concurrency", 2)
    run.wait_until(lambda: len(project.calls()) == 4, "two trials waited at the gate")
    disk.fill()
    project.open_gate()

    for output in (run.wait().expect(3).output, start("resume", "latest").wait().expect(3).output):
        assert "disk is full" in output and "Traceback" not in output

    disk.make_room()
    check_complete(start("resume", "latest", "--json").wait())
    assert project.calls().count(0) == project.calls().count(1) == 1


def test_a_worker_with_no_room_for_the_snapshot_pauses_the_run(project, mount):
    disk, start = mount(".evalfleet/snapshots")
    disk.fill()
    project.open_gate()

    paused = start("run", "wordy.py", "--json").wait().expect(3).json
    assert paused["status"] == "running"
    assert "disk of worker" in paused["paused"] and "No space left" in paused["paused"]

    disk.make_room()
    check_complete(start("resume", "latest", "--json").wait())


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_workers_hold_their_results_while_postgresql_reports_a_full_disk(project, fleet, postgres_url):
    import psycopg

    project.write("wordy.py", EVAL)
    fleet.add_worker(concurrency=2)
    run = project.start("run", "wordy.py")
    run.wait_until(lambda: len(project.calls()) == 4, "two trials waited at the gate")
    with psycopg.connect(postgres_url, autocommit=True) as store:
        # The error that PostgreSQL gives when it cannot extend a table's file.
        store.execute(
            "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
            "CREATE TRIGGER no_room BEFORE INSERT ON results EXECUTE FUNCTION no_room()"
        )
        project.open_gate()
        assert "Paused: The store's disk is full" in run.wait().expect(3).output
        store.execute("DROP TRIGGER no_room ON results")

    check_complete(project.start("resume", "latest", "--json").wait())
    assert sorted(project.calls()) == list(range(6))


def test_a_standing_worker_loads_the_eval_as_soon_as_there_is_room(project, fleet, mount):
    disk, start = mount(".evalfleet/snapshots")
    disk.fill()
    project.open_gate()
    start("worker")
    assert "No space left" in project.json("run", "wordy.py", code=3)["paused"]

    disk.make_room()
    check_complete(project.start("resume", "latest", "--json").wait())
