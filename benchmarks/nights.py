"""Simulated nights of an agent, and their pairing with earlier ones.

The registry pairs a case at a time, which would take a simulation hours. Here NumPy takes the same sums at once,
and a test holds the two to the same result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.gates.regression import Pairs
from evalfleet_core.gates.verdict import Against

TRIALS = 3
SCORES = {name: ScoreSpec(name) for name in ("first", "second", "third")}

# For each kind of case, in the order of the file: its share, its chance of passing a trial, and what that loses
# per point of the mean.
POPULATIONS = {
    "uniform": [(1.0, 0.95, 1)],
    "mixed": [(0.88, 1.0, 0), (0.02, 0.0, 0), (0.10, 0.7, 10)],
}

Night = np.ndarray
"""Whether each trial passed, by trial, case and score."""

_NO_RESULTS = summarize((), {})


class Agent:
    """Draws a night's trials."""

    def __init__(self, population: str, cases: int, seed: int) -> None:
        self.generator = np.random.default_rng([seed, cases, list(POPULATIONS).index(population)])
        shares, chances, losses = zip(*POPULATIONS[population], strict=True)
        sizes = np.diff(np.round(np.cumsum([0, *shares]) * cases)).astype(int)
        self._chances, self._losses = np.repeat(chances, sizes), np.repeat(losses, sizes)

    def night(self, lower_by: float = 0) -> Night:
        """Return each case's trials. Only the first score is lowered."""
        chances = np.stack([self._chances - lower_by * self._losses, self._chances, self._chances], axis=-1)
        return self.generator.random((TRIALS, *chances.shape)) < chances


def experiment(run_id: str, cases: int) -> Any:
    """Return a run with an empty summary, which only the gates on errors and limits would read."""
    progress = {"done": TRIALS * cases, "total": TRIALS * cases}
    plan = {"trials": TRIALS, "code": None}
    return {
        "experiment_id": run_id,
        "name": "nightly",
        "plan": plan,
        "summary": _NO_RESULTS,
        "progress": progress,
    }


def means(nights: Sequence[Night]) -> np.ndarray:
    """Return each case's mean in each score, over the trials of all these nights."""
    return np.asarray(np.concatenate(nights).mean(axis=0))


def against(
    baseline_id: str, baseline: np.ndarray, anchor: np.ndarray | None, tonight: np.ndarray
) -> Against:
    """Pair the `means` of the same cases."""
    listed: Any = {kind: {"count": 0, "items": []} for kind in ("missing", "added", "changed")}
    listed["paired"] = len(tonight)
    step, drift = ({} if before is None else _pairs(before, tonight) for before in (baseline, anchor))
    return Against(experiment(baseline_id, len(tonight)), SCORES, SCORES, listed, step, drift, {})


def _pairs(baseline: np.ndarray, tonight: np.ndarray) -> dict[str, Pairs]:
    before, after = np.ascontiguousarray(baseline.T), np.ascontiguousarray(tonight.T)
    changes = after - before
    changes[abs(changes) < 1e-12] = 0
    sums = {
        "improved": (changes > 0).sum(axis=1),
        "regressed": (changes < 0).sum(axis=1),
        "baseline": before.mean(axis=1),
        "candidate": after.mean(axis=1),
        "delta": changes.mean(axis=1),
        "worst_drop": np.maximum(0, -changes.min(axis=1)),
        "_squares": changes.var(axis=1) * len(tonight),
        "_movement": abs(changes).sum(axis=1),
    }
    shared = {"count": len(tonight), "binary": False, "scale": {}}
    return {
        name: Pairs.restored(shared | {field: values[index].item() for field, values in sums.items()})
        for index, name in enumerate(SCORES)
    }
