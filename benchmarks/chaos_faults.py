"""The chaos drill's faults: which, when, and undoing each as a supervisor or a network would."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import psutil

from benchmarks.chaos_eval import read_diary
from evalfleet_core.base.settings import DEFAULT_LEASE_S
from tests.support import Fleet, Postgres, wait_until

PROCESSES = ("worker", "runner", "orchestrator", "registry", "redis", "postgres")
HTTP_LINKS = ("worker-registry", "orchestrator-registry")
LINKS = (*HTTP_LINKS, "worker-redis", "orchestrator-redis", "registry-postgres")
CLOCK_STEP_S = 3600

_BRIEF_S, _PAST_A_LEASE_S = (0.2, 3), (DEFAULT_LEASE_S + 1, DEFAULT_LEASE_S + 3)
_ROUNDS = [("freeze", _BRIEF_S), ("kill", _BRIEF_S), ("freeze", _PAST_A_LEASE_S), ("kill", _BRIEF_S)]
_OTHERS = [
    [("hole", link, (0.2, DEFAULT_LEASE_S + 3)) for link in LINKS],
    [("lose replies", link, (2, 4)) for link in LINKS],
    [("proxy errors", link, (2, 4)) for link in HTTP_LINKS],
    [("step back", "clock", (0, 0)), ("step forward", "clock", (0, 0))],
    [("rolling restart", "worker", (0, 0))],
    [("sick", "worker", (0, 0))],
]
_PROXY_ANSWERS = (200, 400, 403, 404, 413, 429, 500, 502, 503)
_LOST_SHARE = 1 / 3
_FAULTY_SHARE = 0.8
"""The faults are spread over this much of the trials, so that the last one still finds some running."""
_MARGIN_S = 0.5
"""A trial counts as running only with this long to go, which covers the time that a signal takes."""


class Stage(NamedTuple):
    """What faults happen to."""

    processes: dict
    """A list for each kind but `runner`."""
    links: dict
    postgres: Postgres
    fleet: Fleet
    sick_worker: dict
    """The arguments of `add_worker` that make one."""


@dataclass
class Fault:
    action: str
    kind: str
    down_s: float
    pick: float
    """From 0 to 1: which of several workers or runners is hit."""
    landed_at: float = 0
    undone_at: float = 0
    running: tuple[str, ...] = ()
    """The cases that were running when it landed."""
    felt: bool = True
    """Whether a link's fault met any traffic."""


def plan(seed, count):
    """A kill of each process, one fault of each other sort, the rest of those, and then rounds, up to `count`."""
    rng = random.Random(seed)

    def one_round(action, down_s):
        return [(action, kind, down_s) for kind in rng.sample(PROCESSES, len(PROCESSES))]

    groups = [group if group[0][1] == "clock" else rng.sample(group, len(group)) for group in _OTHERS]
    others = filter(None, chain(*zip_longest(*groups)))
    rounds = chain.from_iterable(one_round(*each) for each in _ROUNDS * count)
    chosen = islice(chain(one_round("kill", _BRIEF_S), others, rounds), count)
    faults = [Fault(action, kind, rng.uniform(*down_s), rng.random()) for action, kind, down_s in chosen]
    return rng.sample(faults, count)


def inflict(faults, stage, folder, trials):
    """A fault may land before an earlier one is undone, but not on the same target."""
    undoing = {}

    def aim(fault, started):
        diary = read_diary(folder)
        begun = len({run.case_id for run in diary})
        running = [run for run in diary if run.end > time.time() + _MARGIN_S and _is_awake(run.pid)]
        if begun == trials and not running:
            raise AssertionError(f"The trials ran out before every fault had landed: {fault}")
        if begun < started or not running:
            return None
        choices = _choices(fault, stage, {run.pid for run in running})
        choices = [hit for hit in choices if all(one not in undoing or undoing[one].done() for one in hit)]
        return choices and (choices[int(fault.pick * len(choices))], running)

    with ThreadPoolExecutor(len(faults) or 1) as supervisor:
        futures = []
        for number, fault in enumerate(faults, 1):
            started = _FAULTY_SHARE * trials * number / len(faults)
            targets, running = wait_until(
                lambda: aim(fault, started),  # noqa: B023
                f"trials to run before fault {number}, after {faults[max(0, number - 3) : number - 1]}",
                timeout_s=120,
                interval_s=0.2,
            )
            fault.landed_at = time.time()
            fault.running = tuple(run.case_id for run in running if run.end > fault.landed_at)
            action = _ACTIONS[fault.action](fault, stage, *targets)
            next(action)
            futures.append(supervisor.submit(_undo, fault, action))
            undoing |= dict.fromkeys(targets, futures[-1])
        for future in futures:
            future.result()


def _undo(fault, action):
    time.sleep(fault.down_s)
    fault.undone_at = time.time()
    next(action, None)


def _choices(fault, stage, busy_pids):
    """The sets of targets that the fault may hit. Of workers and runners, only those with a trial running."""
    if fault.kind in LINKS:
        return [[stage.links[fault.kind]]]
    if fault.kind == "clock":
        return [[stage.postgres]]
    if fault.kind == "runner":
        return [[_Runner(pid)] for pid in sorted(busy_pids)]
    group = stage.processes[fault.kind]
    if fault.action in ("sick", "rolling restart"):
        return [[] if fault.action == "sick" else group]
    return [[one] for one in group if fault.kind != "worker" or busy_pids & {p.pid for p in one.family()}]


# Each action lands before its `yield`, and is undone after it.


def _kill(fault, stage, process):
    process.kill()
    yield
    process.start()


def _freeze(fault, stage, process):
    process.freeze()
    yield
    process.thaw()


def _hole(fault, stage, link):
    link.hole()
    yield
    link.heal()


def _lose_replies(fault, stage, link):
    before, link.loss = link.hits.total(), _LOST_SHARE
    yield
    _until_felt(fault, link, before)
    link.loss = 0


def _proxy_errors(fault, stage, link):
    rng, before = random.Random(fault.pick), link.hits.total()
    link.answer = lambda path, size: rng.choice(_PROXY_ANSWERS)
    yield
    _until_felt(fault, link, before)
    link.answer = None


def _until_felt(fault, link, hits_before):
    """Another fault may have silenced the link."""
    try:
        wait_until(lambda: link.hits.total() > hits_before, timeout_s=30)
    except TimeoutError:
        fault.felt = False
    fault.undone_at = time.time()


def _step(fault, stage, postgres):
    postgres.step_clock(-CLOCK_STEP_S if fault.action == "step back" else CLOCK_STEP_S)
    yield


def _rolling_restart(fault, stage, *workers):
    yield
    for worker in workers:
        # One that has only just been started again cannot drain yet.
        worker.wait_until(partial(_has_a_runner, worker), "it had started")
        worker.signal(signal.SIGTERM)
        worker.wait().expect(0)
        worker.start()
        worker.wait_until(partial(_has_a_runner, worker), "it had started")
    fault.undone_at = time.time()
    fault.down_s = fault.undone_at - fault.landed_at


def _has_a_runner(worker):
    return len(worker.family()) > 1


def _sick(fault, stage):
    """It stays to the end."""
    stage.processes["sick worker"] = [stage.fleet.add_worker(**stage.sick_worker)]
    yield


_ACTIONS = {
    "kill": _kill,
    "freeze": _freeze,
    "hole": _hole,
    "lose replies": _lose_replies,
    "proxy errors": _proxy_errors,
    "step back": _step,
    "step forward": _step,
    "rolling restart": _rolling_restart,
    "sick": _sick,
}
ACTIONS = tuple(_ACTIONS)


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
