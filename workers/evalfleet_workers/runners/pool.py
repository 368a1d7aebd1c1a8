"""A worker's runners: long-lived ones that an experiment's trials share, and a few that run suspects alone."""

import errno
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from evalfleet_core.base.errors import EvalfleetError
from evalfleet_core.base.settings import Settings
from evalfleet_core.client.registry import Registry
from evalfleet_core.client.snapshots import Snapshots
from evalfleet_core.model.exclusions import Trouble, TroubleKind
from evalfleet_core.model.experiments import Code, Experiment
from evalfleet_core.model.packages import packages_digest
from evalfleet_workers.leasing.permits import Permits
from evalfleet_workers.project import variables
from evalfleet_workers.project.cache import Checkout
from evalfleet_workers.project.live.folder import WorkingFolder
from evalfleet_workers.project.packages import installed
from evalfleet_workers.runners.messages import Load
from evalfleet_workers.runners.runner import Runner

TRIALS_PER_RUNNER = 128
_LOAD_TRIES = 3
_REMEMBERED = 64
_IDLE_S = 20
_IDLE_OF_A_SUITE = 2
"""How many of a suite's experiments keep runners that have no trial: the one that is to come, and one other."""
_TEARING_DOWN_S = 20
"""How long a worker that is stopping waits for its trials' environments."""
_CHECK_S = 0.1
_FEW_SUSPECTS = max(4, min(16, os.cpu_count() or 1))
_MOST_SUSPECTS = 32
_SUSPECTS_MEMORY_MB = 1024
_SLOW_SUSPECT_S = 1
_RUNNERS_PER_CRASH = 4
_MOST_SPREAD = 16
_SPREAD_MEMORY_MB = 1024
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class LoadError(Exception):
    """This worker cannot load the experiment's eval. It is not remembered: the registry says when to try again."""

    def __init__(self, reason: str, kind: TroubleKind = "load") -> None:
        super().__init__(reason)
        self.trouble = Trouble(kind=kind, reason=reason)


@dataclass(eq=False)
class _RunnerSlot:
    """A runner's place in the pool, with how many trials are on it."""

    runner: Runner
    alone: bool
    trials: int = 0
    used_at: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _RunnerGroup:
    """One experiment's runners."""

    permits: Permits
    lock: threading.Lock = field(default_factory=threading.Lock)
    code: tuple[Experiment, Checkout] | None = None
    folder: WorkingFolder | None = None
    slots: list[_RunnerSlot] = field(default_factory=list)
    users: int = 0
    used_at: float = field(default_factory=time.monotonic)
    wanted_at: float = field(default_factory=time.monotonic)
    """When a trial last left it, or said that its experiment is next."""
    crashes: int = 0
    crashing: set[str] = field(default_factory=set)
    """The ids of the cases that a runner has died on."""
    runner_mb: float = 0
    """The size of a runner that has just loaded the eval."""
    package_lists: set[str] = field(default_factory=set)
    """The digests of those that the registry has been sent."""

    def choose(self, alone: bool) -> _RunnerSlot | None:
        """Return the runner for another trial, or None if it should have a new one.

        Each crash spreads the trials over more runners, so that the next takes fewer of them with it.
        """
        capacity = 1 if alone else TRIALS_PER_RUNNER
        usable = [s for s in self.slots if s.alone == alone and s.trials < capacity and not s.runner.retired]
        if alone or not (self.crashes and usable):
            return usable[0] if usable else None
        emptiest = min(usable, key=lambda slot: slot.trials)
        affordable = _SPREAD_MEMORY_MB // max(self.runner_mb, 1)
        spread = min(_RUNNERS_PER_CRASH * self.crashes, _MOST_SPREAD, affordable)
        return None if emptiest.trials and len(usable) < spread else emptiest


@dataclass(eq=False)
class _Suspect:
    """A trial that has been admitted to run alone. Both fields are set once its runner has loaded the eval."""

    slow_at: float = math.inf
    memory_mb: Callable[[], float] = float


