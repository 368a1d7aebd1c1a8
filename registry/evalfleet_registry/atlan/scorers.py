"""The routes for scorers and their versions. A judge's definition is kept and given back, and never run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, Header, Response
from pydantic import StrictFloat
from typing_extensions import TypedDict

from evalfleet_registry.atlan import protocol
from evalfleet_registry.atlan.protocol import Artifact, Listed, OffsetPage
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import Invalid, Stale
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.artifacts import ArtifactPatch, NewArtifact, Object, Provenance
from evalfleet_registry.store.experiments import scorers
from evalfleet_registry.store.experiments.scorers import ScorerRow

router = APIRouter(prefix="/eval/v1/scorers", tags=["scorers"])

ScorerKind = Literal["code", "llm_judge", "human"]


class Message(TypedDict):
    """One message of a judge's prompt."""

    role: Literal["system", "user", "assistant"]
    content: str


class Choice(TypedDict):
    """One answer that a judge may give."""

    name: str
    criteria: NotRequired[str | None]
    score: NotRequired[StrictFloat | None]


class Question(TypedDict):
    """One question that a judge is asked."""

    type: Literal["choice", "score", "boolean"]
    instructions: str
    criteria: NotRequired[Any]


class _Definition(TypedDict, total=False):
    """What a scorer does. It is checked because a client reads every scorer to find one, and must parse each."""

    scope: Literal["result", "session", "trace"] | None
    spec: Object | None
    outputs: Object | None
    backend: Literal["llm", "classifier"] | None
    model: str | None
    messages: list[Message] | None
    output_type: Literal["classification", "score"] | None
    choices: list[Choice] | None
    state: dict[str, str] | None
    questions: dict[str, Question] | None


class NewScorer(NewArtifact, _Definition):
    scorer_kind: ScorerKind


class ScorerPatch(ArtifactPatch, Provenance, _Definition, total=False):
    scorer_kind: ScorerKind | None


class Scorer(NewScorer, Artifact):
    """One version of a scorer."""


_VERSIONED = {*_Definition.__annotations__, *Provenance.__annotations__}


@router.post("", status_code=201, response_model=Scorer)
def create_scorer(store: Store, header: WorkspaceHeader, new: NewScorer) -> Response:
    workspace = protocol.workspace_of(new["workspace_id"], header)
    labels = {key: value for key, value in artifacts.envelope_of(new).items() if key not in _VERSIONED}
    definition = _redefined({"scorer_kind": new["scorer_kind"]}, new)
    with store.write() as conn:
        return _answer(scorers.create(conn, workspace, new["name"], labels, definition), 201)


@router.get("", response_model=OffsetPage[Scorer])
def list_scorers(
    store: Store, workspace: Workspace, window: Listed, scorer_kind: ScorerKind | None = None
) -> Response:
    with store.read() as conn:
        return protocol.answer_page(scorers.page(conn, workspace, scorer_kind, window), window, _view)


@router.get("/{scorer_id}", response_model=Scorer)
def get_scorer(store: Store, workspace: Workspace, scorer_id: str) -> Response:
    with store.read() as conn:
        return _answer(scorers.get(conn, workspace, scorer_id))


@router.patch("/{scorer_id}", response_model=Scorer)
def update_scorer(
    store: Store,
    workspace: Workspace,
    scorer_id: str,
    patch: ScorerPatch,
    if_match: Annotated[str | None, Header(description="The `etag` of the version that was read.")] = None,
) -> Response:
    """Change a scorer. A change to anything but `display_name` and `description` appends a version."""
    with store.write() as conn:
        scorer = scorers.get(conn, workspace, scorer_id, lock=True)
        if if_match is not None and not _matches(if_match, scorer.version):
            raise Stale(f"{scorer_id} is now at version {scorer.version}. Read it again.")
        for key, fixed in (("name", scorer.name), ("scorer_kind", scorer.definition["scorer_kind"])):
            if patch.get(key) not in (None, fixed):
                raise Invalid(f"A scorer's {key} cannot change.", "immutable_field")
        scorers.define(conn, scorer, _redefined(scorer.definition, patch))
        return _answer(scorers.change(conn, scorer, envelope=artifacts.patched(scorer.envelope, patch)))


@router.post("/{scorer_id}/archive", response_model=Scorer)
def archive_scorer(store: Store, workspace: Workspace, scorer_id: str) -> Response:
    with store.write() as conn:
        scorer = scorers.get(conn, workspace, scorer_id, lock=True)
        return _answer(scorers.change(conn, scorer, archived=True))


@router.get("/{scorer_id}/versions", response_model=OffsetPage[Scorer])
def list_scorer_versions(store: Store, workspace: Workspace, scorer_id: str, window: Listed) -> Response:
    with store.read() as conn:
        page = scorers.versions(conn, scorers.get(conn, workspace, scorer_id), window)
    return protocol.answer_page(page, window, _view)


@router.get("/{scorer_id}/versions/{version}", response_model=Scorer)
def get_scorer_version(store: Store, workspace: Workspace, scorer_id: str, version: int) -> Response:
    with store.read() as conn:
        return _answer(scorers.get(conn, workspace, scorer_id, version))


def _redefined(definition: Object, body: Mapping[str, Any]) -> Object:
    changed = definition | {key: value for key, value in body.items() if key in _VERSIONED}
    return {key: value for key, value in changed.items() if value is not None}


def _matches(if_match: str, version: int) -> bool:
    return any(tag.strip().strip('"') in ("*", str(version)) for tag in if_match.split(","))


def _view(row: ScorerRow) -> Object:
    latest = row.ordinal == row.version
    return protocol.view(
        scorers.KIND,
        row,
        version=row.ordinal,
        is_latest=latest,
        content_hash_hex=row.digest.removeprefix("sha256:"),
        updated_at=protocol.timestamp(row.updated_at if latest else row.defined_at),
        commit_ts=protocol.timestamp(row.defined_at),
        **row.definition,
    )


def _answer(row: ScorerRow, status: int = 200) -> Response:
    return json_response(_view(row), status, {"ETag": protocol.etag(row.ordinal)})
