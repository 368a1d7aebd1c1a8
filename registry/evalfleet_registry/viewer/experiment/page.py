"""An experiment's page, and its downloads."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from evalfleet_core import exports
from evalfleet_core.analysis.breakdown import Figures
from evalfleet_core.base.batches import batched
from evalfleet_core.base.figures import command_line, duration, usd
from evalfleet_core.gates.differences import split_manifest
from evalfleet_core.gates.thresholds import check_thresholds, error_gate
from evalfleet_core.gates.verdict import pinned_gates
from evalfleet_core.model.breakdown import Bin, Breakdown
from evalfleet_core.model.experiments import DIGEST_KEY, Experiment
from evalfleet_core.model.results import Result
from evalfleet_core.model.status import ExperimentStatus
from evalfleet_core.suites.arms import arm_label
from evalfleet_core.wording import cases_fact, resume_arguments, usage_facts
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.browse.choosing import Choice, first_trials
from evalfleet_registry.store.db.database import Connection, Database, now
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports.breakdown import so_far
from evalfleet_registry.store.scheduling import status
from evalfleet_registry.store.verdicts import judging, lineage
from evalfleet_registry.viewer import costs, forms
from evalfleet_registry.viewer.experiment import table
from evalfleet_registry.viewer.pages import Workspace, error_page, render, templates

router = APIRouter()

# From the start of a request, when each part stops reading results and shows what it has.
_TABLE_S = 0.65
_FIGURES_S = 0.45

_CHUNK_CHARS = 1 << 18
_MANIFEST_FIELDS = ("kind", "name", "version", "digest")


@router.get("/experiments/{experiment_id}")
def page(
    request: Request,
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    asked: Annotated[table.Asked, Depends()],
    by: str | None = None,
) -> Response:
    started = time.monotonic()
    _compile_templates()
    with store.read() as conn:
        experiment = experiments.find(conn, workspace, experiment_id)
    if experiment_id == "latest" and experiment.status == "running":  # Its updates must stay with this run.
        query = f"?{request.url.query}" if request.url.query else ""
        return RedirectResponse(f"/experiments/{experiment.id}{query}", 303)
    experiment = judging.settled(store, experiment)
    with store.read() as conn:
        shown = table.read(conn, experiment, asked, started + _TABLE_S)
        figures, behind = so_far(conn, experiment, started + _FIGURES_S)
    return render(
        request,
        "experiment/page.html",
        live=experiment.status == "running" or behind or shown.unread > 0,
        behind=behind,
        table=shown,
        asked=asked,
        options=table.options(experiment, asked, figures),
        token=table.token,
        cause_of=table.cause_of,
        formats=exports.FORMATS,
        **_overview(store, experiment, figures, by),
    )


@router.get("/experiments/{experiment_id}/export")
def export(
    request: Request,
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    asked: Annotated[table.Asked, Depends()],
    format: str | None = None,
) -> Response:
    """Download the rows of the table, with its filters and in its order."""
    for refused in forms.refused(request).values():  # A file has no form in which to answer.
        return error_page(request, refused.status, refused.message)
    chosen = exports.choose(format, None)
    with store.read() as conn:
        experiment = experiments.find(conn, workspace, experiment_id)
    text = _file(store, experiment, chosen, table.every_row(store, experiment, asked))
    name = experiment.id + "-filtered" * asked.filtered + chosen.suffix
    return StreamingResponse(
        # Each item of a streamed response costs a hop between threads.
        map("".join, batched(text, len, _CHUNK_CHARS)),
        media_type=chosen.media_type,
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )


@functools.cache
def _compile_templates() -> None:
    """Compile the page's templates before reading, so that the first request's deadlines allow for it."""
    for name in templates.list_templates():
        if name.startswith(("experiment", "base", "parts", "verdict", "blocks")):
            templates.get_template(name)


def _file(
    store: Database, row: ExperimentRow, chosen: exports.Format, rows: Iterable[Result]
) -> Iterator[str]:
    row = judging.settled(store, row)
    with store.read() as conn:
        view = experiments.view_with_summary(conn, row) if chosen.needs_summary else experiments.view(row)
    yield from chosen.write(view, rows)


class Bar(NamedTuple):
    """A histogram's bin, with its edges in words."""

    trials: int
    low: str
    high: str


