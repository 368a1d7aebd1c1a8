"""The findings of a comparison. They take a pass over both sides, and are kept, since neither can change."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NotRequired, TypeVar, cast
from zlib import crc32

from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError

from evalfleet_core.base.version import __version__
from evalfleet_core.gates import differences
from evalfleet_core.gates.anchor import DriftBuilder
from evalfleet_core.gates.findings import KINDS, CaseFindings, FindingsBuilder
from evalfleet_core.gates.regression import Pairs
from evalfleet_core.model.comparison import CaseHistory, Difference
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Database, DiskFull, upsert
from evalfleet_registry.store.experiments import listing, packages, snapshots
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import pairing
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.schema import comparisons, datasets

KEPT_FROM_TRIALS = 2000
"""A smaller pair is compared in less time than a write may have to wait for."""
_FORM = f"{__version__} {','.join([*KINDS, *vars(Pairs())])}"
_FILES_LISTED = 200
_FIRST = 8

T = TypeVar("T")


class Findings(CaseFindings):
    """What two experiments' results and settings show, whatever the gate."""

    pairs: dict[str, dict[str, Any]]
    """Each score's `Pairs`, as its `state`."""
    drift: dict[str, dict[str, Any]]
    """The same, with the anchor in place of the baseline."""
    unnamed: int
    """Cases that were paired by their place, for want of an id."""
    differences: list[Difference]
    history: NotRequired[dict[str, CaseHistory]]
    """By regressed case, once `verdicts.noise` has marked them."""


def findings(
    database: Database, sides: Sides, anchor: Sequence[str] = (), on_case: Callable[[], None] = lambda: None
) -> Findings:
    """Return the pair's findings. `on_case` is called for each case that has to be read."""
    with database.read() as conn:
        if (found := _known(conn, sides, anchor)) is not None:
            return found
    if anchor:
        found = findings(database, sides, (), on_case)
        with database.read() as conn:
            found["drift"] = _drift(conn, sides, anchor, on_case)
    else:
        with database.read() as conn:
            found = _derive(conn, sides, on_case)
    _keep(database, sides, anchor, found)
    return found


def so_far(conn: Connection, sides: Sides, anchor: Sequence[str]) -> Findings:
    """Return what the results of a running candidate show. Nothing is kept, since it may get more."""
    found = _paired(conn, sides, lambda: None)
    found["drift"] = _drift(conn, sides, anchor, lambda: None)
    return found


def kept(database: Database, sides: Sides, name: str, derive: Callable[[Connection], T]) -> T:
    """Return something else that is derived from two completed experiments, and is kept as their findings are."""
    with database.read() as conn:
        known = conn.scalar(select(comparisons.c.findings).filter_by(**_key(sides, [name])))
        if known is not None:
            return cast(T, known)
        derived = derive(conn)
    _keep(database, sides, [name], derived)
    return derived


def is_quick(database: Database, sides: Sides, name: str) -> bool:
    """Say whether `kept` would take no pass over a large pair."""
    if sum(side.done for side in sides) < KEPT_FROM_TRIALS:
        return True
    with database.read() as conn:
        return conn.scalar(select(comparisons.c.form).filter_by(**_key(sides, [name]))) is not None


def _keep(database: Database, sides: Sides, anchor: Sequence[str], found: object) -> None:
    if sum(side.done for side in sides) >= KEPT_FROM_TRIALS:
        with suppress(DiskFull, DBAPIError), database.write() as conn:  # The answer does not depend on it.
            row = _key(sides, anchor) | {"findings": found}
            # The key of a side that was deleted meanwhile may be given to another experiment.
            if len(listing.remaining(conn, [side.id for side in sides])) == len(sides):
                conn.execute(upsert(conn, comparisons).on_conflict_do_nothing(), row)


def quick_findings(database: Database, sides: Sides, anchor: Sequence[str]) -> Findings | None:
    """Return the findings, unless that would take a pass over a large pair."""
    if sum(side.done for side in sides) < KEPT_FROM_TRIALS:
        return findings(database, sides, anchor)
    with database.read() as conn:
        return _known(conn, sides, anchor)


