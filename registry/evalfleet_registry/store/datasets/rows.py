"""Datasets. Each change to one, or to its records, makes a revision, and every revision stays readable."""

from typing import Any

from sqlalchemy import Connection, Row, insert, select

from evalfleet_core.model import datasets as wire
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.schema import experiments
from evalfleet_registry.store.schema.data import dataset_versions, datasets

DatasetRow = Row[Any]


def get(conn: Connection, workspace_id: str, dataset_id: str, *, lock: bool = False) -> DatasetRow:
    """`lock` holds the row until the transaction ends. Whoever makes a revision takes it first."""
    query = select(datasets).where(datasets.c.id == dataset_id, datasets.c.workspace_id == workspace_id)
    row = conn.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise _unknown(workspace_id, dataset_id)
    return row


def pinned(conn: Connection, dataset_id: str) -> DatasetRow:
    """The dataset that an experiment refers to."""
    return conn.execute(select(datasets).where(datasets.c.id == dataset_id)).one()


def named(conn: Connection, workspace_id: str, name: str) -> DatasetRow | None:
    c = datasets.c
    return conn.execute(select(datasets).where(c.name == name, c.workspace_id == workspace_id)).first()


def find(conn: Connection, workspace_id: str, reference: str) -> DatasetRow:
    """By id or exact name. Neither can be ambiguous: names are unique, and none looks like an id."""
    if reference.startswith(wire.ID_PREFIX):
        return get(conn, workspace_id, reference)
    if row := named(conn, workspace_id, reference):
        return row
    raise _unknown(workspace_id, reference)


def page(conn: Connection, workspace_id: str, before: int | None, limit: int) -> list[DatasetRow]:
    c = datasets.c
    query = select(datasets).where(c.workspace_id == workspace_id, ~c.archived).order_by(c.key.desc())
    return list(conn.execute((query if before is None else query.where(c.key < before)).limit(limit)))


def uses(conn: Connection, dataset: DatasetRow, before: int | None, limit: int) -> list[Row[Any]]:
    """The experiments that pinned the dataset, newest first."""
    c = experiments.c
    query = select(c.key, c.id, c.title, c.status, c.dataset_revision, c.created_at)
    query = query.where(c.dataset_id == dataset.id, ~c.archived).order_by(c.key.desc())
    return list(conn.execute((query if before is None else query.where(c.key < before)).limit(limit)))


def pin(conn: Connection, workspace_id: str, dataset_id: str) -> int:
    """The revision that an experiment starting now refers to."""
    dataset = get(conn, workspace_id, dataset_id)
    require_active(dataset)
    return int(dataset.revision)


def version_at(conn: Connection, dataset: DatasetRow, revision: int) -> Row[Any]:
    """The dataset's own version, with its `input_key`, as it stood at a revision."""
    if revision > dataset.revision:
        raise NotFound(f"{dataset.name!r} has no revision {revision}. Its latest is {dataset.revision}.")
    c = dataset_versions.c
    query = select(dataset_versions).where(c.dataset_key == dataset.key, c.live_from <= revision)
    return conn.execute(query.order_by(c.version.desc()).limit(1)).one()


def versions(conn: Connection, dataset: DatasetRow, offset: int, limit: int) -> list[Row[Any]]:
    """Newest first."""
    c = dataset_versions.c
    query = select(dataset_versions).where(c.dataset_key == dataset.key).order_by(c.version.desc())
    return list(conn.execute(query.offset(offset).limit(limit)))


def create(
    conn: Connection,
    workspace_id: str,
    dataset_id: str,
    name: str,
    input_key: str,
    extra: dict[str, Any] | None = None,
    envelope: dict[str, Any] | None = None,
) -> DatasetRow:
    check_naming(name, input_key)
    columns = {"id": dataset_id, "input_key": input_key.strip(), "extra": extra}
    row = artifacts.create(
        conn,
        datasets,
        "dataset",
        workspace_id,
        name,
        envelope,
        version=1,
        revision=0,
        record_count=0,
        **columns,
    )
    keep_version(conn, row)
    return row


def revise(conn: Connection, dataset: DatasetRow, grown_by: int = 0, **values: Any) -> DatasetRow:
    """Go to the next revision. The caller holds the dataset's lock."""
    values = {"revision": dataset.revision + 1, "record_count": dataset.record_count + grown_by} | values
    return artifacts.change(conn, datasets, dataset, **values)


def check_naming(name: str, input_key: str | None = None) -> None:
    if fault := wire.naming_fault(name, input_key):
        raise Invalid(fault)


def keep_version(conn: Connection, dataset: DatasetRow) -> None:
    conn.execute(
        insert(dataset_versions).values(
            dataset_key=dataset.key,
            version=dataset.version,
            live_from=dataset.revision,
            input_key=dataset.input_key,
            extra=dataset.extra,
            created_at=dataset.updated_at,
        )
    )


def require_active(dataset: DatasetRow) -> None:
    if dataset.archived:
        raise Conflict(f"The dataset {dataset.name!r} is archived, so it can be read but not run or changed.")


def view(dataset: DatasetRow) -> wire.Dataset:
    return {
        "dataset_id": dataset.id,
        "name": dataset.name,
        "revision": dataset.revision,
        "record_count": dataset.record_count,
        "input_key": dataset.input_key,
        "archived": dataset.archived,
        "created_at": dataset.created_at,
        "updated_at": dataset.updated_at,
    }


def use_view(experiment: Row[Any]) -> wire.Use:
    return {
        "experiment_id": experiment.id,
        "name": experiment.title,
        "status": experiment.status,
        "revision": experiment.dataset_revision,
        "started_at": experiment.created_at,
    }


def _unknown(workspace_id: str, reference: str) -> NotFound:
    return NotFound(
        f"There is no dataset {reference!r} in {workspace_id}. `evalfleet dataset list` shows them."
    )
