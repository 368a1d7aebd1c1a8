"""Scorers and their versions. A version's definition is a `ScorerSpec`, or what an outside client sent."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, insert, select, update

from evalfleet_core.base.ids import new_id
from evalfleet_core.model.experiments import PinnedScorer, ScorerSpec
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.db.database import now, upsert
from evalfleet_registry.store.schema import scorer_versions, scorers

KIND = "scorer"

_VERSIONS = select(
    scorers,
    scorer_versions.c.version.label("ordinal"),
    scorer_versions.c.digest,
    scorer_versions.c.definition,
    scorer_versions.c.created_at.label("defined_at"),
).join_from(scorers, scorer_versions)


def pin(
    conn: Connection, workspace_id: str, eval_name: str, specs: Sequence[ScorerSpec]
) -> list[PinnedScorer]:
    """Give each scorer its version: the one that already has its digest, or else a new one."""
    # Locking in one order keeps two starts of the same eval from deadlocking.
    pinned = {
        spec["name"]: _pin(conn, workspace_id, f"{eval_name}/{spec['name']}", spec)
        for spec in sorted(specs, key=lambda spec: spec["name"])
    }
    return [pinned[spec["name"]] for spec in specs]


def create(
    conn: Connection, workspace_id: str, name: str, envelope: Mapping[str, Any], definition: Mapping[str, Any]
) -> Row[Any]:
    scorer = artifacts.create(conn, scorers, KIND, workspace_id, name, envelope, version=0)
    define(conn, scorer, definition)
    return get(conn, workspace_id, scorer.id)


def define(conn: Connection, scorer: Row[Any], definition: Mapping[str, Any]) -> None:
    """Append a version to a scorer that is locked."""
    _append(conn, scorer, digest(definition), definition)


def digest(definition: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()


def get(
    conn: Connection, workspace_id: str, scorer_id: str, version: int | None = None, *, lock: bool = False
) -> Row[Any]:
    """A scorer with one of its versions, by default the latest."""
    scorer = artifacts.get(conn, scorers, KIND, workspace_id, scorer_id, lock=lock)
    ordinal = scorer.version if version is None else version
    if not 1 <= ordinal <= scorer.version:
        raise NotFound(f"{scorer_id} has no version {ordinal}. Its latest is {scorer.version}.")
    return conn.execute(_versions_of(scorer).where(scorer_versions.c.version == ordinal)).one()


def change(conn: Connection, scorer: Row[Any], **columns: Any) -> Row[Any]:
    artifacts.change(conn, scorers, scorer, **columns)
    return get(conn, scorer.workspace_id, scorer.id)


def page(conn: Connection, workspace_id: str, kind: str | None, window: artifacts.Window) -> artifacts.Page:
    """Oldest first, so that a scan is not upset by scorers that are created meanwhile."""
    latest = scorer_versions.c.version == scorers.c.version
    query = _VERSIONS.where(latest, scorers.c.workspace_id == workspace_id, ~scorers.c.archived)
    keep = None if kind is None else lambda row: definition(row)["scorer_kind"] == kind
    return artifacts.page(conn, query, window, artifacts.sortable(scorers), scorers.c.key, keep)


def versions(conn: Connection, scorer: Row[Any], window: artifacts.Window) -> artifacts.Page:
    c = scorer_versions.c
    sorts = {"version_ordinal": c.version, "created_at": c.created_at, "updated_at": c.created_at}
    return artifacts.page(conn, _versions_of(scorer), window, sorts, c.version.desc())


def definition(version: Row[Any]) -> dict[str, Any]:
    """In the protocol's terms, whoever made the version."""
    stored: dict[str, Any] = version.definition
    if "scorer_kind" in stored:
        return stored
    return {"scorer_kind": "code", "source_type": "local", "source_metadata": {"evalfleet": stored}}


def _versions_of(scorer: Row[Any]) -> Select[Any]:
    return _VERSIONS.where(scorers.c.key == scorer.key)


def _append(conn: Connection, scorer: Row[Any], digest: str, definition: Mapping[str, Any]) -> int:
    version: int = scorer.version + 1
    moment = now(conn)
    row = {"version": version, "digest": digest, "definition": definition, "created_at": moment}
    conn.execute(insert(scorer_versions).values(scorer_key=scorer.key, **row))
    conn.execute(
        update(scorers).where(scorers.c.key == scorer.key).values(version=version, updated_at=moment)
    )
    return version


def _pin(conn: Connection, workspace_id: str, name: str, spec: ScorerSpec) -> PinnedScorer:
    moment = now(conn)
    new = {"id": new_id("scorer"), "version": 0, "created_at": moment, "updated_at": moment}
    conn.execute(
        upsert(conn, scorers).values(workspace_id=workspace_id, name=name, **new).on_conflict_do_nothing()
    )
    named = select(scorers).where(scorers.c.workspace_id == workspace_id, scorers.c.name == name)
    scorer = conn.execute(named.with_for_update()).one()
    same = (scorer_versions.c.scorer_key == scorer.key, scorer_versions.c.digest == spec["digest"])
    version = conn.scalar(select(scorer_versions.c.version).where(*same))
    if version is None:
        version = _append(conn, scorer, spec["digest"], spec)
    return {**spec, "scorer_id": scorer.id, "version": version}
