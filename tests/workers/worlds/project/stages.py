"""An environment, an agent and scorers, each of which goes wrong in the case that is named for it."""

import asyncio
import contextlib
import os
import subprocess
import threading
import time

import probe
import psutil

from evalfleet import Eval

CASES = [
    "plain",
    "slow",
    "error",
    "timeout",
    "retried",
    "flaky",
    "broken",
    "stuck",
    "blocked",
    "messy",
    "async",
    "manager",
    "value",
]


def sleeper(**options):
    return subprocess.Popen(["sleep", os.environ["SLEEP_S"]], **options)


def runs(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != "zombie"
    return False


def note(case, event):
    probe.log(event, case.id)


def tries(case, event):
    with open(f"{probe.FOLDER}/{case.id}.jsonl") as file:  # noqa: PTH123
        return file.read().count(f'"{event}"')


def set_up(case):
    note(case, "up")
    assert not (list(case.workdir.iterdir()) or case.state)
    (case.workdir / "seed").write_text(case.id)
    case.state["seeded"] = True
    return {"server": sleeper(start_new_session=True).pid, "lock": threading.Lock(), "orders": []}


def generator(case):
    env, thread = set_up(case), threading.get_ident()
    if case.id == "broken" or (case.id == "flaky" and tries(case, "up") == 1):
        raise OSError("no database")
    if case.id == "stuck" and tries(case, "up") == 1:
        while (case.workdir / "seed").exists():
            time.sleep(0.05)
    if case.id == "blocked":
        import httpx

        httpx.post("http://127.0.0.1:9/orders")
    time.sleep(2.2 * (case.id == "slow"))
    yield env
    note(case, "down" if thread == threading.get_ident() and runs(env["server"]) else "down too late")
    if case.id == "messy":
        raise ValueError("still in use")


async def async_generator(case):
    task = asyncio.current_task()
    yield set_up(case)
    note(case, "down" if task is asyncio.current_task() else "down in another task")


def environment(case):
    forms = {"async": async_generator, "manager": contextlib.contextmanager(generator), "value": set_up}
    return forms.get(case.id, generator)(case)


class Busy(Exception):
    status_code = 503


def agent(_, case):
    note(case, "agent")
    case.env["orders"].append(case.id)
    (case.workdir / "made").write_text((case.workdir / "seed").read_text())
    child = sleeper(start_new_session=True, env={"PATH": os.defpath})
    case.state["child"] = child.pid
    if case.id == "error":
        raise ValueError("boom")
    if case.id == "retried" and tries(case, "agent") == 1:
        raise Busy
    if case.id == "timeout":
        child.wait()
        sleeper()
    if case.id == "crash":
        os._exit(3)
    if case.id.startswith("wait"):
        probe.wait_at()


def state(env, case, error):
    note(case, "scorer")
    if case.id == "scorer-crash" and tries(case, "scorer") == 1:
        os._exit(4)
    if case.id == "scorer-error" and tries(case, "scorer") == 1:
        raise ValueError("not now")
    case.state["seeded"], was_seeded = False, case.state["seeded"]
    return {
        "env": env is case.env and env["orders"] == [case.id] and runs(env["server"]),
        "folder": (case.workdir / "made").read_text() == case.id,
        "seeded": was_seeded,
        "child": runs(case.state["child"]),
    }


def declare(cases, environment=environment, **options):
    data = [{"id": name, "input": name} for name in cases]
    return Eval(cases[0], data=data, environment=environment, task=agent, scores=[state], **options)


def deadly(case):
    if case.id == "set-up-crash":
        os._exit(5)
    yield from generator(case)


main = declare(CASES, timeout_s=2, environment_timeout_s=5, transient_retries=1)
crashes = declare(["crash", "scorer-crash", "scorer-error", "set-up-crash"], deadly)
waiting = declare(["wait-1", "wait-2"])
