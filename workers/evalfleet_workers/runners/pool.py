"""A worker's runners: long-lived ones that an experiment's trials share, and a few that run suspects alone."""

import errno
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from evalfleet_core.base.errors import EvalfleetError
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import Experiment
from evalfleet_workers.leasing.permits import Permits
from evalfleet_workers.project.cache import Checkout
from evalfleet_workers.runners.admission import Admission
from evalfleet_workers.runners.runner import Runner

TRIALS_PER_RUNNER = 128
_LOAD_TRIES = 3
_RELOAD_AFTER_S = 20
_IDLE_S = 20
_CHECK_S = 0.1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class LoadError(Exception):
    """This worker cannot load the experiment's eval."""


@dataclass(eq=False)
class _Berth:
    runner: Runner
    alone: bool
    trials: int = 0
    used_at: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Crew:
    """One experiment's runners."""

    permits: Permits
    lock: threading.Lock = field(default_factory=threading.Lock)
    code: tuple[Experiment, Checkout] | None = None
    berths: list[_Berth] = field(default_factory=list)
    users: int = 0
    load_error: str | None = None
    used_at: float = field(default_factory=time.monotonic)


class RunnerPool:
    """`cwd` is the runners' working directory. A standing worker gives None, for their snapshot's root.

    A spare runner is started at once, so that the first trial waits only for its eval to load. A standing
    worker's is replaced, for the next experiment.
    """

    def __init__(
        self, registry: Registry, cache: Path, cwd: Path | None, memory_mb: int | None = None
    ) -> None:
        self._registry = registry
        self._cache = cache
        self._cwd = cwd
        self._memory_mb = memory_mb
        self._crews: dict[str, _Crew] = {}
        self._lock = threading.Lock()
        self._alone = Admission()
        self._closed = threading.Event()
        self._spare: Runner | None = None
        self._start_spare()
        threading.Thread(target=self._supervise, name="evalfleet-supervisor", daemon=True).start()

    @contextmanager
    def runner(self, workspace_id: str, experiment_id: str, alone: bool, fresh: bool) -> Iterator[Runner]:
        """A place on a runner that has loaded the experiment's eval. Alone and `fresh`, it is a new runner."""
        with self._lock:
            if (crew := self._crews.get(experiment_id)) is None:
                permits = Permits(self._registry.using(workspace_id=workspace_id))
                crew = self._crews[experiment_id] = _Crew(permits)
            crew.users += 1
        try:
            with self._alone.seat() if alone else nullcontext() as seat:
                if crew.code is None:
                    self._fetch(crew, workspace_id, experiment_id)
                berth = self._loaded_berth(crew, alone, fresh)
                if seat:
                    seat.take(berth.runner.peak_memory_mb)
                try:
                    yield berth.runner
                finally:
                    self._leave(berth)
        finally:
            with self._lock:
                crew.users -= 1

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            runners = [berth.runner for crew in self._crews.values() for berth in crew.berths]
            runners += [self._spare] if self._spare else []
            crews = list(self._crews.values())
        for runner in runners:
            runner.kill("was stopped with its worker")
        for runner in runners:
            runner.join()
        for crew in crews:
            crew.permits.close()

    def _fetch(self, crew: _Crew, workspace_id: str, experiment_id: str) -> None:
        with crew.lock:
            if crew.code or crew.load_error:
                return
            try:
                registry = self._registry.using(workspace_id=workspace_id)
                experiment = registry.experiment(experiment_id, summary=False)
                code = experiment["plan"] and experiment["plan"]["code"]
                if not code:
                    raise ValueError("it has none")
                crew.code = experiment, Checkout(registry, self._cache, code["digest"])
            except (EvalfleetError, OSError, ValueError) as error:
                reason = f"Cannot unpack the experiment's code snapshot: {error}"
                if isinstance(error, OSError) and error.errno in NO_ROOM:
                    raise LoadError(reason) from None  # Not remembered: there may be room by the next trial.
                crew.load_error = reason

    def _loaded_berth(self, crew: _Crew, alone: bool, fresh: bool) -> _Berth:
        for tries_left in reversed(range(_LOAD_TRIES)):
            berth = self._board(crew, alone, fresh)
            berth.runner.loaded.wait()
            if berth.runner.ready:
                return berth
            self._leave(berth)
            death = berth.runner.death
            if berth.runner.load_error or not tries_left:
                assert death, "a runner that is not ready has died"
                died = f"The runner {death.how} while loading it.\n{death.printed[-2000:]}".rstrip()
                crew.load_error = berth.runner.load_error or died
        raise LoadError(crew.load_error)

    def _board(self, crew: _Crew, alone: bool, fresh: bool) -> _Berth:
        capacity = 1 if alone else TRIALS_PER_RUNNER
        with self._lock:
            if crew.load_error or crew.code is None or self._closed.is_set():
                raise LoadError(crew.load_error)
            usable = (
                b for b in crew.berths if b.alone == alone and b.trials < capacity and not b.runner.retired
            )
            if (berth := None if alone and fresh else next(usable, None)) is None:
                experiment, checkout = crew.code
                berth = _Berth(self._new_runner(), alone)
                berth.runner.assign(experiment, checkout.root, self._cwd or checkout.root, crew.permits)
                crew.berths.append(berth)
            berth.trials += 1
            return berth

    def _new_runner(self) -> Runner:
        spare, self._spare = self._spare, None
        return Runner() if spare is None or spare.retired else spare

    def _start_spare(self) -> None:
        with suppress(OSError):  # A trial that needs a runner will meet this error, and report it.
            self._spare = Runner()

    def _leave(self, berth: _Berth) -> None:
        with self._lock:
            berth.trials -= 1
            berth.used_at = time.monotonic()

    def _supervise(self) -> None:
        checked_at = time.monotonic()
        while not self._closed.wait(_CHECK_S):
            # If the worker was itself frozen, it has yet to read what its runners said meanwhile.
            was_frozen = time.monotonic() - checked_at > 1
            checked_at = time.monotonic()
            with self._lock:
                runners = [
                    runner for id_, crew in list(self._crews.items()) for runner in self._tend(id_, crew)
                ]
                # Not while a runner is loading, which it would slow.
                wanted = self._cwd is None and not (self._spare or self._closed.is_set())
                if wanted and all(runner.loaded.is_set() for runner in runners):
                    self._start_spare()
            for runner in runners:
                if was_frozen:
                    runner.heard_at = checked_at
                runner.check(self._memory_mb)

    def _tend(self, experiment_id: str, crew: _Crew) -> list[Runner]:
        """Let go of what is no longer needed, and give the runners that remain."""
        moment = time.monotonic()
        for berth in crew.berths:
            if not berth.trials and (berth.runner.retired or moment - berth.used_at > _IDLE_S):
                berth.runner.kill("was no longer needed")
        crew.berths = [berth for berth in crew.berths if berth.runner.death is None]
        if not crew.load_error:
            crew.used_at = moment
        # Forgetting a load error gives a worker whose packages have been mended another try.
        remembered = crew.load_error and moment - crew.used_at < _RELOAD_AFTER_S
        if not (crew.berths or crew.users or remembered):
            del self._crews[experiment_id]
            crew.permits.close()
            if crew.code:
                crew.code[1].close()
        return [berth.runner for berth in crew.berths]
