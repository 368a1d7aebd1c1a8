"""Starting an experiment on a dataset. Its cases point at record versions, and no body is copied."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice

from sqlalchemy import Connection, func, literal, select

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import to_json
from evalfleet_core.model.datasets import lacks_input
from evalfleet_core.model.experiments import Experiment, NewExperiment, Plan
from evalfleet_core.model.selection import Candidate, choose
from evalfleet_registry.refusals import Conflict, Invalid
from evalfleet_registry.store import schema
from evalfleet_registry.store.datasets import records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.datasets.rows import DatasetRow
from evalfleet_registry.store.db.database import Database, upsert
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import lifecycle
from evalfleet_registry.store.verdicts import troubled

_CASES_PER_TRANSACTION = 5000


def start(
    database: Database, workspace_id: str, dataset_id: str, revision: int, new: NewExperiment
) -> Experiment:
    """Create and seal the experiment. Nothing is stored if its selection is refused.

    The cases go in by short transactions, which leaves the store free for runs that are under way. A revision
    never changes, so a repeated request writes the same rows.
    """
    experiment_id, selection = new["experiment_id"], new["plan"].get("selection", {})
    with database.read() as conn:
        dataset = datasets.get(conn, workspace_id, dataset_id)
        datasets.require_active(dataset)
        datasets.version_at(conn, dataset, revision)
    among = troubled.among(database, workspace_id, selection)
    chosen = choose(_candidates(database, dataset, revision, "tags" in selection), selection, among)
    try:
        keys = list(islice(chosen, _CASES_PER_TRANSACTION))
    except InputError as error:
        raise Invalid(str(error)) from None
    plan: Plan = {
        **new["plan"],
        "dataset": {"dataset_id": dataset.id, "name": dataset.name, "revision": revision},
        "cases_digest": hashlib.sha256(to_json([dataset.id, revision, selection]).encode()).hexdigest(),
    }
    with database.write() as conn:
        lifecycle.create(conn, workspace_id, {**new, "plan": plan})
        experiment = experiments.get(conn, experiment_id, workspace_id, lock=True)
        if experiment.plan is None or experiment.plan["cases_digest"] != plan["cases_digest"]:
            raise Conflict(f"{experiment_id} exists, and has other cases.")
        if not experiment.sealed:
            experiments.require_running(experiment)
            experiments.change(conn, experiment, dataset_id=dataset.id, dataset_revision=revision)
    count = 0
    while keys and not experiment.sealed:
        with database.write() as conn:
            _refer(conn, experiment.key, count, keys)
        count += len(keys)
        keys = list(islice(chosen, _CASES_PER_TRANSACTION))
    with database.write() as conn:
        experiment = experiments.get(conn, experiment_id, lock=True)
        if not experiment.sealed:
            lifecycle.seal(conn, experiment, count)
        return experiments.view_with_summary(conn, experiments.get(conn, experiment_id))


def _candidates(
    database: Database, dataset: DatasetRow, revision: int, tags: bool
) -> Iterator[Candidate[int]]:
    empty = True
    with database.read() as conn:
        for row in records.scan(conn, dataset, revision):
            if row.body is None:
                raise Invalid(lacks_input(row.alias, row.input_key))
            empty = False
            yield Candidate(row.id, row.alias, json.loads(row.body)["tags"] if tags else (), row.version_key)
    if empty:
        raise Invalid(f"The dataset {dataset.name!r} has no records.")


def _refer(conn: Connection, experiment_key: int, start: int, version_keys: list[int]) -> None:
    version, record = schema.record_versions.c, schema.records.c
    position = func.row_number().over(order_by=version.record_key) + (start - 1)
    rows = select(literal(experiment_key), position, record.id, version.key)
    rows = rows.where(version.key.in_(version_keys), record.key == version.record_key)
    columns = ["experiment_key", "position", "case_id", "record_version_key"]
    conn.execute(upsert(conn, schema.cases).from_select(columns, rows).on_conflict_do_nothing())
