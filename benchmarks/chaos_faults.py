"""The chaos drill's faults: which, when, and undoing each as a supervisor would."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psutil

from benchmarks.chaos_eval import read_diary
from evalfleet_core.base.settings import DEFAULT_LEASE_S
from tests.support import wait_until

KINDS = ("worker", "runner", "orchestrator", "registry", "redis", "postgres")

_BRIEF_S, _PAST_A_LEASE_S = (0.2, 3), (DEFAULT_LEASE_S + 1, DEFAULT_LEASE_S + 3)
_ROUNDS = [("kill", _BRIEF_S), ("freeze", _BRIEF_S), ("kill", _BRIEF_S), ("freeze", _PAST_A_LEASE_S)]
_FAULTY_SHARE = 0.8
"""The faults are spread over this much of the trials, so that the last one still finds some running."""
_MARGIN_S = 0.5
"""A trial counts as running only with this long to go, which covers the time that a signal takes."""


@dataclass
class Fault:
    kind: str
    action: str
    down_s: float
    pick: float
    """From 0 to 1: which of several workers or runners is hit."""
    landed_at: float = 0
    undone_at: float = 0
    running: tuple[str, ...] = ()
    """The cases that were running when it landed."""


def plan(seed, count):
    """Rounds that each hit every kind, cut off at `count` faults and shuffled."""
    rng = random.Random(seed)
    faults = [
        Fault(kind, action, rng.uniform(*down_s), rng.random())
        for action, down_s in _ROUNDS * count
        for kind in rng.sample(KINDS, len(KINDS))
    ]
    return rng.sample(faults[:count], count)


def inflict(faults, processes, folder, trials):
    """`processes` has a list for each kind but `runner`. A fault may land before an earlier one is undone."""
    undoing = {}

    def aim(fault, started):
        diary = read_diary(folder)
        begun = len({run.case_id for run in diary})
        running = [run for run in diary if run.end > time.time() + _MARGIN_S and _is_awake(run.pid)]
        if begun == trials and not running:
            raise AssertionError(f"The trials ran out before every fault had landed: {fault}")
        if begun < started or not running:
            return None
        targets = _targets(fault.kind, processes, {run.pid for run in running})
        targets = [target for target in targets if target not in undoing or undoing[target].done()]
        return targets and (targets[int(fault.pick * len(targets))], running)

    with ThreadPoolExecutor(len(faults) or 1) as supervisor:
        futures = []
        for number, fault in enumerate(faults, 1):
            started = _FAULTY_SHARE * trials * number / len(faults)
            target, running = wait_until(
                lambda: aim(fault, started),  # noqa: B023
                f"trials to run before fault {number}, after {faults[max(0, number - 3) : number - 1]}",
                timeout_s=120,
                interval_s=0.2,
            )
            target.freeze()
            fault.landed_at = time.time()
            fault.running = tuple(run.case_id for run in running if run.end > fault.landed_at)
            if fault.action == "kill":
                target.kill()
            undoing[target] = supervisor.submit(_undo, fault, target)
            futures.append(undoing[target])
        for future in futures:
            future.result()


def _undo(fault, target):
    time.sleep(fault.down_s)
    fault.undone_at = time.time()
    if fault.action == "kill":
        target.start()
    else:
        target.thaw()


def _targets(kind, processes, busy_pids):
    """Of workers and runners, only those with a trial running."""
    if kind == "runner":
        return [_Runner(pid) for pid in sorted(busy_pids)]
    if kind == "worker":
        return [worker for worker in processes[kind] if busy_pids & {child.pid for child in worker.family()}]
    return processes[kind]


def _is_awake(pid):
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


class _Runner:
    def __init__(self, pid):
        self._process = psutil.Process(pid)

    def freeze(self):
        self._process.suspend()

    def kill(self):
        self._process.kill()

    def thaw(self):
        with suppress(psutil.NoSuchProcess):
            self._process.resume()

    def start(self):
        """Its worker replaces it."""
