"""The running figures, against the summary of the same results."""

import random

import pytest

from evalfleet_core.analysis.summary import summarize
from evalfleet_core.model.scale import Scale
from evalfleet_core.traces.model_calls import no_usage
from evalfleet_registry.store.experiments import tally

SCALES = {"usual": Scale(), "rate": Scale("lower", 0, 1), "edits": Scale("lower", 0, float("inf"))}
SCORERS = [{"name": name, "digest": "", "version": 1, **scale.document()} for name, scale in SCALES.items()]


def drawn(rng):
    outcome = rng.choices(["ok", "error", "lost"], [6, 2, 1])[0]
    scored = {"ok": 0.8, "error": 0.2, "lost": 0}[outcome]
    scores = {name: rng.choice([0, 0.5, 1, None]) for name in SCALES if rng.random() < scored}
    return {"outcome": outcome, "scores": scores, "scorer_errors": {}, "duration_s": 1, "usage": no_usage()}


@pytest.mark.parametrize("trials", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_the_live_figure_is_the_headline_after_every_result(trials, seed):
    rng = random.Random(seed)
    sums, so_far = tally.empty(trials, SCORERS), []
    for case_id in rng.sample(list("abcdefghijkl") * trials, 12 * trials):
        so_far.append((case_id, drawn(rng)))
        tally.add(sums, *so_far[-1], {})
        summary = summarize(sorted(so_far, key=lambda row: row[0]), tally.scores(sums, SCORERS))
        headlines = {name: own["value"] for name, own in summary["stats"].items()}
        assert tally.headlines(sums, SCORERS) == pytest.approx(headlines)
