"""The routes that evalfleet's own client for an outside harness needs beside the Atlan protocol.

Starting is safe to repeat, and no answer carries the dataset's snapshot.
"""

from fastapi import APIRouter, Response

from evalfleet_registry.atlan import protocol
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside import experiments as outside
from evalfleet_registry.store.outside.experiments import NewExperiment

router = APIRouter(prefix="/fleet/v1/outside", tags=["fleet"])


@router.post("")
def start_outside_experiment(store: Store, header: WorkspaceHeader, new: NewExperiment) -> Response:
    """Start an experiment. A name that exists is taken for a repeat of the request, so the client makes it random."""
    with store.write() as conn:
        return _opened(outside.create_once(conn, protocol.workspace_of(new["workspace_id"], header), new))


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
