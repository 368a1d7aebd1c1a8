"""Reading the cases that an experiment pinned."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, case, func, select

from evalfleet_registry.store.schema.data import cases, record_versions, records

_FROM_A_RECORD = cases.c.record_version_key.is_not(None)
# Lookups, not joins: SQLite would build a joined subquery in full before an outer join to it.
_RECORD_BODY = select(record_versions.c.body).where(record_versions.c.key == cases.c.record_version_key)
_ALIAS = select(records.c.alias).where(records.c.id == cases.c.case_id)

resolved = select(
    cases.c.experiment_key,
    cases.c.position,
    cases.c.case_id,
    func.coalesce(cases.c.body, _RECORD_BODY.scalar_subquery()).label("body"),
    case((_FROM_A_RECORD, cases.c.case_id)).label("record_id"),
    case((_FROM_A_RECORD, _ALIAS.scalar_subquery())).label("alias"),
).subquery("resolved")
"""Every case with its body, wherever that is kept. `record_id` and `alias` are NULL outside a dataset."""

_IDS = select(cases.c.position, cases.c.case_id).where(
    cases.c.experiment_key == bindparam("key"),
    cases.c.position.between(bindparam("first"), bindparam("last")),
)
_BODIES = select(resolved.c.case_id, resolved.c.body).where(
    resolved.c.experiment_key == bindparam("key"), resolved.c.case_id.in_(bindparam("ids", expanding=True))
)


def ids(conn: Connection, experiment_key: int, first: int, last: int) -> dict[int, str]:
    """By position."""
    return dict(conn.execute(_IDS, {"key": experiment_key, "first": first, "last": last}).all())


def bodies(conn: Connection, experiment_key: int, case_ids: Collection[str]) -> dict[str, str]:
    """Each case's `CaseBody` as JSON text, by id."""
    return dict(conn.execute(_BODIES, {"key": experiment_key, "ids": list(case_ids)}).all())
