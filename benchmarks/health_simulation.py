"""Whether a flaky agent ever gets a second chance from the search for sick workers, and what a sick one costs.

    python -m benchmarks.health_simulation

Simulated workers run simulated trials through the functions with which the registry holds, checks and stores
their failures. A second chance is a trial whose first run failed through the agent's own fault, and whose result
is that of another run.
"""

import argparse
import heapq
import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from evalfleet_registry.store.health import exclusions, sickness
from evalfleet_registry.store.health.state import Health

WORKERS = ("a", "b", "c", "d")
SLOTS = 8
DISPATCH_S = 0.2
LEASE_S = 10
OWN, WORKERS_FAULT = "ValueError: the agent's own", "KeyError: 'API_KEY'"

_LONGEST_S = 100_000


class Run(NamedTuple):
    """One run of a trial, as a scenario sees it."""

    number: int
    worker: str
    now: float
    earlier_runs: int
    rng: random.Random


def _flaky(rate: float) -> Callable[[Run], bool]:
    return lambda run: run.rng.random() < rate


def _never(run: Run) -> bool:
    return False


class Scenario(NamedTuple):
    """When the agent fails by itself, and when a worker makes it fail."""

    agent_fails: Callable[[Run], bool] = _never
    worker_fails: Callable[[Run], bool] = _never


def _sick(*workers: str, rate: float = 1, from_s: float = 0) -> Callable[[Run], bool]:
    return lambda run: run.worker in workers and run.now >= from_s and run.rng.random() < rate


HEALTHY = {
    "2% flaky": Scenario(_flaky(0.02)),
    "20% flaky": Scenario(_flaky(0.2)),
    "60% flaky": Scenario(_flaky(0.6)),
    "Every tenth case fails only its first run": Scenario(
        lambda run: not (run.number % 10 or run.earlier_runs)
    ),
    "Blocks of 30 cases that fail 70% of the time": Scenario(
        lambda run: run.number % 300 < 30 and run.rng.random() < 0.7
    ),
    "The provider is down for 1 s in every 15": Scenario(lambda run: run.now % 15 > 14),
    "Every trial fails": Scenario(_flaky(1)),
}
SICK = {
    "One worker fails every trial": Scenario(worker_fails=_sick("a")),
    "Three workers do": Scenario(worker_fails=_sick("a", "b", "c")),
    "One does, from 20 s on": Scenario(worker_fails=_sick("a", from_s=20)),
    "One does, and the agent is 20% flaky": Scenario(_flaky(0.2), _sick("a")),
    "One fails half, and the agent is 20% flaky": Scenario(_flaky(0.2), _sick("a", rate=0.5)),
}


class Totals(NamedTuple):
    """Counts over some experiments."""

    trials: int
    own_failures: int
    """Trials whose first run failed through the agent's fault."""
    second_chances: int
    charged: int
    """Results that are a worker's fault."""
    healthy_excluded: int
    sick_excluded: int
    checks: int
    """Runs that were made only to check a worker."""


class _Experiment:
    """One experiment on the fleet. Failures end sooner than successes, as they do in life."""

    def __init__(self, scenario: Scenario, trials: int, rng: random.Random) -> None:
        self.health: Health = {"has_peers": True}
        self.errors: list[list[str | None]] = [[] for _ in range(trials)]
        """Of each run of each trial."""
        self.results: dict[int, int] = {}
        """Which run is each trial's result."""
        self.checks = 0
        self._scenario, self._rng = scenario, rng
        self._held: dict[int, int] = {}
        self._new, self._for_check = deque(range(trials)), list[int]()
        self._running: list[tuple[float, int, str]] = []

    def run(self) -> None:
        for tick in itertools.count():
            now = tick * DISPATCH_S
            assert now < _LONGEST_S, f"It never ended: {self.health}"
            self._start(now)
            while self._running and self._running[0][0] < now + DISPATCH_S:
                self._start(self._commit(*heapq.heappop(self._running)))
            self._review(now + DISPATCH_S)
            if len(self.results) == len(self.errors):
                return

    def _start(self, now: float) -> None:
        busy = Counter(worker for *_, worker in self._running)
        free = [worker for worker in WORKERS for _ in range(SLOTS - busy[worker])]
        excluded = {worker for worker in WORKERS if exclusions.of_worker(self.health, worker)}
        for worker in self._rng.sample(free, len(free)):
            checks = [n for n in self._for_check if sickness.checker_may_claim(self.health, worker, n)]
            if checks:
                self._for_check.remove(number := checks[0])
            elif self._new and worker not in excluded:
                number = self._new.popleft()
            else:
                continue
            run = Run(number, worker, now, len(self.errors[number]), self._rng)
            error = WORKERS_FAULT if self._scenario.worker_fails(run) else None
            error = error or (OWN if self._scenario.agent_fails(run) else None)
            self.errors[number].append(error)
            took_s = self._rng.lognormvariate(0, 0.5) * {None: 2, OWN: 0.5, WORKERS_FAULT: 0.05}[error]
            heapq.heappush(self._running, (now + took_s, number, worker))

    def _commit(self, now: float, number: int, worker: str) -> float:
        if number in self.results:
            return now
        error, index = self.errors[number][-1], len(self.errors[number]) - 1
        marks: Any = {"outcome": "error" if error else "ok", "error": error, "scorer_errors": {}}
        match sickness.note(self.health, worker, sickness.Ended(number, str(number), "", marks), now):
            case "store":
                self.results[number] = index
            case "hold":
                self._held[number] = index
            case "check":
                self.checks += 1
            case "run_again":
                self._new.appendleft(number)
        return now

    def _review(self, now: float) -> None:
        running, left = Counter(worker for *_, worker in self._running), len(self.errors) - len(self.results)
        orders = sickness.review(self.health, sickness.Situation(WORKERS, running, left, False, now, LEASE_S))
        self.results |= {number: self._held.pop(number) for number in orders.store}
        self._new.extendleft(orders.run_again)
        self._for_check = [number for number in self._for_check if number not in orders.store] + orders.check


def simulate(scenario: Scenario, experiments: int, trials: int, seed: int) -> Totals:
    rng, totals = random.Random(seed), Counter[str]()
    sick = {
        w for w in WORKERS if any(scenario.worker_fails(Run(0, w, _LONGEST_S, 0, rng)) for _ in range(50))
    }
    for _ in range(experiments):
        (experiment := _Experiment(scenario, trials, rng)).run()
        for number, errors in enumerate(experiment.errors):
            totals["own_failures"] += errors[0] == OWN
            totals["second_chances"] += errors[0] == OWN and experiment.results[number] > 0
            totals["charged"] += errors[experiment.results[number]] == WORKERS_FAULT
        for excluded in exclusions.listed(experiment.health):
            totals["sick_excluded" if excluded["worker_id"] in sick else "healthy_excluded"] += 1
        totals.update(trials=trials, checks=experiment.checks)
    return Totals(*(totals[name] for name in Totals._fields))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.health_simulation", description=__doc__)
    parser.add_argument("--experiments", type=int, default=25)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args(argv)
    print(
        "| Scenario | The agent's own failures | Second chances | Healthy workers excluded "
        "| Sick workers excluded | Results that are a worker's fault | Runs for checks |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, scenario in (HEALTHY | SICK).items():
        t = simulate(scenario, arguments.experiments, arguments.trials, arguments.seed)
        counts = t.own_failures, t.second_chances, t.healthy_excluded, t.sick_excluded, t.charged
        print(
            f"| {name} | {' | '.join(map('{:,}'.format, counts))} | {t.checks / t.trials:.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
