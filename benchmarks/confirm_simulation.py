"""How often a night is red once fresh trials confirm the cases that fell, for an unchanged agent and a broken one.

    python -m benchmarks.confirm_simulation

Each night goes through the functions with which the registry pairs the cases, tests the step and the drift, asks for
fresh trials, decides on them and hands on the anchor. Only the agent is made up. Each row starts from an empty store
every 25 nights, so it has its share of nights with a short history.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.fresh import confirming
from evalfleet_core.fresh.trials import Batch, Drawn, falls_of
from evalfleet_core.gates import baselines
from evalfleet_core.gates.anchor import DriftBuilder
from evalfleet_core.gates.baselines import AnchorRun
from evalfleet_core.gates.findings import CaseSide, FindingsBuilder
from evalfleet_core.gates.verdict import Against, judge
from evalfleet_core.model.experiments import Gates

NIGHTS_A_STORE = 25
SCORES = {"passed": ScoreSpec("passed")}

AGENTS: dict[str, Callable[[random.Random], float]] = {
    "steady": lambda _: 1.0,
    "0.95": lambda _: 0.95,
    "0.8": lambda _: 0.8,
    "0.5": lambda _: 0.5,
    "spread": lambda generator: generator.random(),
    "hard cases": lambda generator: 0.05 if generator.random() < 0.2 else 1.0,
}
"""How each kind of agent's cases get their chance of passing."""

_SCALES = {name: spec.scale for name, spec in SCORES.items()}
_TRIALS: list[Any] = [
    {"outcome": "ok", "scores": {"passed": value}, "scorer_errors": {}} for value in (0.0, 1.0)
]


class Row(NamedTuple):
    agent: str
    cases: int
    broken: int = 0
    """How many of the cases that pass most often now never do."""
    outside: bool = False
    """Whether they fail on the baseline's code too."""
    trials: int = 1
    suite: int = 1
    """How many such evals run each night."""


ROWS = [
    *(Row(agent, cases) for agent in ("0.8", "0.5", "spread", "hard cases") for cases in (10, 20, 50)),
    Row("0.8", 20, trials=3),
    Row("0.95", 500),
    Row("0.8", 10, suite=10),
    Row("steady", 10, 1),
    Row("steady", 30, 5),
    Row("steady", 2000, 5),
    Row("steady", 10, 1, outside=True),
    Row("steady", 10, 1, suite=10),
    Row("0.8", 10, 1),
    Row("0.8", 30, 5),
    Row("0.8", 30, 5, outside=True),
    Row("0.95", 500, 5),
]


class Night(NamedTuple):
    is_red: bool
    is_red_unconfirmed: bool
    """What `--no-confirm` would have said of the same trials."""
    fresh_trials: int


