"""Turning what the user named as a baseline into an experiment."""

import json

from sqlalchemy import Connection

from evalfleet_core.base.errors import InputError
from evalfleet_core.gates.baselines import Setting
from evalfleet_core.model.baselines import PREVIOUS, Baseline, BaselineRequest, stride
from evalfleet_core.model.experiments import Selection
from evalfleet_core.model.selection import Candidate, choose
from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store.datasets import records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import troubled
from evalfleet_registry.store.verdicts.history import Held, History, Seeker, require_fresh


def for_new_run(database: Database, workspace_id: str, request: BaselineRequest) -> Baseline:
    plan, case_ids = request["plan"], request["case_ids"]
    setting = Setting.of(request["config"], plan, request["scorers"])
    history = History(database, workspace_id, request["name"])
    if request["reference"] == PREVIOUS:
        if request["dataset"] is not None:
            selection = plan.get("selection", {})
            among = troubled.among(database, workspace_id, selection)
            with database.read() as conn:
                case_ids = _dataset_case_ids(conn, workspace_id, request["dataset"], selection, among)
        held = history.previous(Seeker(setting, plan, case_ids))
    else:
        with database.read() as conn:
            named = experiments.find(conn, workspace_id, request["reference"])
        if named.status != "completed":
            raise Invalid(
                f"The baseline {named.id} {'failed' if named.status == 'failed' else 'is not finished'}. "
                "Name a completed experiment, or use --baseline previous."
            )
        require_fresh(named)
        held = Held(history.like_for_like(named, setting), [])
    if held is None:
        return {"experiment_id": None, "anchor": [], "outdated": []}
    outdated = Setting.of({}, None, held.baseline.scorers).outdated(setting)
    return {"experiment_id": held.baseline.id, "anchor": held.anchor, "outdated": outdated}


def for_comparison(
    database: Database, workspace_id: str, baseline: str, candidate: str
) -> tuple[Sides, list[str]]:
    """Find both experiments, and the anchor that `previous` brings."""
    with database.read() as conn:
        after = experiments.find(conn, workspace_id, candidate)
        if baseline != PREVIOUS:
            return Sides(experiments.find(conn, workspace_id, baseline), after), []
    if (held := History(database, workspace_id, after.title).previous_of(after)) is None:
        raise NotFound(
            f"{after.title!r} has no passing run of these cases before {after.id}. "
            "Name an experiment, or make one the baseline with `evalfleet accept`."
        )
    return Sides(held.baseline, after), held.anchor


def _dataset_case_ids(
    conn: Connection, workspace_id: str, reference: str, selection: Selection, among: set[str] | None
) -> list[str]:
    dataset = datasets.find(conn, workspace_id, reference)
    candidates = (
        Candidate(row.id, row.alias, json.loads(row.body)["tags"] if "tags" in selection else (), row.id)
        for row in records.scan(conn, dataset, dataset.revision)
        if row.body is not None
    )
    try:
        case_ids = list(choose(candidates, selection, among))
    except InputError as error:
        raise Invalid(str(error)) from None
    return case_ids[:: stride(len(case_ids))]
