"""What `evalfleet.Client` needs beside the protocol: a create that is safe to repeat, and no inline snapshot."""

from fastapi import APIRouter, Response
from sqlalchemy import select

from evalfleet_registry.atlan import envelope
from evalfleet_registry.atlan.experiments import NewExperiment
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import schema
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside import experiments as outside

router = APIRouter(prefix="/fleet/v1/outside", tags=["fleet"])


@router.post("")
def start_outside_experiment(store: Store, header: WorkspaceHeader, new: NewExperiment) -> Response:
    """A name that exists is taken for a repeat of the request, so the client makes it random."""
    workspace, c = envelope.workspace_of(new["workspace_id"], header), schema.experiments.c
    try:
        with store.write() as conn:
            return _opened(outside.create(conn, workspace, new, envelope.described(new)))
    except Conflict:
        named = select(schema.experiments).where(c.workspace_id == workspace, c.name == new["name"])
        with store.read() as conn:
            if (earlier := conn.execute(named).first()) is None:
                raise
    return _opened(earlier)


@router.get("/{experiment_id}")
def open_outside_experiment(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    with store.read() as conn:
        experiment = experiments.get(conn, experiment_id, workspace)
    outside.require_running(experiment)
    return _opened(experiment)


def _opened(experiment: ExperimentRow) -> Response:
    outside.require_outside(experiment)
    pinned = {"dataset_id": experiment.dataset_id, "dataset_revision": experiment.dataset_revision}
    return json_response({"experiment_id": experiment.id, "config": experiment.config, **pinned})
