"""Reading the cases that an experiment pinned."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from sqlalchemy import Connection, bindparam, case, func, select

from evalfleet_core.model.cases import PinnedCase
from evalfleet_core.model.results import CaseName
from evalfleet_registry.store.db.database import first_page
from evalfleet_registry.store.schema import cases, datasets, record_versions, records

if TYPE_CHECKING:
    from evalfleet_registry.store.experiments.rows import ExperimentRow

_FROM_A_RECORD = cases.c.record_version_key.is_not(None)
# A lookup, not a join: SQLite would build a joined subquery in full before an outer join to it.
_RECORD_BODY = select(record_versions.c.body).where(record_versions.c.key == cases.c.record_version_key)

resolved = select(
    cases.c.experiment_key,
    cases.c.position,
    cases.c.case_id,
    func.coalesce(cases.c.body, _RECORD_BODY.scalar_subquery()).label("body"),
    case((_FROM_A_RECORD, cases.c.case_id)).label("record_id"),
).subquery("resolved")
"""Every case with its body, wherever that is kept. `record_id` is NULL outside a dataset."""

_IDS = select(cases.c.position, cases.c.case_id).where(
    cases.c.experiment_key == bindparam("key"),
    cases.c.position.between(bindparam("first"), bindparam("last")),
)
_BODIES = select(resolved.c.case_id, resolved.c.body).where(
    resolved.c.experiment_key == bindparam("key"), resolved.c.case_id.in_(bindparam("ids", expanding=True))
)


def ids(conn: Connection, experiment_key: int, first: int, last: int) -> dict[int, str]:
    """Return the ids of the cases from `first` to `last`, by position."""
    return dict(conn.execute(_IDS, {"key": experiment_key, "first": first, "last": last}).all())


def bodies(conn: Connection, experiment_key: int, case_ids: Collection[str]) -> dict[str, str]:
    """Return each case's `CaseBody` as JSON text, by id."""
    return dict(conn.execute(_BODIES, {"key": experiment_key, "ids": list(case_ids)}).all())


def page(
    conn: Connection, experiment: "ExperimentRow", after: int, limit: int
) -> tuple[list[PinnedCase], int | None]:
    """Return the cases past a position, and the position to go on from. Large cases make a short page."""
    c = resolved.c
    own = select().where(c.experiment_key == experiment.key, c.position > after).order_by(c.position)
    positions, last = first_page(conn, own.add_columns(c.position, func.length(c.body)), limit)
    rows = conn.execute(own.add_columns(c.case_id, c.body).limit(len(positions))).all()
    names: list[CaseName] = [{"case_id": row.case_id} for row in rows]
    add_aliases(conn, experiment, names)
    return [
        {"case_id": row.case_id, "alias": name.get("case_alias", row.case_id), "body": row.body}
        for row, name in zip(rows, names, strict=True)
    ], last


def id_of(conn: Connection, experiment: "ExperimentRow", reference: str) -> str:
    """Return a case's id, given that or the id it had in the file that was pushed to the experiment's dataset."""
    if experiment.dataset_id is None:
        return reference
    dataset_key = select(datasets.c.key).where(datasets.c.id == experiment.dataset_id).scalar_subquery()
    query = select(records.c.id).where(records.c.dataset_key == dataset_key, records.c.alias == reference)
    return conn.scalar(query) or reference


def add_aliases(conn: Connection, experiment: "ExperimentRow", results: Sequence[CaseName]) -> None:
    """Give each result of a pushed record the id that its case had in the file."""
    if experiment.dataset_id is None:
        return
    ids, own = {result["case_id"] for result in results}, records.c.workspace_id == experiment.workspace_id
    query = select(records.c.id, records.c.alias).where(records.c.id.in_(ids), own)
    aliases = {record_id: alias for record_id, alias in conn.execute(query) if alias != record_id}
    for result in results:
        if alias := aliases.get(result["case_id"]):
            result["case_alias"] = alias
