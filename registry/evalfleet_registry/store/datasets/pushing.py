"""Pushing a file. Its cases are staged, and then merged into the dataset as one revision."""

import json
import re
from typing import Any, cast

from pydantic import TypeAdapter
from sqlalchemy import Connection, Row, Text, delete, exists, false, func, insert, literal, select, update
from sqlalchemy.exc import IntegrityError

from evalfleet_core.base.checks import json_fault, name_fault, quote
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.values import to_json
from evalfleet_core.model import datasets as wire
from evalfleet_core.model.cases import CELLS_MARK, has_cells, marked
from evalfleet_core.model.experiments import CaseBatch
from evalfleet_core.model.results import CaseBody
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store.datasets import editing
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.datasets.records import check_size, pushed_name
from evalfleet_registry.store.datasets.rows import DatasetRow
from evalfleet_registry.store.db.database import now, upsert
from evalfleet_registry.store.schema import pushes, record_versions, records, staged_records

_ABANDONED_S = 24 * 3600
_MISSING_NAMED = 5
_LARGE_PUSH = 200

_CASE = TypeAdapter(CaseBody)
_R, _V, _S = records.c, record_versions.c, staged_records.c


def begin(conn: Connection, workspace_id: str, new: wire.NewPush) -> None:
    if not re.fullmatch(r"push_[0-9a-z]{26}", new["push_id"]):
        raise Invalid("A push's id is `push_` and 26 lower-case letters and digits.")
    datasets.check_naming(new["name"])
    if dataset := datasets.named(conn, workspace_id, new["name"]):
        datasets.require_active(dataset)
    moment = now(conn)
    old = pushes.c.created_at < moment - _ABANDONED_S
    for push_id in conn.scalars(delete(pushes).where(old).returning(pushes.c.id)).all():
        conn.execute(delete(staged_records).where(_S.push_id == push_id))
    dataset_id = dataset.id if dataset else new_id(datasets.KIND)
    push = {
        "id": new["push_id"],
        "workspace_id": workspace_id,
        "dataset_id": dataset_id,
        "created_at": moment,
    }
    conn.execute(upsert(conn, pushes).on_conflict_do_nothing(), push)


def checked(batch: CaseBatch) -> CaseBatch:
    """Check a batch, and return it with each body written in our own way, since bodies are compared as text."""
    cases = []
    for alias, body in batch["cases"]:
        try:
            case = _CASE.validate_python(json.loads(body), strict=True)
        except (ValueError, RecursionError):
            raise Invalid(
                f"The case {quote(alias)} is not JSON with input, expected, metadata and tags."
            ) from None
        if fault := name_fault(alias):
            raise Invalid(f"The id {quote(alias)} {fault}.")
        for key, value in case.items():
            if fault := json_fault(value):
                raise Invalid(f"In case {alias!r}, {key}{fault}")
        check_size(text := marked(to_json(case)) if has_cells(body) else to_json(case))
        cases.append((alias, text))
    return {"start": batch["start"], "cases": cases}


def stage(conn: Connection, workspace_id: str, push_id: str, batch: CaseBatch) -> None:
    push = _locked(conn, workspace_id, push_id)
    rows = [
        {
            "push_id": push_id,
            "position": position,
            "alias": alias,
            # Ids that rise with the position keep each index of them growing at its end.
            "id": f"dataset_record_{push_id[-18:]}{position:08x}",
            "name": pushed_name(push.dataset_id, alias),
            "body": body,
        }
        for position, (alias, body) in enumerate(batch["cases"], batch["start"])
    ]
    if rows and push.outcome is None:
        conn.execute(upsert(conn, staged_records).on_conflict_do_nothing(), rows)


def end(conn: Connection, workspace_id: str, push_id: str, ending: wire.PushEnd) -> wire.Pushed:
    push = _locked(conn, workspace_id, push_id)
    if push.outcome is not None:
        return cast(wire.Pushed, push.outcome)
    staged = conn.execute(select(func.count()).where(_S.push_id == push_id)).scalar_one()
    if staged != (promised := ending["case_count"]):
        raise Conflict(f"The push should have {promised} cases with distinct ids, and has {staged}.")
    dataset = _target(conn, push, ending)
    try:
        outcome = _merge(conn, dataset, push_id, staged, ending["archive_missing"])
    except IntegrityError:
        raise Conflict("Another client gave a record the name that one of these cases needs.") from None
    conn.execute(delete(staged_records).where(_S.push_id == push_id))
    conn.execute(update(pushes).where(pushes.c.id == push_id).values(outcome=outcome))
    return outcome


def _locked(conn: Connection, workspace_id: str, push_id: str) -> Row[Any]:
    query = select(pushes).where(pushes.c.id == push_id, pushes.c.workspace_id == workspace_id)
    if push := conn.execute(query.with_for_update()).first():
        return push
    raise NotFound(f"There is no push {push_id!r}.")


