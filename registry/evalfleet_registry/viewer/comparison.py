"""The pages that compare two experiments, and one case in both."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Query, Request, Response

from evalfleet_core import wording
from evalfleet_core.base.figures import as_text
from evalfleet_core.client.comparisons import PREVIOUS
from evalfleet_core.gates.differences import divergence
from evalfleet_core.gates.findings import KINDS
from evalfleet_core.model.comparison import CaseKind
from evalfleet_core.model.experiments import Gates
from evalfleet_core.model.results import Result
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.reports import comparison
from evalfleet_registry.store.reports.case import CaseRun, compare_case, inputs
from evalfleet_registry.store.reports.findings import Findings, findings, quick_findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.viewer.pages import PageNumber, Workspace, paged, render
from evalfleet_registry.viewer.trial import calls
from evalfleet_registry.viewer.trial.page import TrialNumber, stored_spans

router = APIRouter()

_CASES_PER_PAGE = 25
_LABELS = {"regressed": "Regressed", "improved": "Improved", **wording.UNPAIRED}
_WAIT_S = 0.4
_FINISHED_KEPT = 8
_CASES_PER_BREAK = 4


@router.get("/compare")
def comparison_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    baseline: str = PREVIOUS,
    candidate: str = "latest",
    tolerance: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0,
    max_errors: str = "0",
    per_case: bool = False,
    cases: CaseKind | None = None,
    page: PageNumber = 1,
) -> Response:
    with store.read() as conn:
        before, after = sides = comparison.resolve(conn, workspace, baseline, candidate)
    gates = Gates(tolerance=tolerance, per_case=per_case)
    allowed = comparison.allowed_errors(max_errors, after)
    found = _findings_or_reading(store, sides)
    if isinstance(found, Reading):
        total = before.done // (before.plan["trials"] if before.plan else 1)
        read = min(found.cases_read, total)
        return render(
            request, "comparison/waiting.html", live=True, before=before, after=after, read=read, total=total
        )
    kind = cases or next((kind for kind in KINDS if found["ranked"][kind]), "regressed")
    ids = paged(found["ranked"][kind], page, _CASES_PER_PAGE)
    with store.read() as conn:
        compared = comparison.judge(conn, sides, found, gates, allowed)
        listed = ids._replace(rows=comparison.listed(conn, sides, kind, ids.rows))
        shown_inputs = inputs(conn, before if kind == "missing" else after, ids.rows)
    statuses = {before.status, after.status}
    reach = [
        abs(bound) for row in compared["scores"].values() for bound in row["ci95"] or [row["delta"] or 0]
    ]
    return render(
        request,
        "comparison/page.html",
        live="running" in statuses and "failed" not in statuses,
        ended=statuses == {"completed"},
        before=before,
        after=after,
        found=compared,
        max_errors=max_errors,
        flags=list(_flags(tolerance, max_errors, per_case)),
        reach=max(reach, default=0) or 1,
        kind=kind,
        labels=_LABELS,
        listed=listed,
        inputs=shown_inputs,
    )


@router.get("/compare/case")
def case_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    baseline: str,
    candidate: str,
    case: str,
    trial: TrialNumber = None,
    calls_page: Annotated[int | None, Query(ge=1, le=2**31 - 1)] = None,
) -> Response:
    with store.read() as conn:
        before, after = comparison.resolve(conn, workspace, baseline, candidate)
        found = compare_case(conn, before, after, case, trial)
        old, new = (
            calls.made(result, stored_spans(conn, side, result), outside=not side.plan)
            if result
            else calls.NONE_MADE
            for side, result in ((before, found["baseline"]), (after, found["candidate"]))
        )
        trials = {row.trial for side in (before, after) for row in CaseRun(conn, side, case).trials}
    parting = divergence(old.stored, new.stored) if found["baseline"] and found["candidate"] else None
    pairs = calls.side_by_side(old.calls, new.calls, parting["index"] if parting else 0)
    first_page = parting["index"] // calls.PER_PAGE + 1 if parting else 1
    return render(
        request,
        "comparison/case.html",
        before=before,
        after=after,
        found=found,
        made=(old, new),
        parting=parting,
        parting_calls=pairs[parting["index"]] if parting else None,
        parting_page=first_page,
        calls=paged(pairs, calls_page or first_page, calls.PER_PAGE),
        trials=sorted(trials),
        trial=trial,
        unequal_texts=_unequal_texts,
    )


def _unequal_texts(
    old: Result | None, new: Result | None, part: Literal["input", "expected", "output"], indent_up_to: int
) -> list[tuple[str, str] | None]:
    """Return for each side its value as text and the other's, if there is a difference to mark."""
    if not (old and new) or old[part] is None or new[part] is None or old[part] == new[part]:
        return [None, None]
    before, after = as_text(old[part], indent_up_to), as_text(new[part], indent_up_to)
    return [(before, after), (after, before)]


def _flags(tolerance: float, max_errors: str, per_case: bool) -> Iterator[str]:
    """Yield the flags with which `evalfleet compare` gives the same verdict."""
    if tolerance:
        yield from ("--tolerance", str(tolerance))
    if max_errors != "0":
        yield from ("--max-errors", max_errors)
    if per_case:
        yield "--per-case"


class Reading:
    """A pass over a large pair's results, in the background. It takes seconds, and no page may wait."""

    def __init__(self) -> None:
        self.cases_read = 0
        self.future: Future[Findings] = Future()

    def run(self, database: Database, sides: Sides) -> None:
        with _one_at_a_time:
            try:
                self.future.set_result(findings(database, sides, self._on_case))
            except Exception as error:
                self.future.set_exception(error)

    def _on_case(self) -> None:
        self.cases_read += 1
        # A page gives up the GIL for every row that it fetches, and would wait 5 ms each time to get it back.
        if self.cases_read % _CASES_PER_BREAK == 0:
            time.sleep(0)


_one_at_a_time = threading.Lock()
_lock = threading.Lock()
_readings: WeakKeyDictionary[Database, dict[tuple[str, str], Reading]] = WeakKeyDictionary()


def _findings_or_reading(database: Database, sides: Sides) -> Findings | Reading:
    """Return the pair's findings, or the reading that will give them. All who ask share one."""
    if (found := quick_findings(database, sides)) is not None:
        return found
    pair = sides.baseline.id, sides.candidate.id
    with _lock:
        readings = _readings.setdefault(database, {})
        if (reading := readings.get(pair)) is None:
            # A few stay, for a store that could not keep what they found.
            for finished in [key for key, other in readings.items() if other.future.done()][:-_FINISHED_KEPT]:
                del readings[finished]
            reading = readings[pair] = Reading()
            # Not an executor's thread, which would hold up the server's exit.
            threading.Thread(target=reading.run, args=(database, sides), daemon=True).start()
    if not wait([reading.future], _WAIT_S).done:
        return reading
    if reading.future.exception():
        with _lock:
            readings.pop(pair, None)
    return reading.future.result()
