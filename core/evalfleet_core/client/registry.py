"""The client of the registry's `/fleet/v1` routes. Every one of them is safe to repeat."""

import copy
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar, cast
from urllib.parse import quote

import httpx
import tenacity

from evalfleet_core.base.errors import RegistryError, RegistryUnavailable
from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_core.base.values import REDACTED, to_json
from evalfleet_core.client import sync_body
from evalfleet_core.client.link import Link, Request, Wait
from evalfleet_core.model.cases import PinnedCase
from evalfleet_core.model.experiments import CaseBatch, Dispatch, Experiment, Failure, NewExperiment, Takeover
from evalfleet_core.model.packages import Packages
from evalfleet_core.model.results import Result, Span, Trace
from evalfleet_core.model.status import FleetStatus
from evalfleet_core.model.summary import TaskMetrics
from evalfleet_core.model.working import Ending, Heartbeat, Receipt, Renewal, Sync, Synced
from evalfleet_core.traces.pool import Pool

_TIMEOUT_S = 30.0
_HEARTBEAT_TIMEOUT_S = 4.0
_SUMMARY_TIMEOUT_S = 600.0
"""Deriving a summary reads every result."""

Answer = TypeVar("Answer")
Retry = Callable[[RegistryError, float], bool]
"""A rule for whether to send a request again, given its error and the seconds since it was first sent."""


def patience(seconds: float) -> Retry:
    """Return the rule that waits this long for a registry that is away."""
    return lambda error, failing_s: isinstance(error, RegistryUnavailable) and failing_s < seconds


def _having(key: str) -> Callable[[Any], bool]:
    return lambda answer: isinstance(answer, dict) and key in answer


def _is_list(answer: object) -> bool:
    return isinstance(answer, list)