def _target(conn: Connection, push: Row[Any], ending: wire.PushEnd) -> DatasetRow:
    name, input_key = ending["name"], ending["input_key"]
    found = datasets.named(conn, push.workspace_id, name)
    if found is None:
        return datasets.create(conn, push.workspace_id, name, input_key or None, id=push.dataset_id)
    if found.id != push.dataset_id:
        raise Conflict(f"Another client created {name!r} during this push. Push again to merge into it.")
    dataset = datasets.get(conn, push.workspace_id, push.dataset_id, lock=True)
    datasets.require_active(dataset)
    if input_key is not None and input_key.strip() != dataset.input_key:
        raise Conflict(
            f"The input key of {name!r} is {dataset.input_key!r}, and a push cannot change it. "
            "Leave out --input-key, or push under a new name."
        )
    return dataset


def _merge(conn: Connection, dataset: DatasetRow, push_id: str, staged: int, archive: bool) -> wire.Pushed:
    revision, moment = dataset.revision + 1, now(conn)
    ours, in_push = _R.dataset_key == dataset.key, _S.push_id == push_id
    paired = (ours, in_push, _S.alias == _R.alias)
    its_versions = (_V.dataset_key == dataset.key, _V.record_key == _R.key)
    live = (*its_versions, _V.live_until.is_(None))

    _refresh_statistics(conn, staged)
    # An export has no marks, and pushing it back must not take them away.
    with_mark = func.substr(_S.body, 1, func.length(_S.body) - 1, type_=Text).concat(CELLS_MARK)
    unlike = _V.body.is_distinct_from(_S.body), _V.body.is_distinct_from(with_mark)
    differing = select(_V.key).where(*paired, *live, *unlike).correlate(None)
    changed = editing.retire(conn, revision, _V.key.in_(differing))
    returning = select(_R.key).where(*paired, ~exists().where(*live)).correlate(None)
    editing.change(conn, _R.key.in_(returning), archived=False, updated_at=moment)

    new_record = {
        "id": _S.id,
        "name": _S.name,
        "alias": _S.alias,
        "workspace_id": literal(dataset.workspace_id),
        "dataset_key": literal(dataset.key),
        "source_kind": literal("manual"),
        "archived": false(),
        "created_at": literal(moment),
        "updated_at": literal(moment),
    }
    unknown = select(*new_record.values()).where(in_push, ~exists().where(ours, _R.alias == _S.alias))
    conn.execute(insert(records).from_select(list(new_record), unknown.order_by(_S.position)))

    _refresh_statistics(conn, staged)
    last = select(_V.version).where(*its_versions).order_by(_V.live_from.desc()).limit(1)
    new_version = {
        "dataset_key": _R.dataset_key,
        "record_key": _R.key,
        "version": func.coalesce(last.scalar_subquery(), 0) + 1,
        "live_from": literal(revision),
        "created_at": literal(moment),
        "input_key": literal(dataset.input_key, _V.input_key.type),
        "label": last.with_only_columns(_V.label).scalar_subquery(),
        "body": _S.body,
    }
    bare = select(*new_version.values()).where(*paired, ~exists().where(*live)).order_by(_S.position)
    write = insert(record_versions).from_select(list(new_version), bare)
    written = conn.execute(write.execution_options(preserve_rowcount=True)).rowcount
    _refresh_statistics(conn, written)

    added = written - changed
    missing = dataset.record_count + added - staged
    left_out = select(_R.key).where(ours, ~_R.archived, ~exists().where(in_push, _S.alias == _R.alias))
    first_missing = left_out.with_only_columns(_R.alias).order_by(_R.key).limit(_MISSING_NAMED)
    missing_ids = list(conn.scalars(first_missing)) if missing else []
    archived = missing if archive else 0
    if archived:
        editing.retire(conn, revision, (_V.dataset_key == dataset.key) & _V.record_key.in_(left_out))
        editing.change(conn, _R.key.in_(left_out.correlate(None)), archived=True, updated_at=moment)
    if written or archived:
        dataset = datasets.revise(conn, dataset, grown_by=added - archived)
    return {
        "dataset_id": dataset.id,
        "name": dataset.name,
        "revision": dataset.revision,
        "added": added,
        "changed": changed,
        "unchanged": staged - written,
        "missing": missing,
        "missing_ids": missing_ids,
        "archived": archived,
    }


def _refresh_statistics(conn: Connection, new_rows: int) -> None:
    """Have PostgreSQL count the new rows. It takes uncounted rows to be few, and would join them each to each."""
    if new_rows > _LARGE_PUSH and conn.dialect.name == "postgresql":
        conn.exec_driver_sql(
            "ANALYZE staged_records (push_id, alias), records (key, dataset_key, alias, archived), "
            "record_versions (key, dataset_key, record_key, live_from, live_until)"
        )
