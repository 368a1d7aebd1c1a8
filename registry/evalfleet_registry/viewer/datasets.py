"""The pages of datasets, their records at any revision, and each record's history."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from evalfleet_core import wording
from evalfleet_core.base.figures import revisions
from evalfleet_core.base.values import to_json
from evalfleet_core.model.datasets import lacks_input
from evalfleet_registry.api.reading import Cursor
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.datasets import records
from evalfleet_registry.store.datasets import rows as datasets
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import status
from evalfleet_registry.store.verdicts import judging
from evalfleet_registry.viewer import forms
from evalfleet_registry.viewer.pages import Workspace, link, render

router = APIRouter(prefix="/datasets")

PAGE_SIZE = 50
_USES_SHOWN = 5
_VERSIONS_SHOWN = 10
_QUESTION_KEYS = ("question", "prompt", "query", "instruction", "message", "text", "input")


@router.get("")
def list_page(request: Request, store: Store, workspace: Workspace, before: Cursor = None) -> Response:
    with store.read() as conn:
        rows = datasets.page(conn, workspace, before, PAGE_SIZE + 1)
    return render(
        request,
        "datasets.html",
        datasets=[datasets.view(row) for row in rows[:PAGE_SIZE]],
        before=before,
        last=rows[PAGE_SIZE - 1].key if len(rows) > PAGE_SIZE else None,
    )


@router.get("/{dataset_id}")
def dataset_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    dataset_id: str,
    revision: Annotated[int | None, Query(ge=0)] = None,
    after: Cursor = None,
    runs_before: Cursor = None,
    record: str = "",
) -> Response:
    """Show a dataset's records and runs at one revision, or go to the record whose id or alias is `record`."""
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        if record:
            with forms.field("record"):
                found = records.get(conn, dataset, record, or_alias=True)
            return RedirectResponse(link(request, f"/datasets/{dataset.id}/records/{found.id}"), 303)
        revision = dataset.revision if revision is None else revision
        with forms.field("revision"):
            input_key = datasets.version_at(conn, dataset, revision).input_key
        rows, last = records.page(conn, dataset, revision, after or 0, PAGE_SIZE)
        uses = datasets.uses(conn, dataset, runs_before, _USES_SHOWN + 1, revision)
        last_use = next(iter(datasets.uses(conn, dataset, None, 1)), None)
        is_running = any(row.status == "running" for row in uses)
        running = status.read(conn, workspace)["experiments"] if is_running else []
    return render(
        request,
        "dataset.html",
        dataset=datasets.view(dataset),
        revision=revision,
        input_key=input_key,
        records=[records.view(row) for row in rows],
        question=question,
        after=after,
        last=last,
        uses=[experiments.view(judging.settled(store, row)) for row in uses[:_USES_SHOWN]],
        stalled={one["experiment_id"] for one in running if wording.stall_of(one)},
        runs_before=runs_before,
        last_use_key=uses[_USES_SHOWN - 1].key if len(uses) > _USES_SHOWN else None,
        last_used_revision=last_use.dataset_revision if last_use else None,
    )


@router.get("/{dataset_id}/records/{record_id}")
def record_page(
    request: Request,
    store: Store,
    workspace: Workspace,
    dataset_id: str,
    record_id: str,
    before: Cursor = None,
) -> Response:
    with store.read() as conn:
        dataset = datasets.get(conn, workspace, dataset_id)
        record = records.get(conn, dataset, record_id, or_alias=True)
        rows, last = records.history(conn, dataset, record, before, _VERSIONS_SHOWN)
        preceding = [] if last is None else records.history(conn, dataset, record, last, 1)[0]
    views = [records.view(row) for row in (*rows, *preceding)]
    earlier_cases = [*(view["case"] for view in views[1:]), None]
    versions = [
        {
            **view,
            "revisions": revisions(view["live_from"], view["live_until"]),
            "changed": _changed(view["case"], earlier),
            "fault": None if view["case"] else lacks_input(view["alias"], row.input_key),
            "label": row.label,
        }
        for row, view, earlier in zip(rows, views, earlier_cases, strict=False)
    ]
    return render(
        request,
        "record.html",
        dataset=datasets.view(dataset),
        record=records.view(record),
        versions=versions,
        before=before,
        last=last,
    )


def question(given: object) -> object:
    """Return the part of an input that a person would read: its question, or its last message from a user."""
    if isinstance(given, dict):
        for key in _QUESTION_KEYS:
            if isinstance(given.get(key), str):
                return given[key]
    messages = given.get("messages") if isinstance(given, dict) else given
    for message in reversed(messages) if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("role") == "user":
            return message.get("content", given)
    return given


def _changed(case: Any, earlier: Any) -> list[str]:
    if not (case and earlier):
        return []
    # Compared as JSON, since to Python 1 is True.
    return [key for key in case if to_json(case[key]) != to_json(earlier.get(key))]
