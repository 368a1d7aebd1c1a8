"""Deciding on fresh trials whether cases that fell are a regression, where they are too few for the test.

The cases were chosen for having fallen, so their stored trials are no evidence. Each round is tested on its own trials
alone, which were drawn after its cases were chosen.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from evalfleet_core.base.figures import count
from evalfleet_core.fresh.model import Confirmation
from evalfleet_core.fresh.trials import (
    Batch,
    CannotRun,
    Draw,
    Fall,
    Split,
    chance_of,
    on_both_sides,
    trials_to_show,
    varies,
    worst_first,
)
from evalfleet_core.gates.regression import ALPHA, Pairs, exceeds
from evalfleet_core.model.comparison import ScoreDecision

CONFIRM_ALPHA = 0.015
"""What the step and the drift leave of 5%. The two rounds, and the test of a drop on both sides, have a third each."""
MAX_CASES = 500

_LEAST_BUDGET = 100
_FIRST_ROUND = 0.6
"""Its share of the trials that are left."""
_FEWEST_TRIALS = 3
_MOST_TRIALS = 20
_LEAST_GAP = 0.3
_CASES_LISTED = 100


def most_trials(run_trials: int) -> int:
    return max(_LEAST_BUDGET, run_trials // 10)


def in_doubt(rows: Mapping[str, ScoreDecision], scores: Mapping[str, Pairs], tolerance: float) -> list[str]:
    """Name the scores in which cases fell, and the test found neither a drop nor a gain. `rows` are by test alone."""

    def has_gained(name: str) -> bool:
        return scores[name].drop < 0 and (rows[name]["adjusted_p_value"] or 0) < ALPHA

    return [
        name
        for name, pairs in scores.items()
        if rows[name]["verdict"] == "pass" and pairs.regressed and not has_gained(name)
        if not tolerance or exceeds(pairs.drop, tolerance)
    ]


def skipped(baseline_id: str, tolerance: float, scores: Sequence[str] = ()) -> Confirmation:
    """Return a confirmation without trials, under which the tests alone decide."""
    return {
        "result": "skipped",
        "baseline": baseline_id,
        "tolerance": tolerance,
        "scores": list(scores),
        "reasons": {},
        "warnings": [],
        "cases": [],
        "trials": 0,
        "cost_usd": 0,
        "experiments": [],
    }


def unconfirmed(blank: Confirmation, why: str) -> Confirmation:
    fell = f"too few cases fell in {', '.join(blank['scores'])} for the test to decide"
    warning = f"The verdict is unconfirmed: {fell}, and no fresh trials did. {why}"
    return {**blank, "result": "unconfirmed", "warnings": [warning]}


def confirm(
    blank: Confirmation,
    falls: Sequence[Fall],
    scores: Mapping[str, Pairs],
    budget: int,
    share: float,
    draw: Draw,
    drift: Mapping[str, Pairs] | None = None,
) -> Confirmation:
    """Decide the scores that `blank` has in doubt, on at most `budget` trials and that `share` of `CONFIRM_ALPHA`."""
    rounds = _Rounds(draw, budget, CONFIRM_ALPHA * share / 3 / len(blank["scores"]))
    try:
        rounds.run(worst_first(falls), scores, drift or {})
    except CannotRun as error:
        return unconfirmed(blank, str(error))
    listed = [
        fall.listed(*rounds.values[_key(fall)], _key(fall) in rounds.confirmed) for fall in rounds.tried
    ]
    listed.sort(key=lambda case: (not case["confirmed"], -case["trials"]))
    return {
        **blank,
        "result": "regression" if rounds.reasons else "pass",
        "reasons": rounds.reasons,
        "warnings": rounds.warnings,
        "cases": listed[:_CASES_LISTED],
    }


class _Rounds:
    """Fresh trials so far, and what they have shown."""

    def __init__(self, draw: Draw, budget: int, alpha: float) -> None:
        self._draw, self._left, self._alpha = draw, budget, alpha
        self.tried: list[Fall] = []
        self.values: dict[tuple[str, str], tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        """Each fall's fresh values: the baseline's, and the candidate's."""
        self.confirmed: set[tuple[str, str]] = set()
        self.reasons: dict[str, str] = {}
        self.warnings: list[str] = []

    def run(self, falls: list[Fall], scores: Mapping[str, Pairs], drift: Mapping[str, Pairs]) -> None:
        if len(_ids(falls)) > self._fitting(_FIRST_ROUND):
            falls = self._screen(_first(falls, self._left // 2))
        if not (falls := _first(falls, self._fitting(_FIRST_ROUND))):
            return
        enough = trials_to_show(self._alpha)
        splits = self._round("first", falls, _FIRST_ROUND, enough)
        # A drop that both sides show is as clear as any, though there is no gap between them.
        gaps = [1.0 if self._is_stuck(fall) else split.gap for fall, split in zip(falls, splits, strict=True)]
        ranked = sorted(zip(gaps, falls, strict=True), key=lambda pair: -pair[0])
        kept = [fall for gap, fall in ranked if gap >= max(_LEAST_GAP, max(gaps) * 0.6)]
        if kept and not self.reasons:
            most = _MOST_TRIALS if any(map(self._is_stuck, kept)) else 2 * enough
            self._round("second", _first(kept, self._fitting(1)), 1, max(most, enough))
        if not self.reasons:
            for name, own in _by_score(filter(self._is_stuck, falls)).items():
                # Cases that are below the anchor, and no worse tonight, have come and gone over passing nights.
                has_varied = name in drift and drift[name].regressed > scores[name].regressed
                self._test_both_sides(name, own, scores[name].improved, has_varied)

    def _fitting(self, share: float) -> int:
        """Count the cases that a round has room for."""
        return int(self._left * share) // (2 * _FEWEST_TRIALS)

    def _screen(self, falls: list[Fall]) -> list[Fall]:
        """Keep those that fall once more on the candidate's code. It decides nothing, and is cheap."""
        batch = Batch("screen", "candidate", tuple(_ids(falls)), 1)
        (drawn,) = self._draw([batch])
        self._left -= batch.size
        self.tried = falls
        for fall in falls:
            self.values[_key(fall)][1].extend(fall.values(drawn))
        return [fall for fall in falls if all(exceeds(fall.before, value) for value in fall.values(drawn))]

    def _round(self, step: str, falls: list[Fall], share: float, most: int) -> list[Split]:
        ids = _ids(falls)
        trials = min(most, int(self._left * share) // (2 * len(ids)))
        sides = on_both_sides(self._draw, step, ids, trials)
        self._left -= 2 * trials * len(ids)
        self.tried = self.tried or falls
        splits = {}
        for fall in falls:
            before, after = map(fall.values, sides)
            self.values[_key(fall)][0].extend(before)
            self.values[_key(fall)][1].extend(after)
            splits[_key(fall)] = Split.of(before, after)
        for name, own in _by_score(falls).items():
            found = [splits[_key(fall)] for fall in own]
            if not any(split.baseline and split.candidate for split in found):
                raise CannotRun(f"They gave no value for {name} on one side.")
            if (chance := chance_of(found)) < self._alpha:
                worse = [fall for fall in own if splits[_key(fall)].gap > 0]
                self.confirmed.update(map(_key, worse))
                self.reasons[name] = (
                    f"{name} is worse in {count(len(worse), 'case')}, and fresh trials confirm it: "
                    f"{trials} of each on this run's code, and {trials} on the baseline's. "
                    f"The p-value is {max(chance, 1e-300):.2g}."
                )
        return list(splits.values())

    def _is_stuck(self, fall: Fall) -> bool:
        """Say whether the drop has shown in every fresh trial, on both sides."""
        before, after = self.values[_key(fall)]
        return bool(before and after) and exceeds(fall.before, max(before + after))

    def _test_both_sides(self, name: str, stuck: list[Fall], risen: int, has_varied: bool) -> None:
        """Fail a drop that the baseline's code shows too, unless the baseline's own trials may have been luck.

        Only an agent that is seen to vary can have had luck, and luck makes as many cases rise as fall.
        """
        own = [fall for fall in self.tried if fall.score == name]
        varied = any(fall.varied or any(map(varies, self.values[_key(fall)])) for fall in own)
        lucky = risen + 1 if risen or varied or has_varied else 0
        chances = sorted(self._chance_of_luck(fall) * lucky for fall in stuck)
        # Where that many are expected, this bounds the chance of at least so many.
        chance = len(stuck) * min(
            math.prod(expected / (at + 1) for at in range(seen)) for seen, expected in enumerate(chances, 1)
        )
        shown = (
            f"{name} is worse in {count(len(stuck), 'case')} in every fresh trial, on the baseline's code too"
        )
        if chance < self._alpha:
            self.confirmed.update(map(_key, stuck))
            self.reasons[name] = f"{shown}, so something outside the project has changed."
        else:
            self.warnings.append(f"{shown}. The agent varies, so the baseline may have been lucky there.")

    def _chance_of_luck(self, fall: Fall) -> float:
        """Return the chance of so many bad trials in a row, going by the case's stored ones: Pólya's urn."""
        fresh = [value for side in self.values[_key(fall)] for value in side]
        good = max(1, sum(exceeds(value, max(fresh)) for value in fall.stored))
        bad = max(1, len(fall.stored) - good)
        return math.prod((bad + drawn) / (good + bad + drawn) for drawn in range(len(fresh)))


def _key(fall: Fall) -> tuple[str, str]:
    return fall.case_id, fall.score


def _ids(falls: Iterable[Fall]) -> list[str]:
    return list(dict.fromkeys(fall.case_id for fall in falls))


def _first(falls: Sequence[Fall], cases: int) -> list[Fall]:
    chosen = set(_ids(falls)[: min(cases, MAX_CASES)])
    return [fall for fall in falls if fall.case_id in chosen]


def _by_score(falls: Iterable[Fall]) -> dict[str, list[Fall]]:
    grouped = defaultdict(list)
    for fall in falls:
        grouped[fall.score].append(fall)
    return grouped
