"""A score across comparable runs, laid out for a chart whose sides are 100 units long."""

from collections.abc import Sequence
from typing import NamedTuple

from evalfleet_core.model.scale import Scale
from evalfleet_core.model.summary import ScoreStats
from evalfleet_core.wording import direction
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.viewer import verdicts
from evalfleet_registry.viewer.axes import Axis, score_axis

RUNS_SHOWN = 30


class Point(NamedTuple):
    """One run's value, and where it and the ends of its interval lie on the chart."""

    experiment_id: str
    started_at: float
    shown: verdicts.Shown
    value: float
    ci95: list[float] | None
    x: float
    y: float
    top: float
    bottom: float


class Chart(NamedTuple):
    """One score of one series, with its runs oldest first."""

    score: str
    direction: str
    axis: Axis
    points: list[Point]

    @property
    def curve(self) -> str:
        return " ".join(f"{point.x},{point.y}" for point in self.points)

    @property
    def band(self) -> str:
        upper = [f"{point.x},{point.top}" for point in self.points]
        return " ".join(upper + [f"{point.x},{point.bottom}" for point in reversed(self.points)])


def score_names(runs: Sequence[ExperimentRow]) -> list[str]:
    return list(dict.fromkeys(score for run in reversed(runs) for score in _stats(run)))


def chart(score: str, runs: Sequence[ExperimentRow]) -> Chart | None:
    """Chart the runs, given oldest first, that measured the score as the last of them did. It takes two."""
    having = [(run, own, run.scores[score]) for run in runs if (own := _stats(run).get(score))]
    if not having:
        return None
    _, last, spec = having[-1]
    scored = [
        (run, value, own["ci95"])
        for run, own, own_spec in having
        if Scale.of(own) == Scale.of(last) and own_spec.is_like(spec) and (value := own["value"]) is not None
    ]
    spans = [ci95 or [value, value] for _, value, ci95 in scored]
    if len(scored) < 2 or (axis := score_axis(spans, Scale.of(last))) is None:
        return None
    points = []
    for index, ((run, value, ci95), (bottom, top)) in enumerate(zip(scored, spans, strict=True)):
        x = round(index / (len(scored) - 1) * 100, 2)
        heights = map(axis.depth, (value, top, bottom))
        points.append(Point(run.id, run.created_at, _shown(run), value, ci95, x, *heights))
    return Chart(score, direction(last), axis, points)


def _stats(run: ExperimentRow) -> dict[str, ScoreStats]:
    return run.summary["stats"] if run.summary else {}


def _shown(run: ExperimentRow) -> verdicts.Shown:
    accepted_at = run.standing.get("accepted_at") if run.standing else None
    return verdicts.shown({"status": run.status, "verdict": run.verdict, "accepted_at": accepted_at})
