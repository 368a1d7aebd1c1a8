"""A runner reports on every job that it is sent, and leaves word of which one is executing."""

import asyncio
import os
import socket
from types import SimpleNamespace

import anyio
import pytest

from evalfleet._runtime.patches import PatchSet
from evalfleet_workers.runner_process import main
from evalfleet_workers.runner_process.resources import LeakWatch
from evalfleet_workers.runners import messages as m


@pytest.fixture
def channels():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(30)
        yield m.Channel(ours), m.WorkerChannel(theirs)


def start(channels, execute, *trace_ids):
    channels[0].send(*(m.Run({"trace_id": trace_id, "alone": False}) for trace_id in trace_ids))
    executor = SimpleNamespace(execute=execute, caller=SimpleNamespace(abandoned=False))
    main._Trials(channels[1], executor, LeakWatch(None)).on_readable()
    return asyncio.all_tasks() - {asyncio.current_task()}


def test_a_trial_that_is_cancelled_before_its_first_step_is_reported(channels):
    async def execute(job, report):
        pytest.fail("It began.")

    async def cancel_at_once():
        [task] = start(channels, execute, "id")
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_at_once())
    assert repr(channels[0].receive()) == repr([m.Suspected("id")])


def test_the_executing_trial_is_known_in_every_task_that_it_starts(channels, tmp_path, monkeypatch):
    monkeypatch.setattr(main, "patches", patches := PatchSet())
    file, seen = tmp_path / "executing", []
    file.write_bytes(bytes(m.TRACE_ID_BYTES))

    async def look(job):
        for _ in range(2):
            await asyncio.sleep(0)
            seen.append(file.read_text() == job["trace_id"])

    async def execute(job, report):
        await asyncio.gather(look(job), look(job))
        # anyio looks into a task's coroutine to cancel it.
        async with anyio.create_task_group() as group:
            group.start_soon(asyncio.sleep, 3600)
            await look(job)
            group.cancel_scope.cancel()
        raise main.Suspect

    async def run():
        with file.open("r+b") as opened:
            main._announce_executing(asyncio.get_running_loop(), opened.fileno(), lambda: None)
        return await asyncio.gather(*start(channels, execute, "a" * 32, "b" * 32), return_exceptions=True)

    real_exit, release = os._exit, patches.retain()
    try:
        assert list(map(type, asyncio.run(run()))) == [main.Suspect] * 2
    finally:
        release()
    assert seen == [True] * 12
    assert os._exit is real_exit