class Registry:
    """A client of the registry, on one connection pool that threads may share.

    A failed request is sent again for as long as `retry` says. That is the only retrying of registry requests.
    A client with a `retry` of its own is one that outlasts outages, so it gives up early on a silent connection.
    """

    def __init__(self, url: str, api_key: str | None = None, workspace_id: str = DEFAULT_WORKSPACE) -> None:
        self._link = Link(url, api_key)
        self.url = self._link.url
        self.workspace_id = workspace_id
        self.retry = patience(3)
        self._prompt = False
        self._access = url, api_key

    @property
    def max_body_bytes(self) -> float:
        """The largest body that goes in one piece."""
        return self._link.max_body_bytes

    def using(
        self, *, workspace_id: str | None = None, patience_s: float | None = None, retry: Retry | None = None
    ) -> Self:
        """Return a client with other settings on the same connections."""
        other = copy.copy(self)
        other.workspace_id = workspace_id or self.workspace_id
        other.retry = retry or (self.retry if patience_s is None else patience(patience_s))
        other._prompt = retry is not None or (self._prompt and patience_s is None)
        return other

    def with_own_connections(self) -> Self:
        other = copy.copy(self)
        other._link = Link(*self._access)
        return other

    def close(self) -> None:
        self._link.close()

    # Starting

    def create_experiment(self, new: NewExperiment) -> None:
        self.call("POST", "experiments", new)

    def add_cases(self, experiment_id: str, batch: CaseBatch) -> None:
        self.call("POST", _under(experiment_id, "cases"), batch)

    def seal(self, experiment_id: str, case_count: int) -> Experiment:
        """Declare that every case is stored, which lets the experiment be dispatched."""
        return cast(Experiment, self.call("POST", _under(experiment_id, "seal"), case_count=case_count))

    def copy_from_source(self, experiment_id: str) -> Experiment:
        """Have the registry fill a retry or a rescore, from wherever it had got to."""
        while not self.call("POST", _under(experiment_id, "copy"))["sealed"]:
            pass
        return self.experiment(experiment_id, summary=False)

    # Driving

    def dispatch(
        self, experiment_id: str, driver_id: str, wait_s: float = 0, broker_error: str | None = None
    ) -> Dispatch:
        """Take the trials that are due, waiting up to `wait_s` for a worker to make room."""
        path, body = (
            _under(experiment_id, "dispatch"),
            {"broker_error": broker_error} if broker_error else None,
        )
        due = self.call("POST", path, body, fits=_having("trials"), driver_id=driver_id, wait_s=wait_s)
        return cast(Dispatch, due)

    def pause(self, experiment_id: str, reason: str) -> Experiment:
        return cast(Experiment, self.call("POST", _under(experiment_id, "pause"), reason=reason))

    def resume(self, experiment_id: str, takeover: Takeover) -> Experiment:
        return cast(Experiment, self.call("POST", _under(experiment_id, "resume"), takeover))

    def end(
        self, experiment_id: str, failure: Failure | None, metrics: TaskMetrics | None = None
    ) -> Experiment:
        """Complete or fail the experiment. One that has already ended is returned as it is."""
        path, body = _under(experiment_id, "end"), Ending(failure=failure, metrics=metrics or {})
        return cast(Experiment, self.call("POST", path, body, _SUMMARY_TIMEOUT_S, _having("experiment_id")))

    def fleet_experiments(self) -> list[tuple[str, str]]:
        """List the workspace and id of every experiment or suite that the standing fleet should be running."""
        running = self.call("GET", "running", None, _HEARTBEAT_TIMEOUT_S, _is_list)
        return [(workspace_id, experiment_id) for workspace_id, experiment_id in running]

    # Working

    def unmasked(self, experiment: Experiment) -> Experiment:
        """Return the experiment with any secret that an earlier release stored in its config, for the agent."""
        if REDACTED not in to_json(experiment["config"]):
            return experiment
        return {**experiment, "config": self.call("POST", _under(experiment["experiment_id"], "config"))}

    def add_packages(self, experiment_id: str, packages: Packages) -> None:
        """Store a package list, before any result names it."""
        self.call("PUT", _under(experiment_id, "packages"), packages)

    def sync(self, sync: Sync) -> Synced:
        return cast(Synced, self.call("POST", "sync", sync_body.encode(sync), fits=_having("grants")))

    def heartbeat(self, beat: Heartbeat) -> Renewal:
        return cast(Renewal, self.call("POST", "heartbeat", beat, _HEARTBEAT_TIMEOUT_S, _having("revoked")))

    def note_finalizer(self, experiment_id: str, error: str | None = None) -> None:
        """Say that a try of the finalizer begins, or give the error that ended one."""
        self.call("POST", _under(experiment_id, "finalizer"), {"error": error})

    def receipts(self, experiment_id: str, start: int, stop: int) -> list[Receipt]:
        path = _under(experiment_id, "receipts")
        return cast(list[Receipt], self.call("GET", path, fits=_is_list, start=start, stop=stop))

    def traces(
        self, experiment_id: str, trace_ids: list[str], *, whole: bool = True
    ) -> dict[str, list[Span]]:
        """Read those of the given traces that belong to the experiment. Without `whole`, long values are empty."""
        path = _under(experiment_id, "traces/read")

        def fits(answer: object) -> bool:
            return isinstance(answer, dict) and answer.keys() <= set(trace_ids)

        return cast(dict[str, list[Span]], self.call("POST", path, trace_ids, fits=fits, whole=whole))

    # Reading

    def experiment(self, reference: str, *, summary: bool = True) -> Experiment:
        """Find an experiment by its id, a unique prefix of it, or `latest`."""
        timeout_s, fits = _SUMMARY_TIMEOUT_S if summary else _TIMEOUT_S, _having("experiment_id")
        found = self.call("GET", "experiment", None, timeout_s, fits, ref=reference, summary=summary)
        return cast(Experiment, found)

    def experiments(self, **filters: Any) -> Iterator[Experiment]:
        """List every experiment, newest first."""
        return self.pages("experiments", timeout_s=_SUMMARY_TIMEOUT_S, **filters)

    def cases(self, experiment_id: str) -> Iterator[PinnedCase]:
        """List the cases that an experiment pinned, in order."""
        return self.pages(_under(experiment_id, "cases"))

    def results(
        self, experiment_id: str, *, failed: bool = False, case_id: str | None = None, page_size: int = 500
    ) -> Iterator[Result]:
        """List the results in case order. `failed` keeps those with a failed outcome or a scorer error."""
        return self.pages(_under(experiment_id, "results"), failed=failed, case_id=case_id, limit=page_size)

    def trace(self, experiment_id: str, case_id: str, trial: int = 0) -> Trace:
        pooled = self.pooled_trace(experiment_id, case_id, trial)
        return {
            "trace_id": pooled["trace_id"],
            "spans": list(map(Pool(pooled.get("pool", {})).whole, pooled["spans"])),
        }

    def pooled_trace(self, experiment_id: str, case_id: str, trial: int = 0) -> Trace:
        path = _under(experiment_id, "trace")
        return cast(Trace, self.call("GET", path, case_id=case_id, trial=trial, pooled=True))

    def status(self) -> FleetStatus:
        return cast(FleetStatus, self.call("GET", "status", fits=_having("workers")))

    # Transport

    def request(
        self,
        method: str,
        path: str,
        content: bytes | None = None,
        params: Mapping[str, Any] | None = None,
        timeout_s: float = _TIMEOUT_S,
        content_type: str = "application/json",
    ) -> httpx.Response:
        """Send a request that is safe to repeat."""
        request = self._request(method, path, content, params or {}, content_type)
        return self._send(request, timeout_s, lambda response: response)

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        timeout_s: float = _TIMEOUT_S,
        fits: Callable[[Any], bool] = lambda answer: True,
        **params: Any,
    ) -> Any:
        """Send JSON or a sync, and return the JSON answer. `fits` tells the registry's answer from a proxy's."""

        def read(response: httpx.Response) -> Any:
            with suppress(ValueError):
                if fits(answer := json.loads(response.content)):
                    return answer
            raise self._link.foreign(response.status_code)

        kind = sync_body.MEDIA_TYPE if isinstance(body, bytes) else "application/json"
        content = body if isinstance(body, bytes | None) else to_json(body).encode()
        return self._send(self._request(method, f"/fleet/v1/{path}", content, params, kind), timeout_s, read)

    def _request(
        self,
        method: str,
        path: str,
        content: bytes | None,
        params: Mapping[str, Any],
        content_type: str = "application/json",
    ) -> Request:
        headers = {"Content-Type": content_type, "X-Atlan-Workspace-Id": self.workspace_id}
        given = {key: value for key, value in params.items() if value is not None}
        return Request(method, path, content, given, headers)

    def _send(self, request: Request, timeout_s: float, read: Callable[[httpx.Response], Answer]) -> Answer:
        wait = Wait(timeout_s, len(request.content or b""), self._prompt)
        started = time.monotonic()

        def again(error: BaseException) -> bool:
            return isinstance(error, RegistryError) and self.retry(error, time.monotonic() - started)

        backoff = tenacity.wait_random_exponential(multiplier=0.1, max=1)
        retrying = tenacity.Retrying(retry=tenacity.retry_if_exception(again), wait=backoff)
        return retrying(lambda: read(self._link.send(request, wait)))

    def pages(self, path: str, **params: Any) -> Iterator[Any]:
        cursor = None
        while True:
            page = self.call("GET", path, fits=_having("items"), cursor=cursor, **params)
            yield from page["items"]
            if (cursor := page["next_cursor"]) is None:
                return


def _under(experiment_id: str, path: str) -> str:
    return f"experiments/{quote(experiment_id, safe='')}/{path}"
