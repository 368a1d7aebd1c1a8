"""A score across an eval's completed runs, laid out for a chart whose sides are 100 units long."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from sqlalchemy import Connection

from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments.rows import ExperimentRow

RUNS_SHOWN = 30
_EVALS_SHOWN = 12
_SCORES_SHOWN = 12


@dataclass(frozen=True)
class Point:
    experiment_id: str
    started_at: float
    value: float
    ci95: list[float] | None
    x: float
    y: float
    top: float
    bottom: float


@dataclass(frozen=True)
class Chart:
    name: str
    score: str
    low: float
    high: float
    points: list[Point]
    """Oldest first."""

    @property
    def curve(self) -> str:
        return " ".join(f"{point.x},{point.y}" for point in self.points)

    @property
    def band(self) -> str:
        upper = [f"{point.x},{point.top}" for point in self.points]
        return " ".join(upper + [f"{point.x},{point.bottom}" for point in reversed(self.points)])


def charts(conn: Connection, workspace_id: str, wanted: listing.Filter) -> list[Chart]:
    """Each score of the eval that is wanted, or else the first score of the evals that ran last."""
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


def _stats(run: ExperimentRow) -> dict[str, Any]:
    return dict((run.summary or {}).get("stats", {}))


def _chart(name: str, score: str, runs: Sequence[ExperimentRow]) -> Chart | None:
    scored = [(run, own) for run in runs if (own := _stats(run).get(score)) and own["value"] is not None]
    if len(scored) < 2:
        return None
    spans = [own["ci95"] or [own["value"]] * 2 for _, own in scored]
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    # An outside client's scores may be of any size.
    if not math.isfinite((abs(low) + abs(high)) * 20):
        return None
    low, high = math.floor(low * 20) / 20, math.ceil(high * 20) / 20

    def height(value: float) -> float:
        return round((high - value) / (high - low) * 100, 2) if high > low else 50

    points = [
        Point(
            run.id,
            run.created_at,
            own["value"],
            own["ci95"],
            x=round(index / (len(scored) - 1) * 100, 2),
            y=height(own["value"]),
            top=height(span[1]),
            bottom=height(span[0]),
        )
        for index, ((run, own), span) in enumerate(zip(scored, spans, strict=True))
    ]
    return Chart(name, score, low, high, points)
