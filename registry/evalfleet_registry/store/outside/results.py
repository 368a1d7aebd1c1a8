"""Results as outside harnesses write and read them. They are stored in the fleet's form, so both share readers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, NotRequired

from pydantic import Field, StringConstraints
from sqlalchemy import Connection, Row, Select, and_, false, func, insert, select
from typing_extensions import TypedDict

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Measurements, Result
from evalfleet_core.traces.model_calls import no_usage
from evalfleet_registry.refusals import Conflict, Invalid
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.artifacts import Key, NewArtifact, Object, Page, Window
from evalfleet_registry.store.datasets.records import is_wrapped, unwrapped
from evalfleet_registry.store.db.database import now, upsert
from evalfleet_registry.store.experiments import cases, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.results import WITH_CASES, view
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside import experiments as outside
from evalfleet_registry.store.schema import outside_results, results

KIND = "experiment_result"
MAX_SCORE_NAMES = 1000
VALUES = ("input", "expected", "output")
Score = Annotated[float, Field(strict=True, ge=-1e100, le=1e100)]
"""A score may be on any scale at which sums and variances cannot overflow."""
Reference = Annotated[str, StringConstraints(max_length=500, pattern=r"^[^\x00]*$")]

_OWN = outside_results.c
_SAME_RESULT = and_(_OWN.experiment_key == results.c.experiment_key, _OWN.number == results.c.number)
_ROWS = select(
    results,
    cases.resolved.c.body,
    func.coalesce(cases.resolved.c.record_id, _OWN.dataset_record_id).label("record_id"),
    *_OWN["name", "session_id", "fields"],
).select_from(WITH_CASES.outerjoin(outside_results, _SAME_RESULT))
_SORTS = {
    "id": results.c.number,
    "name": _OWN.name,
    "case_id": results.c.case_id,
    "created_at": results.c.created_at,
    "updated_at": results.c.created_at,
}


class ScorerScore(TypedDict):
    """A score with the scorer version that gave it."""

    scorer_id: Key
    scorer_version: Annotated[int, Field(strict=True, ge=1, le=2**31 - 1)]
    axis: Key
    score: NotRequired[Score | None]


class NewResult(NewArtifact, total=False):
    case_id: Key | None
    dataset_record_id: Key | None
    input: Object | None
    expected: Object | None
    output: Object | None
    scores: dict[Key, Score | None] | None
    scorer_scores: list[ScorerScore] | None
    error: str | None
    duration_ms: Annotated[int, Field(strict=True, ge=0, le=10**12)] | None
    trace_id: Reference | None
    session_id: Key | None


class Sent(TypedDict):
    """What it takes, beside a result in the fleet's form, to give it back as it was sent."""

    envelope: Object
    wrapped: list[str]
    as_sent: Object


class StoredResult(NamedTuple):
    """A result with what the Atlan protocol adds to it. The last three are None for one that evalfleet ran."""

    result: Result
    number: int
    case_id: str | None
    created_at: float
    name: str | None
    session_id: str | None
    sent: Sent | None


