"""How often `--baseline previous` is red over months of nights, for an unchanged agent and for a worse one.

    python -m benchmarks.gate_simulation

Each night's trials go through the functions with which the registry chooses the baseline, pairs the cases, gives
the verdict and hands on the anchor.
"""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.gates import baselines
from evalfleet_core.gates.anchor import DriftBuilder
from evalfleet_core.gates.baselines import AnchorRun, EligibleRun, Setting
from evalfleet_core.gates.findings import CaseSide, FindingsBuilder
from evalfleet_core.gates.verdict import Against, Judgement, judge

NIGHTS = 30
TRIALS = 3
SCORES = {name: ScoreSpec(name) for name in ("first", "second", "third")}
DROP = 0.02
DRIFT_A_NIGHT = 0.002
DRIFTED = 0.03

# For each kind of case: its share, its chance of passing a trial, and what that loses per point of the mean.
POPULATIONS = {
    "uniform": [(1.0, 0.95, 1)],
    "mixed": [(0.88, 1.0, 0), (0.02, 0.0, 0), (0.10, 0.7, 10)],
}

_SETTING = Setting({}, (), None, {})
_TRIAL_KINDS: list[Any] = [
    {"outcome": "ok", "scores": dict(zip(SCORES, values, strict=True)), "scorer_errors": {}}
    for values in itertools.product((0.0, 1.0), repeat=len(SCORES))
]


class Rates(NamedTuple):
    false_alarms: float
    """The share of an unchanged agent's nights that are red."""
    drop_caught: float
    """The share of months in which the drop is red on its first night."""
    drop_stays_red: float
    """The share of the nights after that one that are red."""
    drift_caught: float
    """The share of months in which the drift is red on the night that it reaches `DRIFTED`."""
    detectable_drop: float
    """The median of what the gate stated on unchanged nights."""


class _Passed(NamedTuple):
    """A night that may be a baseline."""

    night: int
    cases: list[CaseSide]
    anchor: list[str]


class _Agent:
    """Draws a night's trials."""

    def __init__(self, population: str, cases: int, seed: int) -> None:
        self.generator = np.random.default_rng([seed, cases, list(POPULATIONS).index(population)])
        shares, chances, losses = zip(*POPULATIONS[population], strict=True)
        sizes = np.diff(np.round(np.cumsum([0, *shares]) * cases)).astype(int)
        self._chances, self._losses = np.repeat(chances, sizes), np.repeat(losses, sizes)

    def night(self, lower_by: float = 0) -> list[CaseSide]:
        """Return each case's trials. Only the first score is lowered."""
        chances = np.stack([self._chances - lower_by * self._losses, self._chances, self._chances], axis=-1)
        passes = self.generator.random((TRIALS, *chances.shape)) < chances
        kinds = (passes @ [4, 2, 1]).T.tolist()
        return [CaseSide([_TRIAL_KINDS[kind] for kind in trials], None) for trials in kinds]


def _run(passed: dict[str, _Passed], night: int, cases: list[CaseSide]) -> Judgement:
    """Judge a night against `previous`, and add it to `passed` if it may be a baseline."""

    def member(run_id: str) -> AnchorRun:
        return AnchorRun(run_id, SCORES, len(cases))

    eligible = [EligibleRun(run_id, _SETTING, (run.night,)) for run_id, run in passed.items()]
    baseline = baselines.nearest(_SETTING, len(cases), eligible, lambda _: len(cases), selected=False)
    anchor = [member(run_id) for run_id in passed[baseline].anchor] if baseline else []
    against = _paired(passed, baseline, anchor, cases) if baseline else None
    judgement = judge(_experiment(str(night), cases), {"baseline": baseline}, against)
    if baselines.is_eligible(judgement.verdict, None):
        handed = baselines.hand_on(anchor, member(baseline) if baseline else None, member(str(night)))
        passed[str(night)] = _Passed(night, cases, handed)
    return judgement


def _paired(
    passed: dict[str, _Passed], baseline: str, anchor: Sequence[AnchorRun], cases: list[CaseSide]
) -> Against:
    step, drift = FindingsBuilder(SCORES, SCORES), DriftBuilder(anchor, baseline, SCORES)
    for number, side in enumerate(cases):
        step.add(str(number), passed[baseline].cases[number], side)
        drift.add({run_id: passed[run_id].cases[number] for run_id in drift.needed}, side)
    found = step.document()
    listed: Any = {kind: {"count": len(ids), "items": []} for kind, ids in found["ranked"].items()}
    listed["paired"] = found["paired"]
    return Against(_experiment(baseline, cases), SCORES, SCORES, listed, step.scores, drift.scores, {})


def _experiment(run_id: str, cases: list[CaseSide]) -> Any:
    """Return a run without a summary, which only the gates on errors and limits would read."""
    progress = {"total": TRIALS * len(cases)}
    return {"experiment_id": run_id, "name": "nightly", "plan": None, "summary": None, "progress": progress}


def _is_red(judgement: Judgement) -> bool:
    return judgement.verdict["result"] != "pass"


def simulate(population: str, cases: int, months: int, seed: int) -> Rates:
    """Run each month three times from an empty store: unchanged, with a drop that stays, and with a drift."""
    agent = _Agent(population, cases, seed)
    unchanged: list[Judgement] = []
    first_nights, later_nights, drifts = [], [], []
    for _ in range(months):
        passed: dict[str, _Passed] = {}
        unchanged += [_run(passed, night, agent.night()) for night in range(NIGHTS)][1:]

        broken_on = int(agent.generator.integers(1, NIGHTS - 1))
        before = {run_id: run for run_id, run in passed.items() if run.night < broken_on}
        first, *later = (
            _is_red(_run(before, night, agent.night(DROP))) for night in range(broken_on, NIGHTS)
        )
        first_nights.append(first)
        later_nights += later

        # The drift starts at once, so that it is in the anchor too, which is the hardest case.
        before = {"0": passed["0"]}
        nights = range(1, round(DRIFTED / DRIFT_A_NIGHT) + 1)
        *_, last = (_run(before, night, agent.night(night * DRIFT_A_NIGHT)) for night in nights)
        drifts.append(_is_red(last))
    return Rates(
        *map(statistics.fmean, (map(_is_red, unchanged), first_nights, later_nights, drifts)),
        statistics.median(judgement.step["first"]["detectable_drop"] or 0 for judgement in unchanged),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--months", type=int, default=100)
    parser.add_argument("--cases", type=int, nargs="+", default=[2000, 500, 100])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(arguments)
    if min(options.months, *options.cases) < 1 or options.seed < 0:
        parser.error("--months and --cases must be at least 1, and --seed at least 0.")
    print(
        "| Agent | Cases | Unchanged: red nights | Drop: red at once | Drop: red nights after "
        "| Drift: red at 3 points | Stated detectable drop |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for population in POPULATIONS:
        for cases in options.cases:
            *shares, detectable_drop = simulate(population, cases, options.months, options.seed)
            cells = [population, f"{cases:,}", *map("{:.1%}".format, shares), f"{detectable_drop:.3f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
