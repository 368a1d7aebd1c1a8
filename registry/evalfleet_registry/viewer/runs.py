"""A run as a row of a list, on the first page and on a suite's: its verdict, how its scores moved, and its cost."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evalfleet_core import wording
from evalfleet_core.base.figures import score
from evalfleet_core.gates.regression import exceeds
from evalfleet_core.model.scale import Scale
from evalfleet_core.model.status import ExperimentStatus
from evalfleet_core.suites.arms import arm_of
from evalfleet_core.suites.cost import fresh_trials_of
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.experiments.tally import errors
from evalfleet_registry.store.scheduling.status import read as read_status
from evalfleet_registry.viewer import costs

_SCORE_LINES = 3
_SETTINGS_SHOWN = 3

Running = Mapping[str, ExperimentStatus]
"""What the fleet says of each running experiment, by its id."""


class Move(NamedTuple):
    """How a score's headline changed from one run to another."""

    score: str
    before: float
    after: float
    scale: Scale

    @property
    def gain(self) -> float:
        """How much better it got, as a share of its range, or of its own size where that is open."""
        if not (exceeds(self.after, self.before) or exceeds(self.before, self.after)):
            return 0
        is_bounded = math.isfinite(self.scale.width)
        whole = self.scale.width if is_bounded else max(abs(self.before), abs(self.after))
        return self.scale.sign * (self.after - self.before) / whole

    @property
    def words(self) -> str:
        return f"{'+' if self.after > self.before else '-'}{score(abs(self.after - self.before))}"


def moves(before: ExperimentRow | None, after: ExperimentRow) -> list[Move]:
    """Return each score that both runs measured alike, the one that moved most first.

    In a run that did not pass, any drop comes before a gain. A sample, or a run of far another size, has none.
    """
    if not (before and before.summary and after.summary and after.verdict) or after.is_sample:
        return []
    cases = [run.total // run.trials for run in (before, after)]
    if not is_like_in_size(*cases):
        return []
    old, old_specs, specs = before.summary["stats"], before.scores, after.scores
    found = [
        Move(name, earlier, value, Scale.of(own))
        for name, own in after.summary["stats"].items()
        if name in old and Scale.of(old[name]) == Scale.of(own) and specs[name].is_like(old_specs[name])
        if (earlier := old[name]["value"]) is not None and (value := own["value"]) is not None
    ]
    passed = after.verdict["result"] == "pass"
    return sorted(found, key=lambda move: (passed or move.gain >= 0, -abs(move.gain)))


def is_like_in_size(cases: int, other: int) -> bool:
    return 10 * min(cases, other) >= 9 * max(cases, other)


def running(conn: Connection, workspace_id: str) -> Running:
    return {one["experiment_id"]: one for one in read_status(conn, workspace_id)["experiments"]}


def baselines(conn: Connection, rows: Sequence[ExperimentRow]) -> dict[str, ExperimentRow]:
    """Return, by the id of each run that has one, the baseline that it was judged against."""
    used = {row.id: row.verdict["baseline"] or "" for row in rows if row.verdict}
    found = {row.id: row for row in listing.remaining(conn, set(used.values()))}
    return {own: found[baseline] for own, baseline in used.items() if baseline in found}


def listed(conn: Connection, rows: Sequence[ExperimentRow], fleet: Running) -> list[dict[str, Any]]:
    held = baselines(conn, rows)
    return [describe(row, held.get(row.id), fleet) for row in rows]


def describe(row: ExperimentRow, before: ExperimentRow | None, fleet: Running) -> dict[str, Any]:
    """Return what a list shows of a run. A running one's is from its tally, as a summary reads every result."""
    experiment, specs, status = experiments.view(row), row.scores, fleet.get(row.id)
    outlook = wording.outlook(status) if status else None
    stats: Mapping[str, Any] = (
        row.summary["stats"]
        if row.summary
        else {
            name: {"value": value, "ci95": None, **specs[name].scale.document()}
            for name, value in experiment["tally"]["scores"].items()
        }
    )
    moved = {move.score: move for move in moves(before, row) if move.gain}
    limits = row.verdict["gates"] if row.verdict else ()
    unmet = [name for limit in limits if not limit["passed"] and (name := limit["score"] or "") in stats]
    telling = list(dict.fromkeys([*unmet, *moved, *stats]))
    shown = telling if len(telling) <= _SCORE_LINES else telling[: _SCORE_LINES - 1]
    plan: Mapping[str, Any] = row.plan or {}
    keys = dict.fromkeys([*arm_of(experiment), *plan.get("set_keys", ()), *row.config])
    ended_at = row.finished_at or (time.time() if outlook and not outlook.stalled else None)
    return {
        **experiment,
        "outlook": outlook,
        "stalled": wording.stall_of(status) is not None,
        "settings": [(key, row.config.get(key)) for key in keys][:_SETTINGS_SHOWN],
        "stats": {name: stats[name] for name in stats if name in shown},
        "more_scores": len(stats) - len(shown),
        "moved": moved,
        "errors": row.summary["errors"] if row.summary else errors(row.tally),
        "cost": costs.of(row),
        "fresh_usd": fresh_trials_of([experiment]).cost_usd,
        "duration_s": ended_at and ended_at - row.created_at,
    }
