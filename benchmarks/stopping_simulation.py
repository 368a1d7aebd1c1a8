"""How often `--stop-early` is wrong, and how many trials it takes.

    python -m benchmarks.stopping_simulation

Each night has a new baseline and anchor. Its trials go through a pool of slots in the registry's order, and the
registry's own functions take the looks and give the verdict.
"""

import argparse
import heapq
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import nights
from benchmarks.nights import TRIALS, Agent, Night
from evalfleet_core.gates.baselines import ANCHOR_RUNS
from evalfleet_core.gates.stopping import looks
from evalfleet_core.gates.stopping.order import Order
from evalfleet_core.gates.verdict import Against, judge
from evalfleet_core.model.experiments import Gates

CASES = 2000
STOP_EARLY = 0.02
DROPS = 0, 0.02, 0.1
SLOTS = 64


class Scenario(NamedTuple):
    population: str
    earlier_runs: int
    """1 is a baseline alone, and more are an anchor too."""
    failures_slower: float = 1
    """How many times as long a trial takes if it fails."""


SCENARIOS = {
    "uniform, a baseline alone": Scenario("uniform", 1),
    "uniform, with an anchor": Scenario("uniform", ANCHOR_RUNS),
    "uniform, failures 10 times as slow": Scenario("uniform", ANCHOR_RUNS, 10),
    "mixed, hard cases last": Scenario("mixed", ANCHOR_RUNS),
}


class Rates(NamedTuple):
    red: float
    trials: float
    time: float
    """As a share of the time that the whole run would take, in the same pool."""


def simulate(scenario: Scenario, drop: float, count: int, seed: int) -> Rates:
    agent = Agent(scenario.population, CASES, seed)
    outcomes = [_night(agent, scenario, drop) for _ in range(count)]
    return Rates(*map(statistics.fmean, zip(*outcomes, strict=True)))


def _night(agent: Agent, scenario: Scenario, drop: float) -> tuple[bool, int, float]:
    earlier = [agent.night() for _ in range(scenario.earlier_runs)]
    # The anchor is the first passing runs, and the baseline a later one.
    baseline = nights.means([agent.night()] if len(earlier) > 1 else earlier)
    anchor = nights.means(earlier) if len(earlier) > 1 else None
    tonight, total = agent.night(drop), CASES * TRIALS
    gates: Gates = {"baseline": "before", "stop_early": STOP_EARLY}
    order = Order(CASES, TRIALS, int(agent.generator.integers(2**32)))
    positions, trials = np.divmod(order.numbers(range(total)), TRIALS)
    durations = np.where(tonight[trials, positions].all(axis=1), 1, scenario.failures_slower)
    durations = durations * agent.generator.uniform(0.5, 1.5, total)

    run = nights.experiment("tonight", CASES)
    run["plan"]["gates"] = gates
    state, finished, sent, elapsed = (
        looks.first(gates, CASES, TRIALS),
        np.zeros((TRIALS, CASES), bool),
        0,
        0.0,
    )
    assert state is not None
    while True:
        elapsed += _pool_time(durations[sent : state["until"]])
        sent = run["progress"]["done"] = state["until"]
        finished[trials[:sent], positions[:sent]] = True
        paired = _paired(baseline, anchor, tonight, finished)
        if sent == total or "stopped" in (state := looks.take(state, run, paired, ())):
            break
    verdict = judge(run, looks.final_gates(gates, state), paired).verdict
    return verdict["result"] != "pass", sent, elapsed / (durations.sum() / SLOTS)


def _paired(baseline: np.ndarray, anchor: np.ndarray | None, tonight: Night, finished: np.ndarray) -> Against:
    counts = finished.sum(axis=0)
    seen = counts > 0
    means = (tonight & finished[..., None]).sum(axis=0)[seen] / counts[seen, None]
    return nights.against("before", baseline[seen], None if anchor is None else anchor[seen], means)


def _pool_time(durations: np.ndarray) -> float:
    """Return when the last of these trials ends, if each starts as soon as a slot is free."""
    free_at = [0.0] * SLOTS
    for duration in durations.tolist():
        heapq.heapreplace(free_at, free_at[0] + duration)
    return max(free_at)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nights", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(arguments)
    if options.nights < 1 or options.seed < 0:
        parser.error("--nights must be at least 1, and --seed at least 0.")
    print("| Agent | Drop | Red nights | Trials of 6,000 | Share of the time |")
    print("|---|--:|--:|--:|--:|")
    for name, scenario in SCENARIOS.items():
        for drop in DROPS:
            # The hard cases of `mixed` have only 7 points to lose.
            drop = min(drop, 0.07) if scenario.population == "mixed" else drop
            red, trials, time = simulate(scenario, drop, options.nights, options.seed)
            print(f"| {name} | {drop:g} | {red:.1%} | {trials:,.0f} | {time:.0%} |", flush=True)


if __name__ == "__main__":
    main()
