"""Scorers and their versions. A version's definition is a `ScorerSpec`, or what an outside harness sent."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, insert, select

from evalfleet_core.model.experiments import PinnedScorer, ScorerSpec
from evalfleet_registry.refusals import Conflict, NotFound
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.artifacts import ArtifactRow, Object, Page, Window
from evalfleet_registry.store.schema import scorer_versions, scorers

KIND = "scorer"

_V = scorer_versions.c
_ROWS = select(
    scorers,
    _V.version.label("ordinal"),
    _V.digest,
    _V.definition.label("stored"),
    _V.created_at.label("defined_at"),
).join_from(scorers, scorer_versions)


@dataclass(slots=True)
class ScorerRow(ArtifactRow):
    """A scorer, whose latest version is `version`, with its version number `ordinal`."""

    version: int
    ordinal: int
    digest: str
    stored: Object
    defined_at: float

    @property
    def definition(self) -> Object:
        """The definition in the Atlan protocol's terms, whoever made the version."""
        if "scorer_kind" in self.stored:
            return self.stored
        return {"scorer_kind": "code", "source_type": "local", "source_metadata": {"evalfleet": self.stored}}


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


def create(conn: Connection, workspace_id: str, name: str, envelope: Object, definition: Object) -> ScorerRow:
    scorer = artifacts.create(conn, scorers, KIND, workspace_id, name, envelope=envelope, version=0)
    _append(conn, scorer.id, _digest(definition), definition)
    return get(conn, workspace_id, scorer.id)


def define(conn: Connection, scorer: ScorerRow, definition: Object) -> None:
    """Append a version to a scorer that is locked, unless its definition is that of the latest."""
    if (digest := _digest(definition)) != _digest(scorer.definition):
        if scorer.archived:
            raise Conflict(f"{scorer.id} is archived, so its definition cannot change.")
        _append(conn, scorer.id, digest, definition)


def get(
    conn: Connection, workspace_id: str, scorer_id: str, version: int | None = None, *, lock: bool = False
) -> ScorerRow:
    """Return a scorer with one of its versions, by default the latest."""
    if (scorer := artifacts.find(conn, scorers, workspace_id, id=scorer_id, lock=lock)) is None:
        raise NotFound(f"There is no scorer {scorer_id!r} in {workspace_id}.")
    ordinal = scorer.version if version is None else version
    if not 1 <= ordinal <= scorer.version:
        raise NotFound(f"{scorer_id} has no version {ordinal}. Its latest is {scorer.version}.")
    return ScorerRow.of(conn.execute(_ROWS.where(scorers.c.key == scorer.key, _V.version == ordinal)).one())


def change(conn: Connection, scorer: ScorerRow, **columns: Any) -> ScorerRow:
    artifacts.change(conn, scorers, scorer.id, **columns)
    return get(conn, scorer.workspace_id, scorer.id)


def page(conn: Connection, workspace_id: str, kind: str | None, window: Window) -> Page[ScorerRow]:
    """Return scorers oldest first, so that a scan is not upset by those that are created meanwhile."""
    latest = _V.version == scorers.c.version
    query = _ROWS.where(latest, scorers.c.workspace_id == workspace_id, ~scorers.c.archived)
    keep = None if kind is None else lambda row: ScorerRow.of(row).definition["scorer_kind"] == kind
    found = artifacts.page(conn, query, window, artifacts.sortable(scorers), scorers.c.key, keep)
    return found.map(ScorerRow.of)


def versions(conn: Connection, scorer: ScorerRow, window: Window) -> Page[ScorerRow]:
    query = _ROWS.where(scorers.c.key == scorer.key)
    sorts = {"version_ordinal": _V.version, "created_at": _V.created_at, "updated_at": _V.created_at}
    return artifacts.page(conn, query, window, sorts, _V.version.desc()).map(ScorerRow.of)


def _digest(definition: Object) -> str:
    return hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()


def _append(conn: Connection, scorer_id: str, digest: str, definition: Mapping[str, Any]) -> int:
    scorer = artifacts.change(conn, scorers, scorer_id, version=scorers.c.version + 1)
    row = {"version": scorer.version, "digest": digest, "definition": definition}
    conn.execute(insert(scorer_versions).values(scorer_key=scorer.key, created_at=scorer.updated_at, **row))
    return int(scorer.version)


def _pin(conn: Connection, workspace_id: str, name: str, spec: ScorerSpec) -> PinnedScorer:
    with suppress(Conflict):
        artifacts.create(conn, scorers, KIND, workspace_id, name, version=0)
    named = select(scorers).filter_by(workspace_id=workspace_id, name=name)
    scorer = conn.execute(named.with_for_update()).one()
    same = select(_V.version).where(_V.scorer_key == scorer.key, _V.digest == spec["digest"])
    version = conn.scalar(same) or _append(conn, scorer.id, spec["digest"], spec)
    return {**spec, "scorer_id": scorer.id, "version": version}
