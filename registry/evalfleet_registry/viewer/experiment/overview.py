"""All that an experiment's page says above and below its results table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection

from evalfleet_core.base import figures as wording
from evalfleet_core.client.comparisons import PREVIOUS
from evalfleet_core.gates import thresholds
from evalfleet_core.model.context import CONFIG_KEY, DIGEST_KEY
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.status import ExperimentStatus
from evalfleet_core.wording import experiment as facts
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.browse import previews
from evalfleet_registry.store.db.database import Database, now
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import comparison, findings
from evalfleet_registry.store.reports.breakdown import Figures
from evalfleet_registry.store.scheduling import status
from evalfleet_registry.viewer.experiment.table import token

_MANIFEST_FIELDS = ("kind", "name", "version", "digest")


class Bar(NamedTuple):
    trials: int
    low: str
    high: str


def read(conn: Connection, row: ExperimentRow, figures: Figures, by: str | None) -> dict[str, Any]:
    """`by` is the token of the key whose slices to show."""
    summary, breakdown = figures
    experiment = experiments.view(row, summary)
    gates = (row.plan or {}).get("gates", {})
    terms = {name: gates.get(name) for name in ("tolerance", "per_case")}
    terms["max_errors"] = (row.plan or {}).get("max_errors")
    keys = list(breakdown["slices"])
    examples = {case["case_id"] for group in breakdown["errors"]["groups"] for case in group["examples"]}
    histograms = breakdown["histograms"]
    return {
        "experiment": experiment,
        "row": row,
        "plan": row.plan or {},
        "trials": row.plan["trials"] if row.plan else 1,
        "summary": summary,
        "breakdown": breakdown,
        "slice_key": next((key for key in keys if token(key) == by), keys[0] if keys else None),
        "elapsed_s": (row.finished_at or now(conn)) - row.created_at,
        "pace": _pace(conn, row),
        "next_command": _next_command(experiment),
        "baseline": _baseline(conn, row),
        "gates": gates,
        "terms": {name: given for name, given in terms.items() if given and given != "0"},
        "error_gate": thresholds.error_gate(experiment),
        "limits": thresholds.check_thresholds(summary, gates),
        "judged": row.status == "completed",
        "total_cost_usd": thresholds.total_cost_usd(summary),
        "latency_bars": _bars(histograms["duration_s"], wording.duration),
        "cost_bars": _bars(histograms["cost_usd"], wording.usd),
        "basis": facts.basis,
        "describe_limit": facts.describe_threshold,
        "failed_trials": previews.failed_trials(conn, row, examples),
        "cases_fact": facts.cases_fact(row.plan),
        "usage_facts": facts.usage_facts(summary),
        **_errors(row, summary),
        **_settings(row.config),
    }


def baseline_verdict(store: Database, row: ExperimentRow) -> dict[str, Any] | None:
    """The comparison with a pinned baseline, unless it has yet to be worked out and that would take long."""
    gates = (row.plan or {}).get("gates", {})
    if row.status != "completed" or not gates.get("baseline"):
        return None
    with store.read() as conn:
        if (before := _baseline(conn, row)) is None:
            return None
        found = findings.known_findings(conn, before, row)
    if found is None:
        if before.done + row.done >= findings.KEPT_FROM_TRIALS:
            return None
        found = findings.findings(store, before, row)
    terms = {"tolerance": gates.get("tolerance", 0), "per_case": gates.get("per_case", False)}
    with store.read() as conn:  # Errors are judged by a gate of their own.
        return comparison.judge(conn, before, row, found, **terms, allowed=row.total, limit=0)


def _errors(row: ExperimentRow, summary: Mapping[str, Any]) -> dict[str, Any]:
    """The tally covers every trial, but cannot tell how many failed and had a scorer error as well."""
    covered = sum(summary["outcomes"].values())
    kinds = row.done - row.tally["outcomes"].get("ok", 0), row.tally["scorer_errors"]
    exact = covered >= row.done or 0 in kinds
    return {"covered": covered, "errors": max(summary["errors"], *kinds), "errors_exact": exact}


def _baseline(conn: Connection, row: ExperimentRow) -> ExperimentRow | None:
    try:
        return comparison.resolve(conn, row.workspace_id, row.baseline_experiment_id or PREVIOUS, row.id)[0]
    except NotFound:
        return None


def _pace(conn: Connection, row: ExperimentRow) -> ExperimentStatus | None:
    if row.status != "running" or row.plan is None:
        return None
    running = status.read(conn, row.workspace_id)["experiments"]
    return next((one for one in running if one["experiment_id"] == row.id), None)


def _next_command(experiment: Experiment) -> str | None:
    """None where no command can go on from it: only its own client can, or it has to be run again."""
    plan = experiment["plan"]
    if plan is None or plan["code"] is None or not experiment["sealed"]:
        return None
    if experiment["status"] == "running":
        return wording.command_line(*facts.resume_arguments(experiment))
    return wording.command_line("retry", experiment["experiment_id"])


def _bars(bins: Sequence[Mapping[str, Any]], written: Callable[[float], str]) -> list[Bar]:
    """Empty where every trial has zero, as when an outside client times nothing."""
    if not any(one["high"] for one in bins):
        return []
    return [Bar(one["count"], written(one["low"]), written(one["high"])) for one in bins]


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """An outside client may keep anything under the manifest's key, which is then shown as config."""
    match config.get(CONFIG_KEY):
        case {"items": list(items)} if all(isinstance(item, dict) for item in items):
            return {
                "config": {key: one for key, one in config.items() if key not in (CONFIG_KEY, DIGEST_KEY)},
                "manifest": [[item.get(name, "") for name in _MANIFEST_FIELDS] for item in items],
                "manifest_digest": config.get(DIGEST_KEY),
            }
    return {"config": config, "manifest": [], "manifest_digest": None}