class _Admission:
    """The limit on how many suspects run alone at once.

    Each needs a process, so only a few start at a time. Slow and stuck ones make way for more while memory allows,
    because otherwise the worker's slots would fill with suspects that are waiting out each other's deadlines.
    """

    def __init__(self) -> None:
        self._suspects: list[_Suspect] = []
        self._queue = threading.Lock()
        self._left = threading.Condition()

    @contextmanager
    def admit(self) -> Iterator[_Suspect]:
        with self._queue, self._left:
            while not self._has_room():
                self._left.wait(_CHECK_S)
            self._suspects.append(suspect := _Suspect())
        try:
            yield suspect
        finally:
            with self._left:
                self._suspects.remove(suspect)
                self._left.notify()

    def _has_room(self) -> bool:
        suspects, moment = self._suspects, time.monotonic()
        return len(suspects) < _FEW_SUSPECTS or (
            len(suspects) < _MOST_SUSPECTS
            and sum(suspect.slow_at > moment for suspect in suspects) < _FEW_SUSPECTS
            and sum(suspect.memory_mb() for suspect in suspects) < _SUSPECTS_MEMORY_MB
        )


class RunnerPool:
    """All of a worker's runners. They work in `cwd`, or in their snapshot's root for a standing worker's None.

    A spare runner is started at once, so that the first trial waits only for its eval to load. A standing
    worker's is replaced once the worker is idle, so that starting it slows no trial.
    """

    def __init__(
        self, registry: Registry, cache: Path, cwd: Path | None, memory_mb: int | None = None
    ) -> None:
        self._registry = registry
        self._cache = cache
        self._cwd = cwd
        self._started_at = time.time()
        self._memory_mb = memory_mb
        self._groups: dict[str, _RunnerGroup] = {}
        self._prepared: deque[str] = deque(maxlen=_REMEMBERED)
        """Each is prepared for only once, since its eval may be one that does not load."""
        self._lock = threading.Lock()
        self._admission = _Admission()
        self._closed = threading.Event()
        self._spare: Runner | None = None
        self._start_spare()
        threading.Thread(target=self._supervise, name="evalfleet-supervisor", daemon=True).start()

    @contextmanager
    def runner(self, workspace_id: str, experiment_id: str, alone: bool, fresh: bool) -> Iterator[Runner]:
        """Yield a runner that has loaded the experiment's eval. Alone and `fresh`, it is a new runner."""
        group = self._enter(workspace_id, experiment_id)
        try:
            with self._admission.admit() if alone else nullcontext() as suspect:
                if group.code is None:
                    self._fetch(group, workspace_id, experiment_id)
                slot = self._loaded_slot(group, alone, fresh)
                if suspect:
                    suspect.slow_at = time.monotonic() + _SLOW_SUSPECT_S
                    suspect.memory_mb = slot.runner.peak_memory_mb
                try:
                    if slot.runner.packages is None:
                        self._record_packages(group, slot.runner, workspace_id, experiment_id)
                    yield slot.runner
                finally:
                    self._leave(group, slot)
        finally:
            with self._lock:
                group.users -= 1
                group.wanted_at = time.monotonic()

    def prepare(self, workspace_id: str, experiment_id: str) -> None:
        """Have a runner load the experiment's eval meanwhile, so that its first trials need not wait for one."""

        def load() -> None:
            # A trial will meet the same error, and report it.
            with suppress(LoadError), self.runner(workspace_id, experiment_id, alone=False, fresh=False):
                pass

        with self._lock:
            moment = time.monotonic()
            if group := self._groups.get(experiment_id):
                group.wanted_at = moment
                for slot in group.slots:
                    slot.used_at = slot.used_at if slot.alone else moment
            if group or experiment_id in self._prepared:
                return
            self._prepared.append(experiment_id)
        threading.Thread(target=load, name="evalfleet-prepare", daemon=True).start()

    def _enter(self, workspace_id: str, experiment_id: str) -> _RunnerGroup:
        with self._lock:
            if (group := self._groups.get(experiment_id)) is None:
                permits = Permits(self._registry.using(workspace_id=workspace_id))
                group = self._groups[experiment_id] = _RunnerGroup(permits)
            group.users += 1
            return group

    def has_crashed(self, experiment_id: str, case_id: str) -> bool:
        group = self._groups.get(experiment_id)
        return group is not None and case_id in group.crashing

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            runners = [slot.runner for group in self._groups.values() for slot in group.slots]
            runners += [self._spare] if self._spare else []
            groups = list(self._groups.values())
        until = time.monotonic() + _TEARING_DOWN_S
        for runner in runners:
            runner.wind_down(until=until)
        for runner in runners:
            runner.kill("was stopped with its worker")
        for runner in runners:
            runner.join()
        for group in groups:
            group.permits.close()
            if group.code:
                group.code[1].close()

    def _fetch(self, group: _RunnerGroup, workspace_id: str, experiment_id: str) -> None:
        with group.lock:
            if group.code:
                return
            try:
                registry = self._registry.using(workspace_id=workspace_id)
                experiment = registry.unmasked(registry.experiment(experiment_id, summary=False))
                code = experiment["plan"] and experiment["plan"]["code"]
                if not code:
                    raise ValueError("it has none")
                with ExitStack() as unfinished:
                    unfinished.callback((checkout := self._check_out(registry, code)).close)
                    group.folder = self._working_folder(registry, experiment, checkout)
                    unfinished.pop_all()
                group.code = experiment, checkout
            except (EvalfleetError, OSError, ValueError) as error:
                raise _unpacking_error(error) from None

    def _check_out(self, registry: Registry, code: Code) -> Checkout:
        """Fetch the code, unless a variable is lacking. An embedded worker has those of the project's `.env`."""
        env_files = variables.on_this_machine(code) if self._cwd else {}
        if reason := variables.lacking(code, env_files.values()):
            raise LoadError(reason, "environment")
        # The command's own store is as near as a cache would be.
        keep = Settings.from_env().registry_url is not None
        checkout = Checkout(Snapshots(registry), self._cache, code, keep=keep)
        checkout.link(env_files)
        return checkout

    def _working_folder(
        self, registry: Registry, experiment: Experiment, checkout: Checkout
    ) -> WorkingFolder:
        folder = WorkingFolder(checkout)
        if self._cwd:
            fresh, plan = experiment["plan"] and experiment["plan"].get("fresh"), None
            if fresh and fresh["side"] != "candidate":
                plan = registry.experiment(fresh["of"], summary=False)["plan"]
            folder.share(self._cwd, self._started_at, newer=plan and plan["code"])
        return folder

    def _record_packages(
        self, group: _RunnerGroup, runner: Runner, workspace_id: str, experiment_id: str
    ) -> None:
        """List the packages afresh for each runner, since they may have been upgraded beneath the worker."""
        with group.lock:
            if runner.packages is not None:
                return
            if (digest := packages_digest(versions := installed())) not in group.package_lists:
                try:
                    self._registry.using(workspace_id=workspace_id).add_packages(experiment_id, versions)
                except EvalfleetError as error:
                    raise LoadError(f"Cannot store the list of its packages: {error}") from None
                group.package_lists.add(digest)
            runner.packages = digest

    def _loaded_slot(self, group: _RunnerGroup, alone: bool, fresh: bool) -> _RunnerSlot:
        """Return a runner that is ready. An import that fails is tried again, since it may use the network."""
        for _ in range(_LOAD_TRIES):
            if group.folder and group.folder.watched and (fresh or not group.choose(alone)):
                self._follow_edits(group, group.folder)
            slot = self._take_slot(group, alone, fresh)
            slot.runner.loaded.wait()
            if slot.runner.ready:
                group.runner_mb = group.runner_mb or slot.runner.peak_memory_mb()
                return slot
            self._leave(group, slot)
        if failed := slot.runner.load_failure:
            raise LoadError(*failed)
        death = slot.runner.death
        assert death, "a runner that is not ready has died"
        raise LoadError(f"The runner {death.how} while loading it.\n{death.printed[-2000:]}".rstrip())

    def _follow_edits(self, group: _RunnerGroup, folder: WorkingFolder) -> None:
        try:
            with group.lock:
                folder.follow_edits()
        except OSError as error:
            raise _unpacking_error(error) from None

    def _take_slot(self, group: _RunnerGroup, alone: bool, fresh: bool) -> _RunnerSlot:
        with self._lock:
            if group.code is None or group.folder is None or self._closed.is_set():
                raise LoadError("The worker is stopping.")
            if (slot := None if alone and fresh else group.choose(alone)) is None:
                experiment, checkout = group.code
                slot = _RunnerSlot(self._new_runner(), alone)
                # In this order, since another thread may be moving to a copy.
                watched, cwd = group.folder.watched, str(group.folder.path)
                load = Load(experiment, str(checkout.root), cwd, self._memory_mb, watched)
                slot.runner.assign(load, group.permits)
                group.slots.append(slot)
            slot.trials += 1
            return slot

    def _new_runner(self) -> Runner:
        spare, self._spare = self._spare, None
        try:
            return Runner() if spare is None or spare.retired else spare
        except OSError as error:
            kind: TroubleKind = "disk_full" if _is_lack_of_room(error) else "environment"
            raise LoadError(f"Cannot start a runner: {error}", kind) from None

    def _start_spare(self) -> None:
        with suppress(OSError):  # A trial that needs a runner will meet this error, and report it.
            self._spare = Runner()

    def _leave(self, group: _RunnerGroup, slot: _RunnerSlot) -> None:
        with self._lock:
            # The first to leave notes a crash, so that all of them are placed with it in mind.
            if (runner := slot.runner).death and runner.crashed_on and not slot.alone:
                group.crashes += 1
                group.crashing.update(runner.crashed_on)
                runner.crashed_on = []
            slot.trials -= 1
            slot.used_at = time.monotonic()

    def _supervise(self) -> None:
        checked_at = time.monotonic()
        while not self._closed.wait(_CHECK_S):
            # If the worker was itself frozen, it has yet to read what its runners said meanwhile.
            was_frozen = time.monotonic() - checked_at > 1
            checked_at = time.monotonic()
            with self._lock:
                self._thin_suites()
                runners = [
                    runner for id_, group in list(self._groups.items()) for runner in self._prune(id_, group)
                ]
                busy = any(group.users for group in self._groups.values())
                if self._cwd is None and not (busy or self._spare or self._closed.is_set()):
                    self._start_spare()
            for runner in runners:
                if was_frozen:
                    runner.excuse()
                runner.check()

    def _thin_suites(self) -> None:
        """Stop the runners that a suite has moved on from, or a quick one would leave a runner for each experiment."""
        idle: Counter[str] = Counter()
        for group in sorted(self._groups.values(), key=lambda group: -group.wanted_at):
            if not group.users and group.slots and group.code and (suite_id := group.code[0]["suite_id"]):
                idle[suite_id] += 1
                for slot in group.slots if idle[suite_id] > _IDLE_OF_A_SUITE else ():
                    slot.runner.kill("was no longer needed")

    def _prune(self, experiment_id: str, group: _RunnerGroup) -> list[Runner]:
        """Let go of what is no longer needed, and give the runners that remain."""
        moment = time.monotonic()
        for slot in group.slots:
            if not slot.trials and (slot.runner.retired or moment - slot.used_at > _IDLE_S):
                slot.runner.kill("was no longer needed")
        group.slots = [slot for slot in group.slots if slot.runner.death is None]
        if group.slots or group.users:
            group.used_at = moment
        remembered = group.crashes and moment - group.used_at < _IDLE_S
        if not (group.slots or group.users or remembered):
            del self._groups[experiment_id]
            group.permits.close()
            if group.code:  # Removing many files takes too long to do under the lock.
                threading.Thread(target=group.code[1].close, name="evalfleet-checkout").start()
        return [slot.runner for slot in group.slots]


def _unpacking_error(error: Exception) -> LoadError:
    reason = f"Cannot unpack the experiment's code snapshot: {error}"
    return LoadError(reason, "disk_full" if _is_lack_of_room(error) else "load")


def _is_lack_of_room(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM
