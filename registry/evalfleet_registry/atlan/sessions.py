"""The routes for sessions, and for the subjects that they name."""

from fastapi import APIRouter, Response

from evalfleet_registry.atlan import protocol
from evalfleet_registry.atlan.protocol import Artifact, Listed, OffsetPage
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.artifacts import Key, Object
from evalfleet_registry.store.outside import sessions
from evalfleet_registry.store.outside.sessions import NewSession, SessionRow

router = APIRouter(prefix="/agent/v1", tags=["sessions"])


class Session(NewSession, Artifact):
    """A session of an agent or a harness."""


@router.post("/sessions", status_code=201, response_model=Session)
def create_session(store: Store, header: WorkspaceHeader, new: NewSession) -> Response:
    workspace = protocol.workspace_of(new["workspace_id"], header)
    with store.write() as conn:
        return json_response(_view(sessions.create(conn, workspace, new)), 201)


@router.get("/sessions", response_model=OffsetPage[Session])
def list_sessions(
    store: Store,
    workspace: Workspace,
    window: Listed,
    subject_kind: Key | None = None,
    subject_id: Key | None = None,
    external_session_id: Key | None = None,
) -> Response:
    subject = {"subject_kind": subject_kind, "subject_id": subject_id}
    with store.read() as conn:
        page = sessions.page(conn, workspace, window, **subject, external_session_id=external_session_id)
    return protocol.answer_page(page, window, _view)


@router.get("/agents/{subject_id}", include_in_schema=False)
@router.get("/harnesses/{subject_id}", include_in_schema=False)
def get_subject(subject_id: str) -> Response:
    raise NotFound(f"The registry keeps no record of {subject_id!r}: a subject is only a label here.")


def _view(row: SessionRow) -> Object:
    return protocol.view(
        sessions.KIND,
        row,
        subject_kind=row.subject_kind,
        subject_id=row.subject_id,
        external_session_id=row.external_session_id,
        session_status=row.status,
    )
