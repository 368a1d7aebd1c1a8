"""Comparing two experiments. What takes a pass over their results is kept, since ended ones never change."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from zipfile import BadZipFile

from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError

from evalfleet import __version__, _differences, _limits
from evalfleet._compare import PREVIOUS
from evalfleet._compare_findings import Findings
from evalfleet._gate import Pairs, decide
from evalfleet.errors import InputError
from evalfleet_registry.refusals import Invalid, NotFound
from evalfleet_registry.store import cases, comparison_pairing, experiments, listing, snapshots, tally
from evalfleet_registry.store.database import Database, DiskFull, upsert
from evalfleet_registry.store.experiments import ExperimentRow
from evalfleet_registry.store.schema.comparisons import comparisons
from evalfleet_registry.store.schema.data import datasets

KEPT_FROM_TRIALS = 2000
"""A smaller pair is compared in less time than a write may have to wait for."""
_FORM = f"{__version__} {','.join(vars(Pairs()))}"
_FILES_LISTED = 200


def resolve(
    conn: Connection, workspace_id: str, baseline: str, candidate: str
) -> tuple[ExperimentRow, ExperimentRow]:
    """The baseline may be `previous`: the last completed run of the candidate's eval that started before it."""
    after = _find(conn, workspace_id, candidate)
    if baseline != PREVIOUS:
        return _find(conn, workspace_id, baseline), after
    wanted = listing.Filter(name=after.title, status="completed")
    if not (earlier := listing.cursor_page(conn, workspace_id, wanted, after.key, 1)):
        raise NotFound(f"{after.title!r} has no completed run before {after.id}.")
    return earlier[0], after


def compare(
    database: Database,
    workspace_id: str,
    baseline: str,
    candidate: str,
    *,
    tolerance: float = 0,
    per_case: bool = False,
    max_errors: str = "0",
) -> dict[str, Any]:
    """The document of `evalfleet compare --json`. Its shape is the same when there is no verdict."""
    with database.read() as conn:
        before, after = resolve(conn, workspace_id, baseline, candidate)
    try:
        allowed = _limits.allowed_errors(max_errors, after.total)
    except InputError as error:
        raise Invalid(str(error)) from None
    unfinished = [
        f"The {role}, {side.id}, {'failed' if side.status == 'failed' else 'is not finished'}."
        for role, side in (("baseline", before), ("candidate", after))
        if side.status != "completed"
    ]
    verdict: dict[str, Any] = {"verdict": "error", "scores": {}, "reasons": unfinished, "warnings": []}
    found: dict[str, Any]
    if unfinished:
        found = Findings({}, {}).document() | {"differences": []}
    else:
        found = _findings(database, before, after)
        verdict |= decide(
            {name: _restored(state) for name, state in found["pairs"].items()},
            tolerance=tolerance,
            per_case=per_case,
            missing_cases=found["cases"]["missing"]["count"],
            errors=after.summary["errors"],
            allowed_errors=allowed,
        )
        verdict["warnings"] += _warnings(before, after, found)
        with database.read() as conn:
            _add_aliases(conn, before, after, found)
    return verdict | {
        "baseline": _side(before),
        "candidate": _side(after),
        "tolerance": tolerance,
        "per_case": per_case,
        **{part: found[part] for part in ("cases", "slices", "errors", "differences")},
    }


def _find(conn: Connection, workspace_id: str, reference: str) -> ExperimentRow:
    with suppress(NotFound):  # A pinned baseline still serves after it is archived.
        return experiments.get(conn, reference, workspace_id)
    return experiments.find(conn, workspace_id, reference)


def _findings(database: Database, before: ExperimentRow, after: ExperimentRow) -> dict[str, Any]:
    key = {"baseline_key": before.key, "candidate_key": after.key, "form": _FORM}
    with database.read() as conn:
        kept: dict[str, Any] | None = conn.scalar(select(comparisons.c.findings).filter_by(**key))
        if kept is not None:
            return kept
        found = _derive(conn, before, after)
    if before.done + after.done >= KEPT_FROM_TRIALS:
        with suppress(DiskFull, DBAPIError), database.write() as conn:  # The answer does not depend on it.
            conn.execute(upsert(conn, comparisons).on_conflict_do_nothing(), key | {"findings": found})
    return found


def _derive(conn: Connection, before: ExperimentRow, after: ExperimentRow) -> dict[str, Any]:
    findings = Findings(*(tally.owners(side.tally, side.scorers) for side in (before, after)))
    unnamed = 0
    for key, old, new in comparison_pairing.paired(conn, before, after):
        unnamed += isinstance(key, int)
        findings.add(key if isinstance(key, str) else f"#{key}", *old, *new)
    return findings.document() | {
        # As text, because an outside client's scores can add up to more than JSON holds.
        "pairs": {name: _stored(pairs) for name, pairs in findings.scores.items()},
        "unnamed": unnamed,
        "differences": [
            *_differences.of_settings(experiments.view(before), experiments.view(after)),
            *_differences.between("dataset", _dataset(conn, before), _dataset(conn, after)),
            *_code_differences(conn, before, after),
        ],
    }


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
) -> list[_differences.Difference]:
    """By name only: a key that can only read may not see code."""
    codes = [(side.plan or {}).get("code") for side in (before, after)]
    digests = [code["digest"] for code in codes if code]
    if len(set(digests)) < 2:
        return []
    try:
        old, new = (_differences.files(snapshots.get(conn, digest)) for digest in digests)
    except (NotFound, BadZipFile):
        return list(_differences.between("code", {"snapshot": digests[0]}, {"snapshot": digests[1]}))
    changed = sorted(
        _differences.between("code", old, new), key=lambda file: not file["name"].endswith(".py")
    )
    return changed[:_FILES_LISTED]


def _warnings(before: ExperimentRow, after: ExperimentRow, found: dict[str, Any]) -> Iterator[str]:
    if before.id == after.id:
        yield "The baseline and the candidate are the same experiment."
    if changed := found["cases"]["changed"]["count"]:
        which = "1 case has" if changed == 1 else f"{changed:,} cases have"
        yield f"{which} the same id but other content, so a change may not be the agent's."
    for difference in found["differences"]:
        if (difference["kind"], difference["change"]) == ("scorer", "changed"):
            yield (
                f"The scorer {difference['name']} went from version {difference['baseline']} to "
                f"{difference['candidate']}, so a change may not be the agent's."
            )
    if found["unnamed"]:
        yield "Some results have no case id, and were paired in the order of their upload."


def _add_aliases(
    conn: Connection, before: ExperimentRow, after: ExperimentRow, found: dict[str, Any]
) -> None:
    named = [
        item for listed in found["cases"].values() if isinstance(listed, dict) for item in listed["items"]
    ]
    named += [
        item for side in found["errors"].values() for group in side["groups"] for item in group["examples"]
    ]
    cases.add_aliases(conn, before if before.dataset_id else after, named)


def _side(experiment: ExperimentRow) -> dict[str, Any]:
    summary = experiment.summary or {}
    return {
        "experiment_id": experiment.id,
        "name": experiment.title,
        "status": experiment.status,
        "trials": experiment.done,
        "errors": summary.get("errors"),
        "cost_usd": _limits.total_cost_usd(summary),
        "latency_p50_s": _limits.latency_s(summary, "p50"),
        "latency_p90_s": _limits.latency_s(summary, "p90"),
    }
