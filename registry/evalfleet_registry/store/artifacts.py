"""An artifact is a named thing in a workspace, such as a dataset or a scorer, in a table with `artifact()` columns.

Request bodies are plain dicts, so a key that a PATCH omits differs from one that it sets to null.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import StringConstraints
from sqlalchemy import ColumnElement, Connection, Row, Select, Table, func, select, update
from sqlalchemy.exc import IntegrityError
from typing_extensions import TypedDict

from evalfleet_core.base.ids import new_id
from evalfleet_registry.refusals import Conflict, InvalidQuery
from evalfleet_registry.store.db.database import now, upsert

Key = Annotated[str, StringConstraints(min_length=1, max_length=500, pattern=r"^[^\x00]*$")]
"""Text that goes in a column of its own: short enough to index, and without NUL or lone surrogates."""
WorkspaceId = Annotated[str, StringConstraints(pattern=r"^[!-~]{1,128}$")]
Object = dict[str, Any]
"""A JSON object with no fixed keys."""
Keep = Callable[[Row[Any]], bool]
Item = TypeVar("Item")
Other = TypeVar("Other")


class Provenance(TypedDict, total=False):
    """Where an outside harness says that an artifact came from."""

    source_type: Literal["git", "atlan", "local", "external"] | None
    source_metadata: Any
    source_id: str | None
    source_uri: str | None
    source_version: str | None
    source_created_at: str | None
    source_created_by: str | None
    source_last_modified_at: str | None
    source_last_modified_by: str | None
    source_synced_at: str | None


class Envelope(Provenance, total=False):
    """The descriptive fields of an artifact, which are stored together and given back as they came."""

    display_name: str | None
    description: str | None
    owner_id: str | None
    project_id: str | None
    repo_id: str | None


class NewArtifact(Envelope):
    """The fields that every request to create an artifact has."""

    name: Key
    workspace_id: WorkspaceId


class ArtifactPatch(TypedDict, total=False):
    """The fields that every request to change an artifact may have."""

    name: Key | None
    display_name: str | None
    description: str | None


@dataclass(slots=True)
class ArtifactRow:
    """The columns that every artifact has."""

    key: int
    id: str
    workspace_id: str
    name: str
    envelope: Object | None
    archived: bool
    created_at: float
    updated_at: float

    @classmethod
    def of(cls, row: Row[Any]) -> Self:
        return cls(**row._asdict())


class Window(NamedTuple):
    """The rows that an offset page asks for. In `sort`, a leading `-` means descending."""

    limit: int = 50
    offset: int = 0
    sort: Sequence[str] = ()


class Page(NamedTuple, Generic[Item]):
    """The rows in a window, and how many there are in all."""

    rows: Sequence[Item]
    total: int

    def map(self, convert: Callable[[Item], Other]) -> "Page[Other]":
        return Page([convert(row) for row in self.rows], self.total)


def envelope_of(new: Mapping[str, Any]) -> Object:
    return {key: new[key] for key in Envelope.__annotations__ if new.get(key) is not None}


def patched(envelope: Object | None, patch: ArtifactPatch) -> Object:
    """Return an envelope as a PATCH leaves it. A null clears its field."""
    changes = {key: value for key, value in patch.items() if key in ("display_name", "description")}
    return {key: value for key, value in ((envelope or {}) | changes).items() if value is not None}


def create(
    conn: Connection, table: Table, kind: str, workspace_id: str, name: str, **columns: Any
) -> Row[Any]:
    """Insert an artifact whose id starts with `kind`. A taken name is a `Conflict`, and the transaction can go on."""
    moment = now(conn)
    values = {"id": new_id(kind), "workspace_id": workspace_id, "name": name}
    insert = upsert(conn, table).on_conflict_do_nothing().returning(table)
    if row := conn.execute(insert, values | {"created_at": moment, "updated_at": moment} | columns).first():
        return row
    raise name_taken(kind, name)


def find(
    conn: Connection, table: Table, workspace_id: str, *, lock: bool = False, **equal: str
) -> Row[Any] | None:
    """Return the artifact with this `id` or `name`, archived or not. `lock` holds it until the transaction ends."""
    query = select(table).filter_by(workspace_id=workspace_id, **equal)
    return conn.execute(query.with_for_update() if lock else query).first()


def change(conn: Connection, table: Table, artifact_id: str, **columns: Any) -> Row[Any]:
    """Update an artifact, and return it as it is afterwards."""
    statement = update(table).where(table.c.id == artifact_id).values({"updated_at": now(conn)} | columns)
    try:
        return conn.execute(statement.returning(table)).one()
    except IntegrityError:
        if "name" not in columns:
            raise
        raise name_taken(artifact_id.rpartition("_")[0], columns["name"]) from None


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
) -> Page[Row[Any]]:
    """Return the query's rows in a window. `order` is the default order, and breaks ties, so it must be unique.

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
    """Make a test for the artifacts that have every word of `text`, in any case, in their names or description."""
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
