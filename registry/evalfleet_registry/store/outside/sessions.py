"""A session is how an outside harness files an experiment under the agent or harness that it tested."""

from dataclasses import dataclass
from typing import Literal, NotRequired

from sqlalchemy import Connection
from typing_extensions import TypedDict

from evalfleet_registry.store import artifacts
from evalfleet_registry.store.artifacts import ArtifactRow, Key, NewArtifact, Page, Window
from evalfleet_registry.store.schema import sessions

KIND = "session"


class _Notes(TypedDict, total=False):
    """The fields of a session that are kept in its envelope."""

    title: str | None
    model_id: str | None
    stop_reason: str | None
    error: str | None


class NewSession(NewArtifact, _Notes):
    subject_kind: Literal["agent", "harness"]
    subject_id: Key
    session_status: Literal["running", "completed", "failed", "unknown"]
    external_session_id: NotRequired[Key | None]


@dataclass(slots=True)
class SessionRow(ArtifactRow):
    subject_kind: str
    subject_id: str
    external_session_id: str | None
    status: str


def create(conn: Connection, workspace_id: str, new: NewSession) -> SessionRow:
    notes = {key: value for key, value in new.items() if key in _Notes.__annotations__}
    columns = {name: new.get(name) for name in ("subject_kind", "subject_id", "external_session_id")}
    columns |= {"status": new["session_status"], "envelope": artifacts.envelope_of(new) | notes}
    return SessionRow.of(artifacts.create(conn, sessions, KIND, workspace_id, new["name"], **columns))


def page(conn: Connection, workspace_id: str, window: Window, **equal: str | None) -> Page[SessionRow]:
    """Return the sessions that match whatever is given, newest first unless the window sorts."""
    given = {name: value for name, value in equal.items() if value is not None}
    query, sorts = artifacts.visible(sessions, workspace_id).filter_by(**given), artifacts.sortable(sessions)
    return artifacts.page(conn, query, window, sorts, sessions.c.key.desc()).map(SessionRow.of)
