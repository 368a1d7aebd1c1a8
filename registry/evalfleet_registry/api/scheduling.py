"""The routes that run an experiment: its driver starts, dispatches and ends it, and workers claim and commit."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool

from evalfleet_core.base.checks import MAX_NAME_CHARS
from evalfleet_core.base.values import to_json
from evalfleet_core.client import sync_body
from evalfleet_core.model.experiments import CaseBatch, NewExperiment, Takeover
from evalfleet_core.model.scalars import Count, Name, Positive
from evalfleet_core.model.working import BEATS_PER_LEASE, MAX_ERROR_CHARS, Ending, Heartbeat, Sync, Synced
from evalfleet_core.quotas.exchange import News, Provider
from evalfleet_core.quotas.permits import MAX_BURST, MAX_COUNT, MAX_RATE, MIN_RATE, RateLimit
from evalfleet_registry.http.dependencies import Store, Workspace
from evalfleet_registry.http.responses import json_response
from evalfleet_registry.http.streaming import streamed
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.db.database import DiskFull
from evalfleet_registry.store.experiments import results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import copying, dispatch, lifecycle, providers, sync, workers
from evalfleet_registry.store.traces import rows as traces

_SYNC = TypeAdapter(Sync)

router = APIRouter(prefix="/fleet/v1", tags=["fleet"])

_MAX_PAGE = 1000
_REMEMBERED_EXPERIMENTS = 1000


@router.post("/experiments")
def create_experiment(store: Store, workspace: Workspace, new: NewExperiment) -> Response:
    with store.write() as conn:
        lifecycle.create(conn, workspace, new)
    return json_response({})


@router.post("/experiments/{experiment_id}/cases")
def add_cases(store: Store, workspace: Workspace, experiment_id: str, batch: CaseBatch) -> Response:
    with store.write() as conn:
        lifecycle.add_cases(conn, experiments.get(conn, experiment_id, workspace, lock=True), batch)
    return json_response({})


@router.post("/experiments/{experiment_id}/seal")
def seal(store: Store, workspace: Workspace, experiment_id: str, case_count: Positive) -> Response:
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        if not experiment.sealed:
            lifecycle.seal(conn, experiment, case_count)
        return json_response(experiments.view_with_summary(conn, experiments.get(conn, experiment_id)))


@router.post("/experiments/{experiment_id}/copy")
def copy_from_source(store: Store, workspace: Workspace, experiment_id: str) -> Response:
    """Copy the next batch of a retry or a rescore. Call it until the experiment that it gives is sealed."""
    with store.write() as conn:
        experiment = experiments.get(conn, experiment_id, workspace, lock=True)
        if not experiment.sealed:
            copying.copy_batch(conn, experiment)
        return json_response(experiments.view(experiments.get(conn, experiment_id)))


@router.post("/experiments/{experiment_id}/dispatch")
async def take_due(
    store: Store,
    workspace: Workspace,
    request: Request,
    experiment_id: str,
    driver_id: str,
    wait_s: Annotated[float, Query(ge=0, le=1)] = 0,
    broker_error: Annotated[str | None, Body(embed=True, max_length=MAX_ERROR_CHARS)] = None,
) -> Response:
    await request.app.state.activity.wait(experiment_id, min(wait_s, store.lease_s / BEATS_PER_LEASE))
    due = await run_in_threadpool(dispatch.take_due, store, workspace, experiment_id, driver_id, broker_error)
    dues = [due]
    for batch_id in due.get("waiting_for", ()):
        request.app.state.activity.pass_on(batch_id, experiment_id)
        dues.append(
            await run_in_threadpool(dispatch.take_due, store, workspace, batch_id, driver_id, broker_error)
        )
    request.app.state.activity.expect(experiment_id, max(one["spare"] for one in dues) // 2)
    return json_response({**due, "fresh": dues[1:]} if dues[1:] else due)


@router.post("/sync")
async def apply_sync(store: Store, request: Request) -> Response:
    try:
        body = _SYNC.validate_python(sync_body.decode(await request.body()))
    except ValidationError as error:
        raise RequestValidationError(
            [{**one, "loc": ("body", *one["loc"])} for one in error.errors()]
        ) from None
    except ValueError as error:
        raise Invalid(f"The body is not a sync: {error}.") from None
    committing = Counter(commit["experiment_id"] for commit in body["commits"])

    def apply() -> Synced:
        try:
            return sync.apply(store, body, int(request.headers.get("content-length", 0)))
        except DiskFull:
            lifecycle.pause_as_full(store, committing)
            raise

    synced = await run_in_threadpool(apply)
    for experiment_id, count in committing.items():
        request.app.state.activity.note(experiment_id, count)
    return json_response(synced)


@router.post("/heartbeat")
def heartbeat(store: Store, beat: Heartbeat) -> Response:
    with store.schedule() as conn:
        return json_response(workers.heartbeat(conn, beat))


@router.post("/permits")
def reserve_permits(
    store: Store,
    workspace: Workspace,
    name: Annotated[str, Body(max_length=MAX_NAME_CHARS, pattern=r"^[^\x00]+$")],
    requests_per_s: Annotated[float, Body(ge=MIN_RATE, le=MAX_RATE)],
    burst: Annotated[int, Body(ge=1, le=MAX_BURST)],
    count: Annotated[int, Body(ge=0, le=MAX_COUNT)],
) -> Response:
    """Hand out a rate limit's next permits. Repeating the request only wastes some."""
    with store.write() as conn:
        moment, times = workers.reserve_permits(
            conn, workspace, RateLimit(name, requests_per_s, burst), count
        )
    return json_response({"now": moment, "times": times})