class Upload:
    """An upload adds results to a locked experiment. Get one from `uploading`."""

    def __init__(self, conn: Connection, experiment: ExperimentRow) -> None:
        self._conn, self._experiment, self._moment = conn, experiment, now(conn)
        self.count: int = experiment.done

    def add(self, new: NewResult) -> StoredResult:
        """Store a result. A refusal leaves nothing written."""
        conn, experiment = self._conn, self._experiment
        outside.require_running(experiment)
        outside.require_outside(experiment)
        if experiment.archived:
            raise Conflict(f"{experiment.id} is archived.")
        measurements, case_id = _measurements(new), new.get("case_id")
        if len(experiment.tally["owners"].keys() | measurements["scores"].keys()) > MAX_SCORE_NAMES:
            raise Invalid(f"An experiment has at most {MAX_SCORE_NAMES:,} score names.")
        same_case = (results.c.experiment_key == experiment.key, results.c.case_id == case_id)
        if case_id is not None and conn.execute(select(results.c.number).where(*same_case)).first():
            raise Conflict(f"Case {case_id!r} already has a result in {experiment.id}.")
        key = {"experiment_key": experiment.key, "number": self.count}
        own = {
            "workspace_id": experiment.workspace_id,
            "name": new["name"],
            "dataset_record_id": new.get("dataset_record_id"),
            "session_id": new.get("session_id"),
            "fields": {
                "envelope": artifacts.envelope_of(new),
                "wrapped": [name for name in VALUES if is_wrapped(new.get(name))],
                "as_sent": {name: new.get(name) for name in ("scores", "scorer_scores", "duration_ms")},
            },
        }
        named = upsert(conn, outside_results).on_conflict_do_nothing().returning(_OWN.number)
        if conn.execute(named, key | own).first() is None:
            raise artifacts.name_taken(KIND, new["name"])
        shared = {
            "case_id": case_id,
            "trial": 0,
            "outcome": measurements["outcome"],
            "failed": measurements["outcome"] != "ok" or bool(measurements["scorer_errors"]),
            "attempts": 1,
            "trace_id": new.get("trace_id") or None,
            "span_count": 0,
            "created_at": self._moment,
            "marks": measurements,
            "evidence": to_json(_evidence(new)),
        }
        conn.execute(insert(results), key | shared)
        tally.add(experiment.tally, case_id or "", measurements, {})
        self.count += 1
        return _stored(conn.execute(_of(experiment).where(results.c.number == key["number"])).one())


@contextmanager
def uploading(conn: Connection, experiment: ExperimentRow) -> Iterator[Upload]:
    upload = Upload(conn, experiment)
    yield upload
    if upload.count > experiment.done:
        experiments.change(conn, experiment, done=upload.count, total=upload.count, tally=experiment.tally)


def get(conn: Connection, experiment: ExperimentRow, number: int) -> StoredResult | None:
    row = conn.execute(_of(experiment).where(results.c.number == number)).first()
    return _stored(row) if row else None


def page(
    conn: Connection,
    experiment: ExperimentRow,
    window: Window,
    *,
    case: tuple[str, int] | None,
    record_id: str | None,
    session_id: str | None,
) -> Page[StoredResult]:
    """Return the results that match whatever is given. `case` is a case id and a trial."""
    query = _of(experiment).where(false()) if experiment.archived else _of(experiment)
    if case is not None:
        query = query.where(results.c.case_id == case[0], results.c.trial == case[1])
    if record_id is not None:
        query = query.where(_ROWS.selected_columns.record_id == record_id)
    if session_id is not None:
        query = query.where(_OWN.session_id == session_id)
    return artifacts.page(conn, query, window, _SORTS, results.c.number).map(_stored)


def _stored(row: Row[Any]) -> StoredResult:
    return StoredResult(
        view(row), row.number, row.case_id, row.created_at, row.name, row.session_id, row.fields
    )


def _of(experiment: ExperimentRow) -> Select[Any]:
    return _ROWS.where(results.c.experiment_key == experiment.key)


def _measurements(new: NewResult) -> Measurements:
    scorer_errors = {}
    match new.get("source_metadata"):
        case {"atlan_eval": {"scorer_errors": dict(reported)}}:
            scorer_errors = {name: str(error) for name, error in reported.items()}
    return {
        "outcome": "ok" if new.get("error") is None else "error",
        "scores": new.get("scores") or {},
        "scorer_errors": scorer_errors,
        "duration_s": (new.get("duration_ms") or 0) / 1000,
        "usage": no_usage(),
        "error": new.get("error"),
    }


def _evidence(new: NewResult) -> Object:
    return {name: unwrapped(new.get(name)) for name in VALUES} | {
        "metadata": {},
        "tags": [],
        "dataset_record_id": new.get("dataset_record_id"),
        "tool_calls": [],
        "traceback": None,
        "score_details": {
            score["axis"]: {"scorer": score["scorer_id"], "scorer_version": score["scorer_version"]}
            for score in new.get("scorer_scores") or ()
        },
        "truncated": [],
        "printed": "",
        "dropped_spans": 0,
    }
