"""The pages that compare two experiments, and one case in both."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Query, Request, Response

from evalfleet_core import wording
from evalfleet_core.base.figures import as_text
from evalfleet_core.gates.differences import divergence
from evalfleet_core.gates.findings import KINDS
from evalfleet_core.gates.thresholds import error_gate
from evalfleet_core.model.baselines import PREVIOUS
from evalfleet_core.model.comparison import CaseKind, Comparison
from evalfleet_core.model.experiments import Gates
from evalfleet_core.model.results import Result
from evalfleet_core.model.scale import Scale
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.reports import differing
from evalfleet_registry.store.reports.case import CaseRun, compare_case, inputs
from evalfleet_registry.store.reports.findings import Findings, findings, quick_findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import choosing, comparison, judging, noise
from evalfleet_registry.store.verdicts.judging import Terms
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
    tolerance: Annotated[float | None, Query(ge=0, allow_inf_nan=False)] = None,
    max_errors: str | None = None,
    per_case: bool = False,
    cases: CaseKind | None = None,
    page: PageNumber = 1,
) -> Response:
    (before, after), anchor = choosing.for_comparison(store, workspace, baseline, candidate)
    after = judging.settled(store, after)
    sides, untouched = Sides(before, after), tolerance is None and max_errors is None and not per_case
    stored = after.verdict if untouched and after.verdict and after.verdict["baseline"] == before.id else None
    if stored:
        terms = Terms(judging.pinned_terms(after).gates, error_gate(experiments.view(after)).max_errors)
    else:
        gates = Gates(tolerance=tolerance or 0, per_case=per_case, anchor=anchor)
        terms = Terms(gates, "0" if max_errors is None else max_errors)
        comparison.check_max_errors(terms)
    found = _findings_or_reading(store, sides, terms.gates.get("anchor", []))
    if isinstance(found, Reading):
        total = before.done // before.trials
        read = min(found.cases_read, total)
        return render(
            request, "comparison/waiting.html", live=True, before=before, after=after, read=read, total=total
        )
    kind = cases or next((kind for kind in KINDS if found["ranked"][kind]), "regressed")
    ids = paged(found["ranked"][kind], page, _CASES_PER_PAGE)
    with store.read() as conn:
        compared = comparison.describe(conn, sides, found, terms, stored=stored)
        listed = ids._replace(rows=differing.listed(conn, sides, kind, ids.rows, found.get("history", {})))
        shown_inputs = inputs(conn, before if kind == "missing" else after, ids.rows)
    statuses = {before.status, after.status}
    return render(
        request,
        "comparison/page.html",
        live="running" in statuses and "failed" not in statuses,
        ended=statuses == {"completed"},
        before=before,
        after=after,
        found=compared,
        stored=stored,
        named=PREVIOUS if baseline == PREVIOUS else before.id,
        max_errors=terms.max_errors,
        flags=list(_flags(compared["tolerance"], terms.max_errors or "0", compared["per_case"])),
        reach=_reach(compared),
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
    (before, after), _ = choosing.for_comparison(store, workspace, baseline, candidate)
    with store.read() as conn:
        found = compare_case(conn, before, after, case, trial)
        old, new = (
            calls.made(result, stored_spans(conn, side, result)[0], outside=not side.plan)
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
        scales={name: spec.scale for name, spec in {**before.scores, **after.scores}.items()},
        made=(old, new),
        parting=parting,
        parting_calls=pairs[parting["index"]] if parting else None,
        parting_page=first_page,
        calls=paged(pairs, calls_page or first_page, calls.PER_PAGE),
        trials=sorted(trials),
        trial=trial,
        unequal_texts=_unequal_texts,
    )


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

    def run(self, database: Database, sides: Sides, anchor: Sequence[str]) -> None:
        with _one_at_a_time:
            try:
                found = findings(database, sides, anchor, self._on_case)
                self.future.set_result(noise.marked(database, sides, found))
            except Exception as error:
                self.future.set_exception(error)

    def _on_case(self) -> None:
        self.cases_read += 1
        # A page gives up the GIL for every row that it fetches, and would wait 5 ms each time to get it back.
        if self.cases_read % _CASES_PER_BREAK == 0:
            time.sleep(0)


_one_at_a_time = threading.Lock()
_lock = threading.Lock()
_readings: WeakKeyDictionary[Database, dict[tuple[str, ...], Reading]] = WeakKeyDictionary()


def _findings_or_reading(database: Database, sides: Sides, anchor: Sequence[str]) -> Findings | Reading:
    """Return the pair's findings, or the reading that will give them. All who ask share one."""
    if (found := quick_findings(database, sides, anchor)) is not None and noise.is_quick(
        database, sides, found
    ):
        return noise.marked(database, sides, found)
    pair = sides.baseline.id, sides.candidate.id, *anchor
    with _lock:
        readings = _readings.setdefault(database, {})
        if (reading := readings.get(pair)) is None:
            # A few stay, for a store that could not keep what they found.
            for finished in [key for key, other in readings.items() if other.future.done()][:-_FINISHED_KEPT]:
                del readings[finished]
            reading = readings[pair] = Reading()
            # Not an executor's thread, which would hold up the server's exit.
            threading.Thread(target=reading.run, args=(database, sides, anchor), daemon=True).start()
    if not wait([reading.future], _WAIT_S).done:
        return reading
    if reading.future.exception():
        with _lock:
            readings.pop(pair, None)
    return reading.future.result()
