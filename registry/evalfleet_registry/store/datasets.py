"""Datasets. Each change to one, or to its records, makes a revision, and every revision stays readable."""

from sqlalchemy import Connection, select

from evalfleet_registry.refusals import Conflict, NotFound
from evalfleet_registry.store.schema.data import datasets


def pin(conn: Connection, workspace_id: str, dataset_id: str) -> int:
    """The revision that an experiment starting now refers to."""
    c = datasets.c
    row = conn.execute(select(datasets).where(c.id == dataset_id, c.workspace_id == workspace_id)).first()
    if row is None:
        raise NotFound(f"There is no dataset {dataset_id!r}.")
    if row.archived:
        raise Conflict(f"The dataset {row.name!r} is archived.")
    return int(row.revision)
