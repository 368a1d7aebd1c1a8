"""Results as outside clients write and read them. They are stored in the fleet's form, so that both share readers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Row, Select, and_, false, func, insert, select

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Measurements
from evalfleet_registry.refusals import Conflict, Invalid
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.db.database import now, upsert
from evalfleet_registry.store.experiments import cases, tally
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.results import WITH_CASES
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.outside import experiments as outside
from evalfleet_registry.store.schema.evidence import outside_results, results

KIND = "experiment_result"
MAX_SCORE_NAMES = 1000
VALUES = ("input", "expected", "output")

_OWN = outside_results.c
_ROWS = select(
    results,
    cases.resolved.c.body,
    func.coalesce(cases.resolved.c.record_id, _OWN.dataset_record_id).label("record_id"),
    _OWN.name,
    _OWN.session_id,
    _OWN.fields,
).select_from(
    WITH_CASES.outerjoin(
        outside_results,
        and_(_OWN.experiment_key == results.c.experiment_key, _OWN.number == results.c.number),
    )
)
_SORTS = {
    "id": results.c.number,
    "name": _OWN.name,
    "case_id": results.c.case_id,
    "created_at": results.c.created_at,
    "updated_at": results.c.created_at,
}


class Upload:
    """Adds results to a locked experiment. Get one from `uploading`."""

    def __init__(self, conn: Connection, experiment: ExperimentRow) -> None:
        self._conn, self._experiment, self._moment = conn, experiment, now(conn)
        self.count: int = experiment.done

    def add(self, new: Mapping[str, Any], envelope: Mapping[str, Any]) -> Row[Any]:
        """A refusal leaves nothing written."""
        conn, experiment = self._conn, self._experiment
        outside.require_running(experiment)
        outside.require_outside(experiment)
        if experiment.archived:
            raise Conflict(f"{experiment.id} is archived.")
        measurements, case_id = _marks(new), new.get("case_id")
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
                "envelope": envelope,
                "wrapped": [name for name in VALUES if _is_wrapped(new.get(name))],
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
        tally.add(experiment.tally, measurements, {})
        self.count += 1
        return conn.execute(_of(experiment).where(results.c.number == key["number"])).one()


@contextmanager
def uploading(conn: Connection, experiment: ExperimentRow) -> Iterator[Upload]:
    upload = Upload(conn, experiment)
    yield upload
    if upload.count > experiment.done:
        experiments.change(conn, experiment, done=upload.count, total=upload.count, tally=experiment.tally)


def get(conn: Connection, experiment: ExperimentRow, number: int) -> Row[Any] | None:
    return conn.execute(_of(experiment).where(results.c.number == number)).first()


def page(
    conn: Connection,
    experiment: ExperimentRow,
    window: artifacts.Window,
    *,
    case: tuple[str, int] | None,
    record_id: str | None,
    session_id: str | None,
) -> artifacts.Page:
    """`case` is a case id and a trial."""
    query = _of(experiment).where(false()) if experiment.archived else _of(experiment)
    if case is not None:
        query = query.where(results.c.case_id == case[0], results.c.trial == case[1])
    if record_id is not None:
        query = query.where(_ROWS.selected_columns.record_id == record_id)
    if session_id is not None:
        query = query.where(_OWN.session_id == session_id)
    return artifacts.page(conn, query, window, _SORTS, results.c.number)


def _of(experiment: ExperimentRow) -> Select[Any]:
    return _ROWS.where(results.c.experiment_key == experiment.key)


def _marks(new: Mapping[str, Any]) -> Measurements:
    scorer_errors = {}
    match new.get("source_metadata"):
        case {"atlan_eval": {"scorer_errors": dict(reported)}}:
            scorer_errors = {name: str(error) for name, error in reported.items()}
    return {
        "outcome": "ok" if new.get("error") is None else "error",
        "scores": new.get("scores") or {},
        "scorer_errors": scorer_errors,
        "duration_s": (new.get("duration_ms") or 0) / 1000,
        "usage": {"input_tokens": 0, "output_tokens": 0, "llm_calls": 0, "tool_calls": 0, "cost_usd": None},
        "error": new.get("error"),
    }


def _evidence(new: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: new[name]["value"] if _is_wrapped(new.get(name)) else new.get(name) for name in VALUES}
    return values | {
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


def _is_wrapped(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"value"}
