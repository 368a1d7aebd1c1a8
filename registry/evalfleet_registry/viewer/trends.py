"""A score across an eval's completed runs, laid out for a chart whose sides are 100 units long."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from evalfleet_core.model.scale import Scale
from evalfleet_core.model.summary import ScoreStats
from evalfleet_core.wording import direction
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments.rows import ExperimentRow

RUNS_SHOWN = 30
_EVALS_SHOWN = 12
_SCORES_SHOWN = 12


class Point(NamedTuple):
    """One run's value, and where it and the ends of its interval lie on the chart."""

    experiment_id: str
    started_at: float
    value: float
    ci95: list[float] | None
    x: float
    y: float
    top: float
    bottom: float


class Chart(NamedTuple):
    """One score of one eval, with its runs oldest first."""

    name: str
    score: str
    direction: str
    low: float
    high: float
    points: list[Point]

    @property
    def curve(self) -> str:
        return " ".join(f"{point.x},{point.y}" for point in self.points)

    @property
    def band(self) -> str:
        upper = [f"{point.x},{point.top}" for point in self.points]
        return " ".join(upper + [f"{point.x},{point.bottom}" for point in reversed(self.points)])


def charts(conn: Connection, workspace_id: str, wanted: listing.Filter) -> list[Chart]:
    """Chart each score of the eval that is wanted, or else the first score of the evals that ran last."""
    if wanted.status not in (None, "completed"):
        return []
    wanted = replace(wanted, status="completed")
    found: list[Chart] = []
    for name in listing.repeated_names(conn, workspace_id, wanted, _EVALS_SHOWN):
        runs = listing.cursor_page(conn, workspace_id, replace(wanted, name=name), None, RUNS_SHOWN)[::-1]
        scores = dict.fromkeys(score for run in reversed(runs) for score in _stats(run))
        drawn = filter(None, (_chart(name, score, runs) for score in list(scores)[:_SCORES_SHOWN]))
        found += list(islice(drawn, None if wanted.name else 1))
    return found


def _stats(run: ExperimentRow) -> dict[str, ScoreStats]:
    return run.summary["stats"] if run.summary else {}


def _chart(name: str, score: str, runs: Sequence[ExperimentRow]) -> Chart | None:
    # Values on another scale would be read as a rise or a fall.
    last = next(own for run in reversed(runs) if (own := _stats(run).get(score)))
    scored = [
        (run, value, own["ci95"])
        for run in runs
        if (own := _stats(run).get(score))
        and Scale.of(own) == Scale.of(last)
        and (value := own["value"]) is not None
    ]
    if len(scored) < 2:
        return None
    spans = [ci95 or [value, value] for _, value, ci95 in scored]
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    # An outside harness's scores may be of any size.
    if not math.isfinite((abs(low) + abs(high)) * 20):
        return None
    scale = Scale.of(last)
    ticks = 20 / scale.unit
    low, high = math.floor(low * ticks) / ticks, math.ceil(high * ticks) / ticks

    def height(value: float) -> float:
        return round((high - value) / (high - low) * 100, 2) if high > low else 50

    points = []
    for index, ((run, value, ci95), (bottom, top)) in enumerate(zip(scored, spans, strict=True)):
        x = round(index / (len(scored) - 1) * 100, 2)
        points.append(Point(run.id, run.created_at, value, ci95, x, *map(height, (value, top, bottom))))
    return Chart(name, score, direction(last), low, high, points)
