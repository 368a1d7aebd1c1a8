"""The page that compares two trials: of one case in two runs, of one run, or any others."""

from difflib import SequenceMatcher
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from evalfleet_core.base.figures import as_text
from evalfleet_core.gates.differences import divergence, same
from evalfleet_core.gates.regression import exceeds
from evalfleet_core.model.results import Result
from evalfleet_core.traces.parallel import Trajectory, matched_order
from evalfleet_core.traces.pool import Pool
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.reports.case import CaseRun, Trial, furthest_apart, most_unlike, trace_of
from evalfleet_registry.viewer import forms
from evalfleet_registry.viewer.comparison.page import baseline_of, find, stalled_among
from evalfleet_registry.viewer.pages import Workspace, paged, render
from evalfleet_registry.viewer.trial import calls
from evalfleet_registry.viewer.trial.page import TrialNumber

router = APIRouter()

_RUNS_OFFERED = 30
_MAX_MATCHED_LINES = 600


class Side(NamedTuple):
    """One of the two trials. It has no `trial` or `result` if its run has none for the case."""

    role: str
    run: CaseRun
    trial: Trial | None
    result: Result | None
    made: calls.Made
    trajectory: Trajectory

    def score(self, name: str) -> float | None:
        return self.run.mean(name, [self.trial]) if self.trial else None


@router.get("/compare/case")
def trials_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    candidate: str,
    case: str,
    trial: TrialNumber = None,
    baseline: str = "",
    baseline_case: str = "",
    baseline_trial: TrialNumber = None,
    calls_page: Annotated[int | None, Query(ge=1, le=2**31 - 1)] = None,
) -> Response:
    after = find(store, workspace, candidate)
    with forms.field("baseline"):
        against = baseline_of(store, after, baseline)
    before = against.row if against else after
    with store.read() as conn:
        runs = CaseRun(conn, before, baseline_case or case), CaseRun(conn, after, case)
        if baseline_case:
            with forms.field("baseline_case"):
                runs[0].find(None)
        picked = _pick(*runs, baseline_trial, trial)
        if picked == (None, None):
            raise NotFound(f"Case {case!r} has no result in either experiment.")
        old, new = (_side(conn, *one) for one in zip(("Baseline", "Candidate"), runs, picked, strict=True))
        offered = listing.cursor_page(conn, workspace, listing.Filter(name=after.title), None, _RUNS_OFFERED)
    order = matched_order(old.trajectory, new.trajectory)
    in_order = [new.made.stored[index] for index in order]
    parting = divergence(old.made.stored, in_order) if old.result and new.result else None
    pairs = calls.side_by_side(
        old.made.calls,
        [new.made.calls[index] for index in order],
        parting["index"] if parting else len(order),
    )
    first_page = parting["index"] // calls.PER_PAGE + 1 if parting else 1
    specs = {**before.scores, **after.scores}
    return render(
        request,
        "comparison/case.html",
        before=before,
        after=after,
        stalled=stalled_among(store, before, after),
        sides=(old, new),
        offered=offered,
        scales={name: spec.scale for name, spec in specs.items()},
        changed_scorers={
            name: (earlier.version, spec.version)
            for name, spec in specs.items()
            if not (earlier := runs[0].scores.get(name, spec)).is_like(spec)
        },
        is_reordered=order != sorted(order),
        parting=parting,
        parting_calls=pairs[parting["index"]] if parting else None,
        parting_page=first_page,
        calls=paged(pairs, calls_page or first_page, calls.PER_PAGE),
        worse=_worse,
        same=same,
        unequal_texts=_unequal_texts,
    )


def _pick(
    before: CaseRun, after: CaseRun, old_number: int | None, new_number: int | None
) -> tuple[Trial | None, Trial | None]:
    """Return the trials that were asked for. One that was not is the least like the other."""
    new = None if new_number is None else after.find(new_number)
    with forms.field("baseline_trial"):
        old = None if old_number is None else before.find(old_number)
    if old:
        return old, new or most_unlike(after, before, old)
    if not new and (before.experiment.key, before.case_id) == (after.experiment.key, after.case_id):
        new = after.find(min(_worse(after), default=None)) if after.trials else None
    return (most_unlike(before, after, new), new) if new else furthest_apart(before, after, None)


def _worse(run: CaseRun) -> set[int]:
    """Return the trials that failed, or whose scores together are worse than their case's means."""
    shortfalls = dict.fromkeys((row.trial for row in run.trials), 0.0)
    for name, spec in run.scores.items():
        mean = run.mean(name)
        for row in run.trials:
            if mean is not None and (own := run.mean(name, [row])) is not None:
                shortfalls[row.trial] += spec.scale.sign * (mean - own) / spec.scale.unit
    return {
        row.trial
        for row in run.trials
        if row.measurements["outcome"] != "ok" or exceeds(shortfalls[row.trial], 0)
    }


def _side(conn: Connection, role: str, run: CaseRun, trial: Trial | None) -> Side:
    if trial is None:
        return Side(role, run, None, None, calls.NONE_MADE, Trajectory([], [], Pool({})))
    result = run.result(conn, trial)
    spans, pool = trace_of(conn, run.experiment, result)
    made = calls.made(result, spans, outside=not run.experiment.plan)
    return Side(role, run, trial, result, made, Trajectory(made.stored, spans, pool))


def _unequal_texts(
    old: Result | None, new: Result | None, part: Literal["input", "expected", "output"], limit: int
) -> list[list[tuple[str, str]] | None]:
    """Return for each side the blocks of its text beside the other's, if there is a difference to mark.

    Lines that both have are blocks of their own, unless the texts are too long to show whole.
    """
    if not (old and new) or old[part] is None or new[part] is None or same(old[part], new[part]):
        return [None, None]
    blocks = [(as_text(old[part], limit), as_text(new[part], limit))]
    if blocks[0][0] == blocks[0][1]:
        return [None, None]  # One is text, and the other JSON.
    before, after = (text.splitlines(keepends=True) for text in blocks[0])
    if max(map(len, blocks[0])) <= limit and max(len(before), len(after)) <= _MAX_MATCHED_LINES:
        matched = SequenceMatcher(a=before, b=after).get_opcodes()
        blocks = [("".join(before[a:b]), "".join(after[c:d])) for _, a, b, c, d in matched]
    return [blocks, [(theirs, own) for own, theirs in blocks]]
