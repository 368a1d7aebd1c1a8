import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from evalfleet._world import processes
from evalfleet._world.folders import HostFolder, TrialFolder, clear_leftovers
from evalfleet_core.base.errors import EvalfleetError
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Processes are found in /proc.")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def start():
    started = []

    def start(*argv, **options):
        started.append(subprocess.Popen(argv, stdout=subprocess.PIPE, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def runs(pid):
    return processes.identity(pid) is not None


def test_a_part_ends_its_own_processes_however_they_hide_and_no_others(start):
    host = HostFolder()
    folder, neighbour = TrialFolder(host.path), TrialFolder(host.path)

    def marked(owner, part):
        return {**os.environ, processes.VARIABLE: owner.mark(part)}

    daemon = start("sh", "-c", "setsid sleep 300 >/dev/null & echo $!", env=marked(folder, "agent"))
    unmarked = start("sh", "-c", "sleep 300 & echo $!; wait", env={"PATH": os.defpath})
    folder.note("agent", unmarked.pid, unmarked)
    own = [int(daemon.stdout.readline()), unmarked.pid, int(unmarked.stdout.readline())]
    others = [
        start("sleep", "300", env=marked(folder, "environment")),
        start("sleep", "300", env=marked(neighbour, "agent")),
        start("sleep", "300", cwd=folder.make("work")),
    ]

    folder.forbid("agent")
    folder.end_processes("agent")

    assert [pid for pid in own if runs(pid)] == []
    assert all(runs(each.pid) and psutil.Process(each.pid).status() != "stopped" for each in others)
    with pytest.raises(EvalfleetError, match="can start no more processes"):
        folder.mark("agent")
    host.clear()
    assert [runs(each.pid) for each in others] == [False, False, True]


def test_a_pid_that_has_been_used_again_is_not_ended(start, tmp_path):
    bystander = start("sleep", "300")
    pid, started_at, *numbering = processes.identity(bystander.pid).split()

    processes.end(
        tmp_path, [" ".join([pid, str(int(started_at) - 1), *numbering]), f"{pid} {started_at} x y"]
    )

    assert runs(bystander.pid)


def test_removing_takes_read_only_and_deep_folders_and_follows_no_link(tmp_path, temporary):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").touch()
    host = HostFolder()
    work = (folder := TrialFolder(host.path)).make("work")
    (work / "link").symlink_to(outside)
    (work / "cache/module").mkdir(parents=True)
    (work / "cache").chmod(0)
    subprocess.run(["mkdir", "-p", "d/" * 1100], cwd=work, check=True)

    folder.remove()

    assert not work.parent.exists()
    assert (outside / "kept").exists()
    host.clear()
    assert list(temporary.iterdir()) == []


def test_only_the_folders_of_dead_holders_are_leftovers(start, temporary, tmp_path):
    holding = "import time; from evalfleet._world.folders import *; h = HostFolder(); print(h.path); time.sleep(300)"
    dead, alive = (start(sys.executable, "-uc", holding, text=True) for _ in range(2))
    left, held = (each.stdout.readline().strip() for each in (dead, alive))
    ours = HostFolder()
    (lookalike := temporary / "evalfleet-trials-notes").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "lock").touch()
    (link := temporary / "evalfleet-trials-link").symlink_to(elsewhere)
    dead.kill()
    wait_until(lambda: dead.poll() is not None)
    assert (temporary / left).is_dir()

    clear_leftovers()

    assert set(temporary.iterdir()) == {temporary / held, ours.path, lookalike, link}
    assert (elsewhere / "lock").exists()
    ours.clear()
