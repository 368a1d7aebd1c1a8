"""The page that compares two experiments. It leads with the candidate's stored verdict, whatever else it shows."""

from contextlib import suppress
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from evalfleet_core import wording
from evalfleet_core.gates.findings import KINDS
from evalfleet_core.model.baselines import PREVIOUS
from evalfleet_core.model.comparison import CaseKind, Comparison
from evalfleet_core.model.scale import Scale
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import differing
from evalfleet_registry.store.reports.case import inputs
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.scheduling import status
from evalfleet_registry.store.verdicts import choosing, comparison, judging
from evalfleet_registry.store.verdicts.judging import Terms
from evalfleet_registry.viewer import forms, signin, verdicts
from evalfleet_registry.viewer.background import Reading
from evalfleet_registry.viewer.comparison import diffs
from evalfleet_registry.viewer.comparison.reading import findings_or_reading
from evalfleet_registry.viewer.pages import PageNumber, Workspace, paged, render

router = APIRouter()

_CASES_PER_PAGE = 25
_LABELS = {"regressed": "Regressed", "improved": "Improved", **wording.UNPAIRED}


class Baseline(NamedTuple):
    """What a candidate is compared with. `is_own` says that it is the one that the candidate pinned."""

    row: ExperimentRow
    anchor: list[str]
    is_own: bool
    name: str
    """What `evalfleet compare` calls it."""


@router.get("/compare")
def comparison_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    baseline: str = "",
    candidate: str = "latest",
    tolerance: Annotated[float | None, Query(ge=0, allow_inf_nan=False)] = None,
    max_errors: str | None = None,
    per_case: bool | None = None,
    cases: CaseKind | None = None,
    page: PageNumber = 1,
    file: str | None = None,
) -> Response:
    with forms.field("max_errors"):
        comparison.check_max_errors(Terms({}, max_errors or None))
    after = find(store, workspace, candidate)
    with forms.field("baseline"):
        against = baseline_of(store, after, baseline)
    pinned = Terms(judging.pinned_terms(after).gates, verdicts.pinned_max_errors(after.plan))
    if against is None:
        return render(
            request,
            "comparison/alone.html",
            live=after.status == "running",
            before=None,
            after=after,
            stalled=stalled_among(store, after),
        )
    before, sides = against.row, Sides(against.row, after)
    terms = _changed(pinned, tolerance, max_errors, per_case)
    is_what_if = not against.is_own or terms != pinned
    terms = _as_the_command(terms, against.anchor) if is_what_if else pinned
    found = findings_or_reading(store, sides, terms.gates.get("anchor", []))
    if isinstance(found, Reading):
        total = before.done // before.trials
        read = min(found.cases_read, total)
        return render(
            request,
            "comparison/waiting.html",
            live=True,
            before=before,
            after=after,
            read=read,
            total=total,
            stalled=set(),
        )
    kind = cases or next((kind for kind in KINDS if found["ranked"][kind]), "regressed")
    ids = paged(found["ranked"][kind], page, _CASES_PER_PAGE)
    reads_code = signin.may_read_code(request)
    with store.read() as conn:
        compared = comparison.describe(
            conn, sides, found, terms, stored=None if is_what_if else after.verdict
        )
        listed = ids._replace(rows=differing.listed(conn, sides, kind, ids.rows, found.get("history", {})))
        shown_inputs = inputs(conn, before if kind == "missing" else after, ids.rows)
        changed_files = diffs.of_files(conn, sides, found["differences"], file) if reads_code else {}
    statuses = {before.status, after.status}
    return render(
        request,
        "comparison/page.html",
        live="running" in statuses and "failed" not in statuses,
        ended=statuses == {"completed"},
        before=before,
        after=after,
        stalled=stalled_among(store, before, after),
        against=against,
        found=compared,
        is_what_if=is_what_if,
        max_errors=terms.max_errors,
        flags=list(verdicts.flags(terms.gates, terms.max_errors or "0")),
        reach=_reach(compared),
        kind=kind,
        labels=_LABELS,
        listed=listed,
        inputs=shown_inputs,
        reads_code=reads_code,
        diffs=diffs.of_prompts(found["differences"]) | changed_files,
    )


def find(store: Database, workspace: str, reference: str) -> ExperimentRow:
    with store.read() as conn:
        found = experiments.find(conn, workspace, reference)
    return judging.settled(store, found)


def stalled_among(store: Database, *rows: ExperimentRow) -> set[str]:
    """Return the ids of the workspace's stalled experiments, unless none of these is running."""
    if all(row.status != "running" for row in rows):
        return set()
    with store.read() as conn:
        running = status.read(conn, rows[0].workspace_id)["experiments"]
    return {one["experiment_id"] for one in running if wording.stall_of(one)}


def baseline_of(store: Database, after: ExperimentRow, reference: str) -> Baseline | None:
    """Return the named baseline. Without a name it is the run's own, or else `previous` if there is one."""
    with store.read() as conn:
        own = judging.pinned_baseline(conn, after)
        declared = listing.remaining(conn, [after.baseline_experiment_id])  # By an outside harness.
    if reference not in ("", PREVIOUS):
        named = find(store, after.workspace_id, reference)
        if not (own and own.id == named.id):
            return Baseline(named, [], False, named.id)
    if own and reference != PREVIOUS:
        anchor = judging.pinned_terms(after).gates.get("anchor", [])
        return Baseline(judging.settled(store, own), anchor, True, PREVIOUS if anchor else own.id)
    if declared and not reference:
        return Baseline(judging.settled(store, declared[0]), [], False, declared[0].id)
    with suppress(NotFound):
        (previous, _), anchor = choosing.for_comparison(store, after.workspace_id, PREVIOUS, after.id)
        return Baseline(
            judging.settled(store, previous), anchor, bool(own and own.id == previous.id), PREVIOUS
        )
    return baseline_of(store, after, "") if own else None


def _changed(pinned: Terms, tolerance: float | None, max_errors: str | None, per_case: bool | None) -> Terms:
    """Return the pinned terms with those that the reader has changed."""
    gates = pinned.gates.copy()
    if tolerance not in (None, gates.get("tolerance", 0)):
        gates["tolerance"] = tolerance or 0
    if per_case not in (None, gates.get("per_case", False)):
        gates["per_case"] = bool(per_case)
    return Terms(gates, max_errors or pinned.max_errors)


def _as_the_command(terms: Terms, anchor: list[str]) -> Terms:
    """Return the terms as `evalfleet compare` would have them: with the whole budget of false alarms."""
    gates = terms.gates | {"anchor": anchor}
    gates.pop("alarm_share", None)
    return terms._replace(gates=gates)


def _reach(compared: Comparison) -> dict[Scale, float]:
    """Return for each scale how far from 0 its scores' intervals go, so that they are drawn alike."""
    reach: dict[Scale, float] = {}
    for row in (
        *compared["scores"].values(),
        *(drift["scores"].values() if (drift := compared["drift"]) else ()),
    ):
        scale = Scale.of(row)
        reach[scale] = max(reach.get(scale, 0), *map(abs, row["ci95"] or [row["delta"] or 0]))
    return {scale: far or 1 for scale, far in reach.items()}
