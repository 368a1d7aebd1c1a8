"""What takes a pass over two experiments' results. It is kept, since ended experiments never change."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zipfile import BadZipFile

from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError

from evalfleet_core.base.version import __version__
from evalfleet_core.gates import differences
from evalfleet_core.gates.findings import KINDS, Findings
from evalfleet_core.gates.regression import Pairs
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Database, DiskFull, upsert
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import snapshots, tally
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import pairing
from evalfleet_registry.store.schema.comparisons import comparisons
from evalfleet_registry.store.schema.data import datasets

KEPT_FROM_TRIALS = 2000
"""A smaller pair is compared in less time than a write may have to wait for."""
_FORM = f"{__version__} {','.join([*KINDS, *vars(Pairs())])}"
_FILES_LISTED = 200


def findings(
    database: Database,
    before: ExperimentRow,
    after: ExperimentRow,
    on_case: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """What the pair's results show, whatever the gate. `on_case` is called for each case that has to be read."""
    with database.read() as conn:
        if (found := known_findings(conn, before, after)) is not None:
            return found
        found = _derive(conn, before, after, on_case)
    if before.done + after.done >= KEPT_FROM_TRIALS:
        with suppress(DiskFull, DBAPIError), database.write() as conn:  # The answer does not depend on it.
            row = _key(before, after) | {"findings": found}
            conn.execute(upsert(conn, comparisons).on_conflict_do_nothing(), row)
    return found


def known_findings(conn: Connection, before: ExperimentRow, after: ExperimentRow) -> dict[str, Any] | None:
    """`findings`, if that takes no pass over the results. They are empty until both sides are completed."""
    if not before.status == after.status == "completed":
        return Findings({}, {}).document() | {"differences": []}
    kept: dict[str, Any] | None = conn.scalar(select(comparisons.c.findings).filter_by(**_key(before, after)))
    return kept


def _key(before: ExperimentRow, after: ExperimentRow) -> dict[str, Any]:
    return {"baseline_key": before.key, "candidate_key": after.key, "form": _FORM}


def _derive(
    conn: Connection, before: ExperimentRow, after: ExperimentRow, on_case: Callable[[], None]
) -> dict[str, Any]:
    gathered = Findings(*(tally.owners(side.tally, side.scorers) for side in (before, after)))
    unnamed = 0
    for key, old, new in pairing.paired(conn, before, after):
        unnamed += isinstance(key, int)
        gathered.add(key if isinstance(key, str) else f"#{key}", *old, *new)
        on_case()
    return gathered.document() | {
        # As text, because an outside client's scores can add up to more than JSON holds.
        "pairs": {name: _stored(pairs) for name, pairs in gathered.scores.items()},
        "unnamed": unnamed,
        "differences": [
            *differences.of_settings(experiments.view(before), experiments.view(after)),
            *differences.between("dataset", _dataset(conn, before), _dataset(conn, after)),
            *_code_differences(conn, before, after),
        ],
    }


def pairs_of(found: dict[str, Any]) -> dict[str, Pairs]:
    return {name: _restored(state) for name, state in found["pairs"].items()}


def _stored(pairs: Pairs) -> dict[str, Any]:
    return {name: value if math.isfinite(value) else str(value) for name, value in vars(pairs).items()}


def _restored(state: dict[str, Any]) -> Pairs:
    pairs = Pairs()
    vars(pairs).update({name: float(v) if isinstance(v, str) else v for name, v in state.items()})
    return pairs


def _dataset(conn: Connection, experiment: ExperimentRow) -> dict[str, Any]:
    if experiment.dataset_id is None:
        return {}
    name = conn.scalar(select(datasets.c.name).where(datasets.c.id == experiment.dataset_id))
    return {"name": name, "revision": experiment.dataset_revision}


def _code_differences(
    conn: Connection, before: ExperimentRow, after: ExperimentRow
) -> list[differences.Difference]:
    """By name only: a key that can only read may not see code."""
    codes = [(side.plan or {}).get("code") for side in (before, after)]
    digests = [code["digest"] for code in codes if code]
    if len(set(digests)) < 2:
        return []
    try:
        old, new = (differences.files(snapshots.get(conn, digest)) for digest in digests)
    except (NotFound, BadZipFile):
        return list(differences.between("code", {"snapshot": digests[0]}, {"snapshot": digests[1]}))
    changed = sorted(differences.between("code", old, new), key=lambda file: not file["name"].endswith(".py"))
    return changed[:_FILES_LISTED]