class _Eval:
    """One eval's agent, and its passing runs."""

    def __init__(self, row: Row, generator: random.Random) -> None:
        self._row, self._generator = row, generator
        self._chances = sorted((AGENTS[row.agent](generator) for _ in range(row.cases)), reverse=True)
        self._passed = {"0": self._run(0)}
        self._baseline, self._anchor = "0", ["0"]

    def _case(self, number: int, trials: int, broken: int) -> list[Any]:
        chance = self._chances[number] * (number >= broken)
        return [_TRIALS[self._generator.random() < chance] for _ in range(trials)]

    def _run(self, broken: int) -> list[CaseSide]:
        return [
            CaseSide(self._case(number, self._row.trials, broken), None) for number in range(self._row.cases)
        ]

    def night(self, broken: int) -> Night:
        """Judge a run. If it is of the unchanged agent, and passes, it is the next one's baseline."""
        row, own_id, cases, spent = self._row, str(len(self._passed)), self._run(broken), []

        def draw(batches: Sequence[Batch]) -> list[Drawn]:
            spent.extend(batch.size for batch in batches)
            fails = {"candidate": broken, "baseline": broken * row.outside}
            return [
                {
                    case_id: self._case(int(case_id), batch.trials, fails[batch.side])
                    for case_id in batch.case_ids
                }
                for batch in batches
            ]

        against, fell = self._paired(cases)
        run, blank = self._experiment(own_id), confirming.skipped(self._baseline, 0)
        gates: Gates = {"baseline": self._baseline, "alarm_share": 1 / row.suite}
        judged = judge(run, gates, against, confirmation=blank)
        blank["scores"] = confirming.in_doubt(judged.step, against.step, 0)
        if judged.verdict["result"] == "pass" and blank["scores"]:
            falls = [fall for case_id in fell for fall in self._falls(case_id, cases)]
            budget = confirming.most_trials(row.cases * row.trials)
            found = confirming.confirm(
                blank, falls, against.step, budget, gates["alarm_share"], draw, against.drift
            )
            assert sum(spent) <= budget
            judged = judge(run, gates, against, confirmation=found)
        if not broken and baselines.is_eligible(judged.verdict, None):
            members = list(map(self._member, self._anchor))
            self._anchor = baselines.hand_on(members, self._member(self._baseline), self._member(own_id))
            self._passed[own_id], self._baseline = cases, own_id
        by_mean = judge(run, gates, against).verdict
        return Night(judged.verdict["result"] != "pass", by_mean["result"] != "pass", sum(spent))

    def _paired(self, cases: list[CaseSide]) -> tuple[Against, list[str]]:
        step = FindingsBuilder(SCORES, SCORES)
        drift = DriftBuilder(list(map(self._member, self._anchor)), self._baseline, SCORES)
        for number, side in enumerate(cases):
            step.add(str(number), self._passed[self._baseline][number], side)
            drift.add({run_id: self._passed[run_id][number] for run_id in drift.needed}, side)
        found = step.document()
        listed: Any = {kind: {"count": len(ids), "items": []} for kind, ids in found["ranked"].items()}
        listed["paired"] = found["paired"]
        against = Against(
            self._experiment(self._baseline), SCORES, SCORES, listed, step.scores, drift.scores, {}
        )
        return against, found["ranked"]["regressed"]

    def _falls(self, case_id: str, cases: list[CaseSide]) -> Any:
        """Return a case's falls. The anchor counts as other code, as it does where any file changes each day."""
        number, earlier = int(case_id), [run_id for run_id in self._anchor if run_id != self._baseline]
        other = [trial for run_id in earlier for trial in self._passed[run_id][number].trials]
        return falls_of(
            case_id, _SCALES, self._passed[self._baseline][number].trials, cases[number].trials, (), other
        )

    def _member(self, run_id: str) -> AnchorRun:
        return AnchorRun(run_id, SCORES, self._row.cases)

    def _experiment(self, run_id: str) -> Any:
        progress = {"total": self._row.cases * self._row.trials}
        return {
            "experiment_id": run_id,
            "name": "nightly",
            "plan": None,
            "summary": None,
            "progress": progress,
        }


def simulate(row: Row, nights: int, seed: int) -> tuple[float, float, float]:
    """Return the share of red nights, that share under `--no-confirm`, and the fresh trials of an average night.

    With broken cases, each night is a new break of the suite's first eval, and only that one is judged.
    """
    generator, found = random.Random(f"{seed} {row}"), []
    for number in range(nights):
        if number % NIGHTS_A_STORE == 0:
            evals = [_Eval(row, generator) for _ in range(1 if row.broken else row.suite)]
        elif row.broken and row.agent != "steady":
            evals[0].night(0)
        red, by_mean, trials = zip(*(one.night(row.broken) for one in evals), strict=True)
        found.append((any(red), any(by_mean), sum(trials)))
    red_share, by_mean_share, fresh_trials = map(statistics.fmean, zip(*found, strict=True))
    return red_share, by_mean_share, fresh_trials


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nights", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(arguments)
    if options.nights < 1:
        parser.error("--nights must be at least 1.")
    print("| Agent | Cases | Broken | Red nights | With `--no-confirm` | Fresh trials a night |")
    print("|---|--:|--:|--:|--:|--:|")
    for row in ROWS:
        red, by_mean, trials = simulate(row, options.nights, options.seed)
        agent = (
            row.agent
            + f", {row.trials} trials" * (row.trials > 1)
            + f", suite of {row.suite}" * (row.suite > 1)
        )
        broken = f"{row.broken}{', outside' * row.outside}"
        print(
            f"| {agent} | {row.cases:,} | {broken} | {red:.1%} | {by_mean:.1%} | {trials:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
