"""Reading the cases that an experiment pinned."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, select

from evalfleet_registry.store.schema import cases

_OWN = cases.c.experiment_key == bindparam("key")
_IDS = select(cases.c.position, cases.c.case_id).where(
    _OWN, cases.c.position.between(bindparam("first"), bindparam("last"))
)
_BODIES = select(cases.c.case_id, cases.c.body).where(
    _OWN, cases.c.case_id.in_(bindparam("ids", expanding=True))
)


def ids(conn: Connection, experiment_key: int, first: int, last: int) -> dict[int, str]:
    """By position."""
    return dict(conn.execute(_IDS, {"key": experiment_key, "first": first, "last": last}).all())


def bodies(conn: Connection, experiment_key: int, case_ids: Collection[str]) -> dict[str, str]:
    """Each case's `CaseBody` as JSON text, by id."""
    return dict(conn.execute(_BODIES, {"key": experiment_key, "ids": list(case_ids)}).all())
