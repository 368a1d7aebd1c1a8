"""How often the regression gate fails an unchanged agent, and how often it catches a drop.

    python -m benchmarks.gate_simulation

Each night draws a baseline, an unchanged candidate, and a candidate whose first score is 2 points lower, and
gives every case to the gate that `evalfleet compare` uses.
"""

import argparse
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evalfleet_core.gates.regression import Pairs, decide

TRIALS = 3
SCORES = ("first", "second", "third")

# Each case's chance of passing a trial, before and after the drop, and the share of cases that have it.
POPULATIONS = {
    "uniform": [(0.95, 0.93, 1.0)],
    "mixed": [(1.0, 1.0, 0.88), (0.0, 0.0, 0.02), (0.7, 0.5, 0.10)],
}


class Rates(NamedTuple):
    false_alarms: float
    caught: float
    per_case_false_alarms: float
    detectable_drop: float
    """The median of what the gate stated on unchanged nights."""


def simulate(population: str, cases: int, nights: int, seed: int) -> Rates:
    generator = np.random.default_rng([seed, cases, list(POPULATIONS).index(population)])
    before, after, shares = zip(*POPULATIONS[population], strict=True)
    sizes = np.diff(np.round(np.cumsum([0, *shares]) * cases)).astype(int)
    usual, lowered = np.repeat(before, sizes), np.repeat(after, sizes)

    def draw(chances: np.ndarray) -> list[float]:
        return (generator.binomial(TRIALS, chances) / TRIALS).tolist()

    false_alarms = caught = per_case_false_alarms = 0
    detectable = []
    for _ in range(nights):
        baseline = {name: draw(usual) for name in SCORES}
        unchanged = {name: _paired(baseline[name], draw(usual)) for name in SCORES}
        worse = unchanged | {"first": _paired(baseline["first"], draw(lowered))}
        verdict = decide(unchanged)
        false_alarms += verdict["verdict"] != "pass"
        detectable.append(verdict["scores"]["first"]["detectable_drop"])
        per_case_false_alarms += decide(unchanged, per_case=True)["verdict"] != "pass"
        # A false alarm in another score would fail the gate too, but is not a catch.
        caught += decide(worse)["scores"]["first"]["verdict"] == "regression"
    return Rates(
        false_alarms / nights, caught / nights, per_case_false_alarms / nights, statistics.median(detectable)
    )


def _paired(baseline: Sequence[float], candidate: Sequence[float]) -> Pairs:
    pairs = Pairs()
    for before, after in zip(baseline, candidate, strict=True):
        pairs.add(before, after)
    return pairs


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nights", type=int, default=1000)
    parser.add_argument("--cases", type=int, nargs="+", default=[2000, 500, 100])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(arguments)
    if min(options.nights, *options.cases) < 1 or options.seed < 0:
        parser.error("--nights and --cases must be at least 1, and --seed at least 0.")
    print(
        "| Agent | Cases | False alarms | Drop caught | Stated detectable drop | False alarms with `--per-case` |"
    )
    print("|---|---|---|---|---|---|")
    for population in POPULATIONS:
        for cases in options.cases:
            rates = simulate(population, cases, options.nights, options.seed)
            print(
                f"| {population} | {cases:,} | {rates.false_alarms:.1%} | {rates.caught:.1%} "
                f"| {rates.detectable_drop:.3f} | {rates.per_case_false_alarms:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