def _known(conn: Connection, sides: Sides, anchor: Sequence[str]) -> Findings | None:
    """Return the findings if that takes no pass over the results. They are empty until both are completed."""
    if any(side.status != "completed" for side in sides):
        return {
            **FindingsBuilder({}, {}).document(),
            "pairs": {},
            "drift": {},
            "unnamed": 0,
            "differences": [],
            "history": {},
        }
    return cast(Findings | None, conn.scalar(select(comparisons.c.findings).filter_by(**_key(sides, anchor))))


def _key(sides: Sides, anchor: Sequence[str]) -> dict[str, object]:
    form = " ".join([_FORM, *anchor])
    return {"baseline_key": sides.baseline.key, "candidate_key": sides.candidate.key, "form": form}


def _derive(conn: Connection, sides: Sides, on_case: Callable[[], None]) -> Findings:
    found = _paired(conn, sides, on_case)
    found["differences"] = [
        *differences.of_settings(*map(experiments.view, sides)),
        *differences.between("dataset", *(_dataset(conn, side) for side in sides)),
        *_code_and_packages(conn, sides),
    ]
    return found


def _paired(conn: Connection, sides: Sides, on_case: Callable[[], None]) -> Findings:
    builder = FindingsBuilder(*(side.scores for side in sides))
    unnamed = 0
    for key, old, new in pairing.paired(conn, sides):
        unnamed += isinstance(key, int)
        builder.add(key if isinstance(key, str) else f"#{key}", old, new)
        on_case()
    return {
        **builder.document(),
        "pairs": {name: pairs.state() for name, pairs in builder.scores.items()},
        "drift": {},
        "unnamed": unnamed,
        "differences": [],
        "history": {},
    }


def _drift(
    conn: Connection, sides: Sides, anchor: Sequence[str], on_case: Callable[[], None]
) -> dict[str, dict[str, Any]]:
    baseline, candidate = sides
    runs = listing.remaining(conn, anchor)
    builder = DriftBuilder([run.in_anchor for run in runs], baseline.id, candidate.scores)
    if needed := [run for run in runs if run.id in builder.needed]:
        for before, after in pairing.with_anchor(conn, needed, candidate):
            builder.add(before, after)
            on_case()
    return {name: pairs.state() for name, pairs in builder.scores.items()}


def _dataset(conn: Connection, experiment: ExperimentRow) -> dict[str, Any]:
    if experiment.dataset_id is None:
        return {}
    name = conn.scalar(select(datasets.c.name).where(datasets.c.id == experiment.dataset_id))
    return {"name": name, "revision": experiment.dataset_revision}


def _code_and_packages(conn: Connection, sides: Sides) -> list[Difference]:
    """Return the few likeliest of each first, since a report shows only the start of the list."""
    files = _code_differences(conn, sides)
    versions = differences.of_packages(
        *(packages.used(conn, side.key, side.summary).values() for side in sides)
    )
    return [*files[:_FIRST], *versions[:_FIRST], *files[_FIRST:], *versions[_FIRST:]]


def _code_differences(conn: Connection, sides: Sides) -> list[Difference]:
    """Return the files that differ, by name only: a key that can only read may not see code."""
    digests = [code["digest"] for side in sides if side.plan and (code := side.plan["code"])]
    if len(set(digests)) < 2:
        return []
    try:
        old, new = (_checksums(conn, digest) for digest in digests)
    except NotFound:
        return list(differences.between("code", {"snapshot": digests[0]}, {"snapshot": digests[1]}))
    changed = sorted(differences.between("code", old, new), key=lambda file: not file["name"].endswith(".py"))
    return changed[:_FILES_LISTED]


def _checksums(conn: Connection, digest: str) -> dict[str, str]:
    """Return a checksum of each file."""
    return {
        file.path: f"{crc32(repr((file.executable, file.pieces)).encode()):08x}-{file.size}"
        for file in snapshots.files(conn, digest)
    }
