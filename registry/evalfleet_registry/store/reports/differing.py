"""Describing the cases in which two experiments differ."""

from collections.abc import Mapping, Sequence
from typing import cast

from sqlalchemy import Connection

from evalfleet_core.gates.findings import compared_scales, moved_scores
from evalfleet_core.model.comparison import CaseHistory, CaseKind, ComparedCases, ListedCase
from evalfleet_core.model.results import CaseName
from evalfleet_registry.store.experiments.cases import add_aliases
from evalfleet_registry.store.reports import pairing
from evalfleet_registry.store.reports.findings import Findings
from evalfleet_registry.store.reports.pairing import Sides


def cases(conn: Connection, sides: Sides, found: Findings, limit: int, *, means: bool) -> ComparedCases:
    """Count the cases of each kind, and list the first `limit`."""
    differing = {
        kind: {
            "count": len(ids),
            "items": listed(conn, sides, kind, ids[:limit], found.get("history", {}), means=means),
        }
        for kind, ids in found["ranked"].items()
    }
    unsampled = {"unsampled": number} if (number := found.get("unsampled")) else {}
    return cast(ComparedCases, {"paired": found["paired"], **unsampled, **differing})


def listed(
    conn: Connection,
    sides: Sides,
    kind: CaseKind,
    case_ids: Sequence[str],
    history: Mapping[str, CaseHistory],
    *,
    means: bool = True,
) -> list[ListedCase]:
    """Describe some of the findings' `ranked` cases of one kind. `means` adds the scores that moved."""
    items: list[ListedCase] = [{"case_id": case_id} for case_id in case_ids]
    for item in items if kind == "regressed" else ():
        if mark := history.get(item["case_id"]):
            item["history"] = mark
    if means and kind in ("regressed", "improved"):
        kept = sides.candidate.scores
        scales = compared_scales(sides.baseline.scores, kept)
        olds, news = (pairing.measurements_of(conn, side, case_ids) for side in sides)
        for item, old, new in zip(items, olds, news, strict=True):
            item["scores"] = moved_scores(old, new, {name: scales[name] for name in scales if name in kept})
    name_cases(conn, sides, items)
    return items


def name_cases(conn: Connection, sides: Sides, named: Sequence[CaseName]) -> None:
    add_aliases(conn, sides.baseline if sides.baseline.dataset_id else sides.candidate, named)