def _overview(store: Database, row: ExperimentRow, figures: Figures, by: str | None) -> dict[str, Any]:
    """Return the variables for all but the results table. `by` is the token of the key whose slices to show."""
    summary, breakdown = figures
    experiment = experiments.view(row, summary)
    gates, errors = pinned_gates(experiment), error_gate(experiment)
    config, manifest = split_manifest(row.config)
    keys = list(breakdown["slices"])
    with store.read() as conn:
        pace, ended_at = _pace(conn, row), row.finished_at or now(conn)
        has_source = lineage.source_of(conn, row) is not None
        has_baseline = bool(listing.remaining(conn, [gates.get("baseline")]))
        failing_trials = _failing_trials(conn, row, breakdown)
    covered = sum(summary["outcomes"].values())
    # The tally covers every trial, but cannot tell how many had an error of both kinds.
    tallied = row.done - row.tally["outcomes"].get("ok", 0), row.tally["scorer_errors"]
    return {
        "experiment": experiment,
        "row": row,
        "plan": row.plan or {},
        "trials": row.trials,
        "arm": arm_label(experiment),
        "summary": summary,
        "breakdown": breakdown,
        "slice_key": next((key for key in keys if table.token(key) == by), keys[0] if keys else None),
        "elapsed_s": ended_at - row.created_at,
        "pace": pace,
        "next_command": _next_command(experiment),
        "has_baseline": has_baseline,
        "has_source": has_source,
        "verdict": row.verdict,
        "gates": gates,
        "error_gate": errors,
        "thresholds": check_thresholds(summary, gates),
        "cost": costs.of(row),
        "latency_bars": _bars(breakdown["histograms"]["duration_s"], duration),
        "cost_bars": _bars(breakdown["histograms"]["cost_usd"], usd),
        "failing_trials": failing_trials,
        "cases_fact": cases_fact(row.plan),
        "usage_facts": usage_facts(summary),
        "config": config,
        "manifest": [[item.get(name, "") for name in _MANIFEST_FIELDS] for item in manifest or ()],
        "manifest_digest": row.config.get(DIGEST_KEY),
        "covered": covered,
        "errors": max(summary["errors"], *tallied),
        "errors_exact": covered >= row.done or 0 in tallied,
    }


def _failing_trials(conn: Connection, row: ExperimentRow, breakdown: Breakdown) -> dict[tuple[str, ...], int]:
    """Map `(case id, "cause", its id)` and `(case id, "score", its name)` to the first trial that shows the fault."""
    scores = row.scores.keys()
    wanted = {
        (case["case_id"], Choice(cause=table.cause_of(group)))
        for group in breakdown["errors"]["groups"]
        for case in group["examples"]
    }
    for flaky in breakdown["flaky"]["cases"]:
        wanted |= {(flaky["case_id"], Choice(failing=name)) for name in flaky["scores"].keys() & scores}
    return {
        (case_id, *(("cause", choice.cause) if choice.cause else ("score", choice.failing or ""))): trial
        for (case_id, choice), trial in first_trials(conn, row, wanted).items()
    }


def _pace(conn: Connection, row: ExperimentRow) -> ExperimentStatus | None:
    if row.status != "running" or row.plan is None:
        return None
    running = status.read(conn, row.workspace_id)["experiments"]
    return next((one for one in running if one["experiment_id"] == row.id), None)


def _next_command(experiment: Experiment) -> str | None:
    """Return the command that goes on from the experiment, unless only its own caller or a new run can."""
    plan = experiment["plan"]
    if plan is None or plan["code"] is None or not experiment["sealed"]:
        return None
    if experiment["status"] == "running":
        return command_line(*resume_arguments(experiment))
    return command_line("retry", experiment["experiment_id"])


def _bars(bins: Sequence[Bin], written: Callable[[float], str]) -> list[Bar]:
    """Return a histogram's bars, or none if every trial has zero, as when an outside harness times nothing."""
    if not any(one["high"] for one in bins):
        return []
    return [Bar(one["count"], written(one["low"]), written(one["high"])) for one in bins]
