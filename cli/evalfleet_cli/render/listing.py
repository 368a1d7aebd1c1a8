"""The table of `evalfleet list`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from evalfleet_cli.render.report import status_word
from evalfleet_cli.render.text import command, paint, safe, score, table

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment

_SCORES_SHOWN = 3


def listing_lines(experiments: Sequence[Experiment]) -> list[str]:
    if not experiments:
        return [f"No experiments yet. Start one with {command('run', 'FILE')}"]
    titles = "Experiment", "Name", "Started", "Status", "Trials", "Errors", "Scores"
    return list(table([[paint(title, "quiet") for title in titles], *map(_row, experiments)], right={4, 5}))


def _row(experiment: Experiment) -> list[str]:
    summary, progress = experiment["summary"] or {}, experiment["progress"]
    scores = [f"{safe(name, 30)} {score(stats['value'])}" for name, stats in summary.get("stats", {}).items()]
    if len(scores) > _SCORES_SHOWN:
        scores[_SCORES_SHOWN:] = [f"+{len(scores) - _SCORES_SHOWN} more"]
    errors = summary.get("errors")
    return [
        safe(experiment["experiment_id"]),
        paint(safe(experiment["name"], 40), "strong"),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(experiment["started_at"])),
        status_word(experiment),
        f"{progress['done']:,}/{progress['total']:,}",
        paint(f"{errors:,}", "bad") if errors else "0" if summary else "",
        ", ".join(scores),
    ]
