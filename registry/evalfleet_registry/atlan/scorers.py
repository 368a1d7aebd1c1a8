"""Scorers and their versions. A judge's definition is kept and given back, and never run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, Header, Response
from pydantic import StrictFloat
from sqlalchemy import Row
from typing_extensions import TypedDict

from evalfleet_registry.atlan import envelope, pages
from evalfleet_registry.atlan.envelope import Artifact, ArtifactPatch, NewArtifact, Object, Provenance
from evalfleet_registry.http.dependencies import Store, Workspace, WorkspaceHeader
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.refusals import Conflict, Invalid, Stale
from evalfleet_registry.store.experiments import scorers

router = APIRouter(prefix="/eval/v1/scorers", tags=["scorers"])

ScorerKind = Literal["code", "llm_judge", "human"]


# A client reads every scorer to find one, so a judge that it could not parse must not get in.
class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


class Choice(TypedDict):
    name: str
    criteria: NotRequired[str | None]
    score: NotRequired[StrictFloat | None]


class Question(TypedDict):
    type: Literal["choice", "score", "boolean"]
    instructions: str
    criteria: NotRequired[Any]


class _Definition(TypedDict, total=False):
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


class Scorer(Artifact, _Definition):
    scorer_kind: ScorerKind


_VERSIONED = {*_Definition.__annotations__, *Provenance.__annotations__}


@router.post("", status_code=201, response_model=Scorer)
def create_scorer(store: Store, header: WorkspaceHeader, new: NewScorer) -> Response:
    workspace = envelope.workspace_of(new["workspace_id"], header)
    labels = {key: value for key, value in envelope.described(new).items() if key not in _VERSIONED}
    definition = _redefined({"scorer_kind": new["scorer_kind"]}, new)
    with store.write() as conn:
        return _answer(scorers.create(conn, workspace, new["name"], labels, definition), 201)


@router.get("", response_model=pages.OffsetPage[Scorer])
def list_scorers(
    store: Store, workspace: Workspace, window: pages.Listed, scorer_kind: ScorerKind | None = None
) -> Response:
    with store.read() as conn:
        return pages.answer(scorers.page(conn, workspace, scorer_kind, window), window, _view)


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
    """A change to anything but `display_name` and `description` appends a version."""
    with store.write() as conn:
        scorer = scorers.get(conn, workspace, scorer_id, lock=True)
        current = scorers.definition(scorer)
        if if_match is not None and not _matches(if_match, scorer.version):
            raise Stale(f"{scorer_id} is now at version {scorer.version}. Read it again.")
        for key, fixed in (("name", scorer.name), ("scorer_kind", current["scorer_kind"])):
            if patch.get(key) not in (None, fixed):
                raise Invalid(f"A scorer's {key} cannot change.", "immutable_field")
        definition = _redefined(current, patch)
        if scorers.digest(definition) != scorers.digest(current):
            if scorer.archived:
                raise Conflict(f"{scorer_id} is archived, so its definition cannot change.")
            scorers.define(conn, scorer, definition)
        return _answer(scorers.change(conn, scorer, envelope=envelope.patched(scorer, patch)["envelope"]))


@router.post("/{scorer_id}/archive", response_model=Scorer)
def archive_scorer(store: Store, workspace: Workspace, scorer_id: str) -> Response:
    with store.write() as conn:
        return _answer(
            scorers.change(conn, scorers.get(conn, workspace, scorer_id, lock=True), archived=True)
        )


@router.get("/{scorer_id}/versions", response_model=pages.OffsetPage[Scorer])
def list_scorer_versions(
    store: Store, workspace: Workspace, scorer_id: str, window: pages.Listed
) -> Response:
    with store.read() as conn:
        page = scorers.versions(conn, scorers.get(conn, workspace, scorer_id), window)
    return pages.answer(page, window, _view)


@router.get("/{scorer_id}/versions/{version}", response_model=Scorer)
def get_scorer_version(store: Store, workspace: Workspace, scorer_id: str, version: int) -> Response:
    with store.read() as conn:
        return _answer(scorers.get(conn, workspace, scorer_id, version))


def _redefined(definition: Object, body: Mapping[str, Any]) -> Object:
    changed = definition | {key: value for key, value in body.items() if key in _VERSIONED}
    return {key: value for key, value in changed.items() if value is not None}


def _matches(if_match: str, version: int) -> bool:
    return any(tag.strip().strip('"') in ("*", str(version)) for tag in if_match.split(","))


def _view(row: Row[Any]) -> Object:
    latest = row.ordinal == row.version
    return envelope.view(
        scorers.KIND,
        row,
        version=row.ordinal,
        latest=latest,
        content_hash_hex=row.digest.removeprefix("sha256:"),
        updated_at=envelope.timestamp(row.updated_at if latest else row.defined_at),
        commit_ts=envelope.timestamp(row.defined_at),
        **scorers.definition(row),
    )


def _answer(row: Row[Any], status: int = 200) -> Response:
    response = json_response(_view(row), status)
    response.headers["ETag"] = envelope.etag(row.ordinal)
    return response
