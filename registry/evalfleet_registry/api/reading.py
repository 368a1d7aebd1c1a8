"""The routes that read experiments. Their pages follow a cursor, so they have no row limit."""

from itertools import chain
from typing import Annotated

from fastapi import APIRouter, Query, Response

from evalfleet_core.base.values import to_json
from evalfleet_core.model.scalars import Count, Status
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.http.streaming import streamed
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.experiments import cases, listing, results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import prune, status
from evalfleet_registry.store.traces import rows as traces
from evalfleet_registry.store.traces.codec import StoredTrace
from evalfleet_registry.store.verdicts import judging

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])

Cursor = Annotated[int | None, Query(ge=0, le=2**31 - 1)]
PageSize = Annotated[int, Query(ge=1, le=1000)]


@router.get("/experiment")
def find_experiment(store: Store, workspace: Workspace, ref: str, summary: bool = True) -> Response:
    with store.read() as conn:
        row = experiments.find(conn, workspace, ref)
    row = judging.settled(store, row)
    with store.read() as conn:
        return json_response(experiments.view_with_summary(conn, row) if summary else experiments.view(row))


@router.get("/experiments")
def list_experiments(
    store: Store,
    workspace: Workspace,
    cursor: Cursor = None,
    limit: PageSize = 100,
    name: str | None = None,
    status: Status | None = None,
    subject_kind: str | None = None,
    subject_id: str | None = None,
    dataset: str | None = None,
    config: Annotated[list[str] | None, Query(description="KEY=VALUE, compared as text")] = None,
) -> Response:
    with store.read() as conn:
        wanted = listing.Filter(
            name=name,
            status=status,
            subject_kind=subject_kind,
            subject_id=subject_id,
            dataset_id=None if dataset is None else datasets.find(conn, workspace, dataset).id,
            config=dict(pair.partition("=")[::2] for pair in config or []),
        )
        rows = listing.cursor_page(conn, workspace, wanted, cursor, limit)
    rows = [judging.settled(store, row) for row in rows]
    with store.read() as conn:
        items = [experiments.view_with_summary(conn, row) for row in rows]
    return json_response({"items": items, "next_cursor": rows[-1].key if len(rows) == limit else None})


@router.get("/experiments/{experiment_id}/results")
def list_results(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    cursor: Cursor = None,
    limit: PageSize = 500,
    failed: bool = False,
    case_id: str | None = None,
) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        case_id = case_id and cases.id_of(conn, experiment, case_id)
        after = -1 if cursor is None else cursor
        items, last = results.page(conn, experiment.key, after, limit, failed=failed, case_id=case_id)
        cases.add_aliases(conn, experiment, items)
    results.add_counted(items, experiment.scores)
    return json_response({"items": items, "next_cursor": last})


@router.get("/experiments/{experiment_id}/trace")
def get_trace(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    case_id: str,
    trial: Count = 0,
    pooled: bool = False,
) -> Response:
    """Give a trial's trace. With `pooled` each long text comes once, for the caller to make the spans whole."""
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
        trace_id = results.trace_id(conn, experiment.key, cases.id_of(conn, experiment, case_id), trial)
        trace = traces.read(conn, experiment.key, [trace_id]).get(trace_id) or StoredTrace.empty()
    if not (spans := sorted(trace.pooled_spans(), key=lambda span: span["start_ns"])):
        prune.explain_missing_trace(experiment)
    if pooled:
        return json_response({"trace_id": trace_id, "spans": spans, "pool": trace.pool.entries})
    return streamed(chain([f'{{"trace_id":{to_json(trace_id)},"spans":'], trace.whole_json(spans), "}"))


@router.get("/status")
def fleet_status(store: Store, workspace: Workspace) -> Response:
    with store.read() as conn:
        return json_response(status.read(conn, workspace))
