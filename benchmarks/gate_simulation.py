"""How often `--baseline previous` is red over months of nights, for an unchanged agent and for a worse one.

    python -m benchmarks.gate_simulation
    python -m benchmarks.gate_simulation --suite

Each night's trials go through the functions with which the registry chooses the baseline, pairs the cases, gives
the verdict and hands on the anchor. With `--suite`, a night is twenty experiments under one verdict.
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
from evalfleet_core.model.experiments import Gates
from evalfleet_core.suites.verdict import suite_verdict

NIGHTS = 30
TRIALS = 3
SCORES = {name: ScoreSpec(name) for name in ("first", "second", "third")}
DROP = 0.02
DRIFT_A_NIGHT = 0.002
DRIFTED = 0.03
SUITE_EVALS = 10
SUITE_ARMS = {"large": 0.0, "small": 0.03}
"""How far below the population each arm is when nothing is wrong."""
SUITE_DROP = 0.04
SUITE_SHARE = 1 / (SUITE_EVALS * len(SUITE_ARMS))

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


class SuiteRates(NamedTuple):
    false_alarms: float
    """The share of an unchanged suite's nights that are red."""
    drop_caught: float
    """The share of the nights with one arm broken on which that arm fails."""
    others_failed: float
    """The share of those nights on which any other experiment fails."""


class _Passed(NamedTuple):
    """A run that may be a baseline."""

    night: int
    setting: Setting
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


def _run(
    passed: dict[str, _Passed],
    night: int,
    cases: list[CaseSide],
    setting: Setting = _SETTING,
    alarm_share: float = 1,
) -> Judgement:
    """Judge a run against `previous`, and add it to its eval's `passed` if it may be a baseline."""
    own_id = " ".join([str(night), *setting.config.values()])

    def member(run_id: str) -> AnchorRun:
        return AnchorRun(run_id, SCORES, len(cases))

    eligible = [EligibleRun(run_id, run.setting, (run.night,)) for run_id, run in passed.items()]
    baseline = baselines.nearest(setting, len(cases), eligible, lambda _: len(cases), selected=False)
    anchor = [member(run_id) for run_id in passed[baseline].anchor] if baseline else []
    against = _paired(passed, baseline, anchor, cases) if baseline else None
    gates: Gates = {"baseline": baseline, "alarm_share": alarm_share}
    judgement = judge(_experiment(own_id, cases), gates, against)
    if baselines.is_eligible(judgement.verdict, None):
        handed = baselines.hand_on(anchor, member(baseline) if baseline else None, member(own_id))
        passed[own_id] = _Passed(night, setting, cases, handed)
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


def _member(passed: dict[str, _Passed], night: int, model: str, cases: list[CaseSide], share: float) -> Any:
    """Judge one arm of an eval, whose arms all have the same `passed`."""
    setting = Setting({"model": model}, ["model"], None, {}, sweep_keys=["model"])
    return {"status": "completed", "verdict": _run(passed, night, cases, setting, share).verdict}


def _failing(members: dict[str, Any]) -> set[str]:
    verdict = suite_verdict([_experiment(name, []) | member for name, member in members.items()])
    assert verdict is not None
    return set(verdict["failing"])


def simulate_suite(
    population: str, cases: int, months: int, seed: int, drop: float = SUITE_DROP, share: float = SUITE_SHARE
) -> SuiteRates:
    """Run each month unchanged, from an empty store. Each night is also judged with one arm, in turn, broken."""
    agent = _Agent(population, cases, seed)
    places = list(itertools.product(range(SUITE_EVALS), SUITE_ARMS))
    outcomes = []
    for _ in range(months):
        stores: list[dict[str, _Passed]] = [{} for _ in range(SUITE_EVALS)]
        for night in range(NIGHTS):
            number, model = places[night % len(places)]
            culprit = f"{number} {model}"
            broken = _member(dict(stores[number]), night, model, agent.night(SUITE_ARMS[model] + drop), share)
            members = {
                f"{number} {model}": _member(
                    stores[number], night, model, agent.night(SUITE_ARMS[model]), share
                )
                for number, model in places
            }
            if night:
                failing = _failing(members | {culprit: broken})
                outcomes.append((bool(_failing(members)), culprit in failing, bool(failing - {culprit})))
    return SuiteRates(*map(statistics.fmean, zip(*outcomes, strict=True)))


def _print_suite(months: int, sizes: Sequence[int], seed: int) -> None:
    print("| Agent | Cases | Unchanged: red nights | One arm broken: it fails | Another fails too |")
    print("|---|--:|--:|--:|--:|")
    for population in POPULATIONS:
        for cases in sizes:
            shares = map("{:.1%}".format, simulate_suite(population, cases, months, seed))
            print(f"| {' | '.join([population, f'{cases:,}', *shares])} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--months", type=int, default=100)
    parser.add_argument("--cases", type=int, nargs="+", default=[2000, 500, 100])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--suite", action="store_true")
    options = parser.parse_args(arguments)
    if min(options.months, *options.cases) < 1 or options.seed < 0:
        parser.error("--months and --cases must be at least 1, and --seed at least 0.")
    if options.suite:
        return _print_suite(options.months, options.cases, options.seed)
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
