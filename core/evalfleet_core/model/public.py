"""An experiment as users read it. Its fields are public, so each one is listed here on purpose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment

_EXPERIMENT_FIELDS = (
    *("experiment_id", "workspace_id", "name", "status", "paused", "failure", "progress", "summary"),
    *("subject_kind", "subject_id"),
    *("config", "plan", "scorers", "driver", "concurrency", "max_cost_usd", "started_at", "finished_at"),
)


def public(experiment: Experiment) -> dict[str, Any]:
    fields: Mapping[str, Any] = experiment
    return {name: fields[name] for name in _EXPERIMENT_FIELDS}