@router.post("/experiments/{experiment_id}/provider")
def ask_about_provider(
    store: Store, workspace: Workspace, experiment_id: str, provider: Annotated[Provider, Body()], news: News
) -> Response:
    """Take a process's news of a provider, and hand out turns at it. Repeating the request only wastes some."""
    if not news.is_sound():
        raise Invalid("The news of a provider holds a number that is out of range.")
    with store.schedule() as conn:
        standing = providers.exchange(conn, workspace, experiment_id, provider, news)
    return json_response(vars(standing))


@router.get("/experiments/{experiment_id}/receipts")
def receipts(store: Store, workspace: Workspace, experiment_id: str, start: Count, stop: Count) -> Response:
    with store.read() as conn:
        key = experiments.get(conn, experiment_id, workspace).key
        return json_response(results.receipts(conn, key, start, min(stop, start + _MAX_PAGE)))


@router.post("/experiments/{experiment_id}/traces/read")
def read_traces(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    trace_ids: Annotated[list[str], Body(max_length=_MAX_PAGE)],
    whole: bool = True,
) -> Response:
    """Give traces by id. Without `whole`, their spans come without their long values."""
    with store.read() as conn:
        found = traces.read(conn, experiments.get(conn, experiment_id, workspace).key, trace_ids)

    def pieces() -> Iterator[str]:
        yield "{"
        for index, (trace_id, trace) in enumerate(found.items()):
            yield f"{',' * bool(index)}{to_json(trace_id)}:"
            is_pooled = whole and trace.pool.entries
            yield from trace.whole_json(trace.pooled_spans()) if is_pooled else [trace.pooled_json]
        yield "}"

    return streamed(pieces())


@router.post("/experiments/{experiment_id}/finalizer")
def note_finalizer(
    store: Store,
    workspace: Workspace,
    experiment_id: str,
    error: Annotated[str | None, Body(embed=True, max_length=MAX_ERROR_CHARS)] = None,
) -> Response:
    """Say that a try of the finalizer begins, or give the error with which it ended."""
    with store.schedule() as conn:
        lifecycle.note_finalizer(conn, experiments.get(conn, experiment_id, workspace, lock=True), error)
    return json_response({})


@router.post("/experiments/{experiment_id}/pause")
def pause(store: Store, workspace: Workspace, experiment_id: str, reason: Name) -> Response:
    with store.write() as conn:
        lifecycle.pause(conn, experiments.get(conn, experiment_id, workspace, lock=True), reason)
        return json_response(experiments.view(experiments.get(conn, experiment_id)))


@router.post("/experiments/{experiment_id}/resume")
def resume(store: Store, workspace: Workspace, experiment_id: str, takeover: Takeover) -> Response:
    with store.write() as conn:
        lifecycle.resume(conn, experiments.get(conn, experiment_id, workspace, lock=True), takeover)
        return json_response(experiments.view(experiments.get(conn, experiment_id)))


@router.post("/experiments/{experiment_id}/end")
async def end(
    store: Store, workspace: Workspace, request: Request, experiment_id: str, ending: Ending
) -> Response:
    ended = await run_in_threadpool(
        lifecycle.end, store, workspace, experiment_id, ending["failure"], ending.get("metrics")
    )
    request.app.state.activity.note(experiment_id)
    return json_response(ended)


@router.get("/running")
def fleet_experiments(store: Store) -> Response:
    with store.read() as conn:
        return json_response(list(dict.fromkeys(experiments.on_the_fleet(conn)().values())))


@dataclass
class _Alarm:
    """The results that one experiment has had since its driver last woke, and how many will wake it."""

    rung: asyncio.Event = field(default_factory=asyncio.Event)
    results: int = 0
    enough: int = 1
    driven_id: str | None = None
    """The suite, or for fresh trials the experiment, whose driver waits for these results too."""


class Activity:
    """Activity wakes a driver as soon as workers have made enough room, so that it need not poll fast.

    It is a hint within one process. Behind several, the driver's wait simply runs out.
    """

    def __init__(self) -> None:
        self._alarm = lru_cache(_REMEMBERED_EXPERIMENTS)(lambda experiment_id: _Alarm())

    def note(self, experiment_id: str, results: int | None = None) -> None:
        """Note new results, or with None something that must be seen at once."""
        alarm = self._alarm(experiment_id)
        alarm.results += alarm.enough if results is None else results
        if alarm.results >= alarm.enough:
            alarm.rung.set()
        if alarm.driven_id:
            self.note(alarm.driven_id, results)

    def pass_on(self, experiment_id: str, driven_id: str) -> None:
        """Count the experiment's activity as that of what it is driven with."""
        self._alarm(experiment_id).driven_id = driven_id

    def expect(self, experiment_id: str, results: int) -> None:
        """Sleep through fewer results than this."""
        self._alarm(experiment_id).enough = max(1, results)
        self.note(experiment_id, 0)

    async def wait(self, experiment_id: str, timeout_s: float) -> None:
        """Wait until there has been enough activity since the last wait."""
        alarm = self._alarm(experiment_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await alarm.rung.wait()
        alarm.rung.clear()
        alarm.results = 0
