"""What can be done to any table that has the `artifact()` columns. `kind` is the prefix of its ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, func, select, update
from sqlalchemy.exc import IntegrityError

from evalfleet_core.base.ids import new_id
from evalfleet_registry.refusals import Conflict, InvalidQuery, NotFound
from evalfleet_registry.store.db.database import now, upsert

Keep = Callable[[Row[Any]], bool]


class Window(NamedTuple):
    """The rows that an offset page asks for. In `sort`, a leading `-` means descending."""

    limit: int = 50
    offset: int = 0
    sort: Sequence[str] = ()


class Page(NamedTuple):
    rows: Sequence[Row[Any]]
    total: int


def create(
    conn: Connection,
    table: Table,
    kind: str,
    workspace_id: str,
    name: str,
    envelope: Mapping[str, Any] | None,
    **columns: Any,
) -> Row[Any]:
    """A taken name is a `Conflict`, after which the transaction can go on."""
    moment = now(conn)
    values: dict[str, Any] = {
        "id": new_id(kind),
        "workspace_id": workspace_id,
        "name": name,
        "envelope": envelope,
    }
    values |= {"created_at": moment, "updated_at": moment} | columns
    insert = upsert(conn, table).on_conflict_do_nothing().returning(table)
    row = conn.execute(insert, values).first()
    if row is None:
        raise name_taken(kind, name)
    return row


def get(
    conn: Connection, table: Table, kind: str, workspace_id: str, artifact_id: str, *, lock: bool = False
) -> Row[Any]:
    """Archived or not."""
    query = select(table).where(table.c.id == artifact_id, table.c.workspace_id == workspace_id)
    row = conn.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise NotFound(f"There is no {kind.replace('_', ' ')} {artifact_id!r} in {workspace_id}.")
    return row


def change(conn: Connection, table: Table, row: Row[Any], **columns: Any) -> Row[Any]:
    """The row as it is afterwards."""
    statement = update(table).where(table.c.key == row.key).values({"updated_at": now(conn)} | columns)
    try:
        return conn.execute(statement.returning(table)).one()
    except IntegrityError:
        if "name" not in columns:
            raise
        raise name_taken(row.id.rpartition("_")[0], columns["name"]) from None


def archive(conn: Connection, table: Table, row: Row[Any]) -> Row[Any]:
    return row if row.archived else change(conn, table, row, archived=True)


def name_taken(kind: str, name: str) -> Conflict:
    return Conflict(
        f"The {kind.replace('_', ' ')} name {name!r} is taken in this workspace. Archiving does not free a name."
    )


def visible(table: Table, workspace_id: str) -> Select[Any]:
    return select(table).where(table.c.workspace_id == workspace_id, ~table.c.archived)


def sortable(table: Table) -> dict[str, ColumnElement[Any]]:
    return {name: table.c[name] for name in ("id", "name", "created_at", "updated_at")}


def page(
    conn: Connection,
    query: Select[Any],
    window: Window,
    sorts: Mapping[str, ColumnElement[Any]],
    order: ColumnElement[Any],
    keep: Keep | None = None,
) -> Page:
    """`order` is the default order, and breaks ties, so it must be unique.

    `keep` is for tests on stored JSON or on case-folded text, which the two databases would not agree on.
    """
    ordered = query.order_by(*(_direction(sorts, field) for field in window.sort), order)
    if keep is None:
        total = conn.execute(select(func.count()).select_from(query.subquery())).scalar_one()
        return Page(conn.execute(ordered.limit(window.limit).offset(window.offset)).all(), total)
    rows, total = [], 0
    for row in filter(keep, conn.execute(ordered.execution_options(yield_per=500))):
        if window.offset <= total < window.offset + window.limit:
            rows.append(row)
        total += 1
    return Page(rows, total)


def mentions(text: str) -> Keep:
    """Keeps the artifacts that have every word of `text`, in any case, in their names or description."""
    words = text.casefold().split()

    def keep(row: Row[Any]) -> bool:
        envelope = row.envelope or {}
        parts = (row.name, envelope.get("display_name"), envelope.get("description"))
        found = " ".join(filter(None, (*parts, row._mapping.get("title")))).casefold()
        return all(word in found for word in words)

    return keep


def _direction(sorts: Mapping[str, ColumnElement[Any]], field: str) -> ColumnElement[Any]:
    column = sorts.get(field.removeprefix("-"))
    if column is None:
        raise InvalidQuery(f"Cannot sort by {field!r}. The choices are {', '.join(sorts)}.")
    return column.desc() if field.startswith("-") else column.asc()
