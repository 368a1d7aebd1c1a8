"""Scorers and their versions."""

from collections.abc import Sequence

from sqlalchemy import Connection, insert, select, update

from evalfleet import _wire as wire
from evalfleet._ids import new_id
from evalfleet_registry.store.database import now, upsert
from evalfleet_registry.store.schema import scorer_versions, scorers


def pin(
    conn: Connection, workspace_id: str, eval_name: str, specs: Sequence[wire.ScorerSpec]
) -> list[wire.PinnedScorer]:
    """Give each scorer its version: the one that already has its digest, or else a new one."""
    # Locking in one order keeps two starts of the same eval from deadlocking.
    pinned = {
        spec["name"]: _pin(conn, workspace_id, f"{eval_name}/{spec['name']}", spec)
        for spec in sorted(specs, key=lambda spec: spec["name"])
    }
    return [pinned[spec["name"]] for spec in specs]


def _pin(conn: Connection, workspace_id: str, name: str, spec: wire.ScorerSpec) -> wire.PinnedScorer:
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
        version = scorer.version + 1
        conn.execute(
            insert(scorer_versions).values(
                scorer_key=scorer.key,
                version=version,
                digest=spec["digest"],
                definition=spec,
                created_at=moment,
            )
        )
        conn.execute(
            update(scorers).where(scorers.c.key == scorer.key).values(version=version, updated_at=moment)
        )
    return {**spec, "scorer_id": scorer.id, "version": version}
