"""Sessions, and the subjects that they name."""

from typing import Any, Literal, NotRequired

from fastapi import APIRouter, Response
from sqlalchemy import Row
from typing_extensions import TypedDict

from evalfleet_registry.atlan import envelope, pages
from evalfleet_registry.atlan.envelope import Artifact, Key, NewArtifact, Object
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.outside import sessions

router = APIRouter(prefix="/agent/v1", tags=["sessions"])


class _Notes(TypedDict, total=False):
    title: str | None
    model_id: str | None
    stop_reason: str | None
    error: str | None


class _Fields(_Notes):
    subject_kind: Literal["agent", "harness"]
    subject_id: Key
    session_status: Literal["running", "completed", "failed", "unknown"]
    external_session_id: NotRequired[Key | None]


class NewSession(NewArtifact, _Fields):
    pass


class Session(Artifact, _Fields):
    pass


@router.post("/sessions", status_code=201, response_model=Session)
def create_session(store: Store, header: WorkspaceHeader, new: NewSession) -> Response:
    workspace = envelope.workspace_of(new["workspace_id"], header)
    notes = {key: value for key, value in new.items() if key in _Notes.__annotations__}
    with store.write() as conn:
        return json_response(
            _view(sessions.create(conn, workspace, new, envelope.described(new) | notes)), 201
        )


@router.get("/sessions", response_model=pages.OffsetPage[Session])
def list_sessions(
    store: Store,
    workspace: Workspace,
    window: pages.Listed,
    subject_kind: Key | None = None,
    subject_id: Key | None = None,
    external_session_id: Key | None = None,
) -> Response:
    with store.read() as conn:
        page = sessions.page(
            conn,
            workspace,
            window,
            subject_kind=subject_kind,
            subject_id=subject_id,
            external_session_id=external_session_id,
        )
    return pages.answer(page, window, _view)


@router.get("/agents/{subject_id}", include_in_schema=False)
@router.get("/harnesses/{subject_id}", include_in_schema=False)
def get_subject(subject_id: str) -> Response:
    raise NotFound(f"The registry keeps no record of {subject_id!r}: a subject is only a label here.")


def _view(row: Row[Any]) -> Object:
    return envelope.view(
        sessions.KIND,
        row,
        subject_kind=row.subject_kind,
        subject_id=row.subject_id,
        external_session_id=row.external_session_id,
        session_status=row.status,
    )
