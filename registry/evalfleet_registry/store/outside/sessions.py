"""Sessions, by which an outside client files an experiment under the agent or harness that it tested."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Row

from evalfleet_registry.store import artifacts
from evalfleet_registry.store.schema.evidence import sessions

KIND = "session"
_FILTERS = ("subject_kind", "subject_id", "external_session_id")


def create(
    conn: Connection, workspace_id: str, new: Mapping[str, Any], envelope: Mapping[str, Any]
) -> Row[Any]:
    columns = {name: new.get(name) for name in _FILTERS} | {"status": new["session_status"]}
    return artifacts.create(conn, sessions, KIND, workspace_id, new["name"], envelope, **columns)


def page(
    conn: Connection, workspace_id: str, window: artifacts.Window, **equal: str | None
) -> artifacts.Page:
    query = artifacts.visible(sessions, workspace_id).where(
        *(sessions.c[name] == value for name, value in equal.items() if value is not None)
    )
    return artifacts.page(conn, query, window, artifacts.sortable(sessions), sessions.c.key.desc())
