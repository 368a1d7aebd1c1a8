"""How often `--baseline previous` is red over months of nights, for an unchanged agent and for a worse one.

    python -m benchmarks.gate_simulation
    python -m benchmarks.gate_simulation --suite

Each night's trials go through the functions with which the registry chooses the baseline, gives
the verdict and hands on the anchor. With `--suite`, a night is twenty experiments under one verdict.
"""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import nights
from benchmarks.nights import POPULATIONS, SCORES, Agent, Night
from evalfleet_core.gates import baselines
from evalfleet_core.gates.anchor import DriftBuilder
from evalfleet_core.gates.baselines import AnchorRun, EligibleRun, Setting
from evalfleet_core.gates.verdict import Against, Judgement, judge
from evalfleet_core.model.experiments import Gates
from evalfleet_core.suites.verdict import suite_verdict

NIGHTS = 30
DROP = 0.02
DRIFT_A_NIGHT = 0.002
DRIFTED = 0.03
SUITE_EVALS = 10
SUITE_ARMS = {"large": 0.0, "small": 0.03}
"""How far below the population each arm is when nothing is wrong."""
SUITE_DROP = 0.04
SUITE_SHARE = 1 / (SUITE_EVALS * len(SUITE_ARMS))

_SETTING = Setting({}, (), None, {})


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
    trials: Night
    anchor: list[str]


def _run(
    passed: dict[str, _Passed],
    night: int,
    trials: Night,
    setting: Setting = _SETTING,
    alarm_share: float = 1,
) -> Judgement:
    """Judge a run against `previous`, and add it to its eval's `passed` if it may be a baseline."""
    own_id, cases = " ".join([str(night), *setting.config.values()]), trials.shape[1]

    def member(run_id: str) -> AnchorRun:
        return AnchorRun(run_id, SCORES, cases)

    eligible = [EligibleRun(run_id, run.setting, (run.night,)) for run_id, run in passed.items()]
    baseline = baselines.nearest(setting, cases, eligible, lambda _: cases, selected=False)
    anchor = [member(run_id) for run_id in passed[baseline].anchor] if baseline else []
    against = _paired(passed, baseline, anchor, trials) if baseline else None
    gates: Gates = {"baseline": baseline, "alarm_share": alarm_share}
    judgement = judge(nights.experiment(own_id, cases), gates, against)
    if baselines.is_eligible(judgement.verdict, None):
        handed = baselines.hand_on(anchor, member(baseline) if baseline else None, member(own_id))
        passed[own_id] = _Passed(night, setting, trials, handed)
    return judgement


def _paired(passed: dict[str, _Passed], baseline: str, anchor: Sequence[AnchorRun], trials: Night) -> Against:
    pooled = [passed[run_id].trials for run_id in DriftBuilder(anchor, baseline, SCORES).needed]
    before = nights.means([passed[baseline].trials])
    return nights.against(baseline, before, nights.means(pooled) if pooled else None, nights.means([trials]))


def _is_red(judgement: Judgement) -> bool:
    return judgement.verdict["result"] != "pass"


def simulate(population: str, cases: int, months: int, seed: int) -> Rates:
    """Run each month three times from an empty store: unchanged, with a drop that stays, and with a drift."""
    agent = Agent(population, cases, seed)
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
        drifting = range(1, round(DRIFTED / DRIFT_A_NIGHT) + 1)
        *_, last = (_run(before, night, agent.night(night * DRIFT_A_NIGHT)) for night in drifting)
        drifts.append(_is_red(last))
    return Rates(
        *map(statistics.fmean, (map(_is_red, unchanged), first_nights, later_nights, drifts)),
        statistics.median(judgement.step["first"]["detectable_drop"] or 0 for judgement in unchanged),
    )


def _member(passed: dict[str, _Passed], night: int, model: str, trials: Night, share: float) -> Any:
    """Judge one arm of an eval, whose arms all have the same `passed`."""
    setting = Setting({"model": model}, ["model"], None, {}, sweep_keys=["model"])
    return {"status": "completed", "verdict": _run(passed, night, trials, setting, share).verdict}


def _failing(members: dict[str, Any]) -> set[str]:
    verdict = suite_verdict([nights.experiment(name, 0) | member for name, member in members.items()])
    assert verdict is not None
    return set(verdict["failing"])


def simulate_suite(
    population: str, cases: int, months: int, seed: int, drop: float = SUITE_DROP, share: float = SUITE_SHARE
) -> SuiteRates:
    """Run each month unchanged, from an empty store. Each night is also judged with one arm, in turn, broken."""
    agent = Agent(population, cases, seed)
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
