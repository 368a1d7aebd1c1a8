"""Results as a table shows them, without fetching more of a large value than its beginning."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, func, select

from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.results import case_id_of
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import results

_HEAD_CHARS = 4000
_KEY = re.compile(r'\s*[{,]\s*"(\w+)":\s*')
_STRING_SO_FAR = re.compile(r'"(?:[^"\\]|\\u[0-9a-f]{4}|\\[^u])*')
_decode_at = json.JSONDecoder().raw_decode


def read(conn: Connection, experiment: ExperimentRow, numbers: Sequence[int]) -> list[dict[str, Any]]:
    """In the order given: each result's measurements, with its `input` and `output`, or else how these begin."""
    c, own = results.c, results.c.experiment_key == experiment.key
    query = select(c.number, c.case_id, c.trial, c.marks, func.substr(c.evidence, 1, _HEAD_CHARS))
    rows = conn.execute(query.where(own, c.number.in_(numbers))).all()
    # Not a join, for which PostgreSQL would read every case of an experiment newer than its statistics.
    case = cases.resolved.c
    wanted = case.experiment_key == experiment.key, case.case_id.in_({row.case_id for row in rows} - {None})
    bodies = dict(
        conn.execute(select(case.case_id, func.substr(case.body, 1, _HEAD_CHARS)).where(*wanted)).all()
    )
    found: dict[int, Any] = {}
    for number, case_id, trial, measurements, evidence in rows:
        values = _members(bodies.get(case_id) or "") | _members(evidence)
        if "output" not in values:  # An outside result's comes after its input.
            values = json.loads(conn.execute(select(c.evidence).where(own, c.number == number)).scalar_one())
        found[number] = measurements | {"case_id": case_id_of(case_id, number), "trial": trial}
        found[number] |= {name: values.get(name) for name in ("input", "output")}
    previews = [found[number] for number in numbers]
    cases.add_aliases(conn, experiment, previews)
    return previews


def failed_trials(
    conn: Connection, experiment: ExperimentRow, case_ids: Collection[str]
) -> dict[tuple[str, str], int]:
    """By case id and outcome, the first trial that counts as an error. With `ok`, the error is a scorer's."""
    c = results.c
    query = select(c.case_id, c.outcome, c.trial, c.failed).where(
        c.experiment_key == experiment.key, c.case_id.in_(case_ids)
    )
    rows = sorted(conn.execute(query), key=lambda row: -row.trial)
    return {(row.case_id, row.outcome): row.trial for row in rows if row.failed}


def _members(head: str) -> dict[str, Any]:
    """Those that begin within the head of a JSON object. One that is cut short is given as text."""
    members: dict[str, Any] = {}
    end = 0
    while key := _KEY.match(head, end):
        try:
            members[key[1]], end = _decode_at(head, key.end())
        except (ValueError, RecursionError):
            if (beginning := _readable(head[key.end() :])) and key.end() < _HEAD_CHARS // 2:
                members[key[1]] = beginning
            break
    return members


def _readable(cut_json: str) -> str:
    if string := _STRING_SO_FAR.match(cut_json):
        return str(json.loads(f'{string[0]}"'))
    return re.sub(r"\\\\|(?:\\u[0-9a-f]{4})+", _unescaped, cut_json)


def _unescaped(match: re.Match[str]) -> str:
    return match[0] if match[0] == "\\\\" else str(json.loads(f'"{match[0]}"'))
