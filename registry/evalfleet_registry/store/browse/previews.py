"""Results as a table shows them, without fetching more of a large value than its beginning."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NotRequired

from pydantic_core import from_json
from sqlalchemy import Connection, Select, func, null, select

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Measurements
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.results import case_id_of
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import results
from evalfleet_registry.store.traces import codec

_HEAD_CHARS = codec.EVIDENCE_HEAD_CHARS
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Preview(Measurements):
    """A row of the table. Its `input` and `output` may be only the beginnings of the real ones."""

    case_id: str
    case_alias: NotRequired[str]
    trial: int
    input: Any
    output: Any


def read(conn: Connection, experiment: ExperimentRow, numbers: Sequence[int]) -> list[Preview]:
    c, own = results.c, results.c.experiment_key == experiment.key
    query = select(c.number, c.case_id, c.trial, c.marks, func.substr(c.evidence, 1, _HEAD_CHARS))
    rows = conn.execute(query.where(own, c.number.in_(numbers))).all()
    # Not a join, for which PostgreSQL would read every case of an experiment newer than its statistics.
    case = cases.resolved.c
    pinned, ids = case.experiment_key == experiment.key, {row.case_id for row in rows} - {None}
    heads = select(case.case_id, func.substr(case.body, 1, _HEAD_CHARS)).where(pinned, case.case_id.in_(ids))
    whole = select(case.body, null()).where(pinned)
    inputs = {
        case_id: _members(conn, head or "{}", ["input"], whole.where(case.case_id == case_id))
        for case_id, head in conn.execute(heads).all()
    }
    in_evidence = ["output"] if experiment.plan else ["input", "output"]
    found: dict[int, Any] = {}
    for number, case_id, trial, measurements, head in rows:
        values = _members(conn, head, in_evidence, select(*codec.EVIDENCE).where(own, c.number == number))
        named = {"case_id": case_id_of(case_id, number), "trial": trial, "input": None, "output": None}
        found[number] = measurements | named | inputs.get(case_id, {}) | values
    previews = [found[number] for number in numbers]
    cases.add_aliases(conn, experiment, previews)
    return previews


def _members(conn: Connection, head: str, names: list[str], whole: Select[Any, Any]) -> dict[str, Any]:
    """Return some members of a JSON object from its head, or from the `whole` if the head shows too little."""
    if len(head) == _HEAD_CHARS:
        with suppress(ValueError, LookupError):
            members = from_json(head, allow_partial="trailing-strings")
            cut_short = [*members][-1]
            if cut_short not in names or len(to_json(members[cut_short])) > _HEAD_CHARS // 2:
                if not isinstance(members[cut_short], str):  # As text, it cannot pass for the whole value.
                    members[cut_short] = _compact(members[cut_short])
                return {name: members[name] for name in names}
        head = codec.evidence_text(*conn.execute(whole).one())
    return {name: value for name, value in json.loads(head).items() if name in names}
