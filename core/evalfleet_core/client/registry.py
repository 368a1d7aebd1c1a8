"""The client of the registry's `/fleet/v1` routes. Every one of them is safe to repeat."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, cast
from urllib.parse import quote

import httpx
import tenacity

from evalfleet_core.base.errors import RegistryError, RegistryUnavailable
from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import CaseBatch, Dispatch, Experiment, Failure, NewExperiment, Takeover
from evalfleet_core.model.results import Result, Span, Trace
from evalfleet_core.model.status import FleetStatus
from evalfleet_core.model.working import HEARTBEAT_S, Ending, Heartbeat, Receipt, Renewal, Sync, Synced

_TIMEOUT_S = 30.0
_SUMMARY_TIMEOUT_S = 600.0
"""Deriving a summary reads every result."""


class Registry:
    """One connection pool, which threads may share.

    A request is retried for `patience_s` while the registry is away, then raises `RegistryUnavailable`.
    `on_outage` hears of each failed try.
    """

    def __init__(self, url: str, api_key: str | None = None, workspace_id: str = DEFAULT_WORKSPACE) -> None:
        target = httpx.URL(url)
        self.url = str(target.copy_with(userinfo=b"")).rstrip("/")
        self.workspace_id = workspace_id
        self.patience_s = 3.0
        self._access = url, api_key
        self.on_outage: Callable[[RegistryUnavailable], None] = lambda error: None
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            # Loading the certificate store is most of a new client's cost, and plain HTTP has no use for it.
            verify=target.scheme == "https",
            trust_env=target.scheme == "https" or target.host not in ("127.0.0.1", "localhost", "::1"),
        )

    def using(
        self,
        *,
        workspace_id: str | None = None,
        patience_s: float | None = None,
        on_outage: Callable[[RegistryUnavailable], None] | None = None,
    ) -> Self:
        """A client with other settings on the same connections."""
        other = copy.copy(self)
        other.workspace_id = workspace_id or self.workspace_id
        other.patience_s = self.patience_s if patience_s is None else patience_s
        other.on_outage = on_outage or self.on_outage
        return other

    def with_own_connections(self) -> Self:
        return type(self)(*self._access, self.workspace_id).using(patience_s=self.patience_s)

    def close(self) -> None:
        self._http.close()

    # Starting

    def put_snapshot(self, digest: str, archive: bytes) -> None:
        self.request("PUT", f"/fleet/v1/snapshots/{digest}", archive)

    def create_experiment(self, new: NewExperiment) -> None:
        self.call("POST", "experiments", new)

    def add_cases(self, experiment_id: str, batch: CaseBatch) -> None:
        self.call("POST", _under(experiment_id, "cases"), batch)

    def seal(self, experiment_id: str, case_count: int) -> Experiment:
        """Declare that every case is stored, which lets the experiment be dispatched."""
        return cast(Experiment, self.call("POST", _under(experiment_id, "seal"), case_count=case_count))

    # Driving

    def dispatch(self, experiment_id: str, driver_id: str, wait_s: float = 0) -> Dispatch:
        """Take the trials that are due, waiting up to `wait_s` for a worker to make room."""
        path = _under(experiment_id, "dispatch")
        return cast(Dispatch, self.call("POST", path, driver_id=driver_id, wait_s=wait_s))

    def pause(self, experiment_id: str, reason: str) -> Experiment:
        return cast(Experiment, self.call("POST", _under(experiment_id, "pause"), reason=reason))

    def resume(self, experiment_id: str, takeover: Takeover) -> Experiment:
        return cast(Experiment, self.call("POST", _under(experiment_id, "resume"), takeover))

    def end(self, experiment_id: str, failure: Failure | None) -> Experiment:
        """Complete or fail the experiment. One that has already ended is returned as it is."""
        path, body = _under(experiment_id, "end"), Ending(failure=failure)
        return cast(Experiment, self.call("POST", path, body, timeout_s=_SUMMARY_TIMEOUT_S))

    def fleet_experiments(self) -> list[tuple[str, str]]:
        """The workspace and id of every experiment that the standing fleet should be running."""
        return [(workspace_id, experiment_id) for workspace_id, experiment_id in self.call("GET", "running")]

    # Working

    def snapshot(self, digest: str) -> bytes:
        return self.request("GET", f"/fleet/v1/snapshots/{digest}").content

    def sync(self, sync: Sync) -> Synced:
        return cast(Synced, self.call("POST", "sync", sync))

    def heartbeat(self, beat: Heartbeat) -> Renewal:
        return cast(Renewal, self.call("POST", "heartbeat", beat, timeout_s=2 * HEARTBEAT_S))

    def receipts(self, experiment_id: str, start: int, stop: int) -> list[Receipt]:
        path = _under(experiment_id, "receipts")
        return cast(list[Receipt], self.call("GET", path, start=start, stop=stop))

    def traces(self, experiment_id: str, trace_ids: list[str]) -> dict[str, list[Span]]:
        """Those of the given traces that belong to the experiment."""
        path = _under(experiment_id, "traces/read")
        return cast(dict[str, list[Span]], self.call("POST", path, trace_ids))

    # Reading

    def experiment(self, reference: str, *, summary: bool = True) -> Experiment:
        """Find an experiment by its id, a unique prefix of it, or `latest`."""
        found = self.call("GET", "experiment", timeout_s=_SUMMARY_TIMEOUT_S, ref=reference, summary=summary)
        return cast(Experiment, found)

    def experiments(self, **filters: Any) -> Iterator[Experiment]:
        """Every experiment, newest first."""
        return self.pages("experiments", timeout_s=_SUMMARY_TIMEOUT_S, **filters)

    def results(
        self, experiment_id: str, *, failed: bool = False, case_id: str | None = None, page_size: int = 500
    ) -> Iterator[Result]:
        """Results in case order. `failed` keeps those with a failed outcome or a scorer error."""
        return self.pages(_under(experiment_id, "results"), failed=failed, case_id=case_id, limit=page_size)

    def trace(self, experiment_id: str, case_id: str, trial: int = 0) -> Trace:
        return cast(Trace, self.call("GET", _under(experiment_id, "trace"), case_id=case_id, trial=trial))

    def breakdown(self, experiment_id: str, by: str | None = None) -> dict[str, Any]:
        """Error groups, flaky cases, histograms and slices. With `by`, only that key's slices."""
        path = _under(experiment_id, "breakdown")
        return cast(dict[str, Any], self.call("GET", path, timeout_s=_SUMMARY_TIMEOUT_S, by=by))

    def status(self) -> FleetStatus:
        return cast(FleetStatus, self.call("GET", "status"))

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
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(RegistryUnavailable),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=1),
            stop=tenacity.stop_after_delay(self.patience_s),
            reraise=True,
        )
        return retrying(self._send, method, path, content, params or {}, timeout_s, content_type)

    def _send(
        self,
        method: str,
        path: str,
        content: bytes | None,
        params: Mapping[str, Any],
        timeout_s: float,
        content_type: str,
    ) -> httpx.Response:
        try:
            response = self._http.request(
                method,
                path,
                content=content,
                params={key: value for key, value in params.items() if value is not None},
                headers={"Content-Type": content_type, "X-Atlan-Workspace-Id": self.workspace_id},
                timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 5)),
            )
        except httpx.TransportError as cause:
            error: RegistryError = RegistryUnavailable(f"Cannot reach the registry at {self.url}: {cause}")
        else:
            if response.is_success:
                return response
            error = self._refusal(response)
        if isinstance(error, RegistryUnavailable):
            self.on_outage(error)
        raise error

    def _refusal(self, response: httpx.Response) -> RegistryError:
        status = response.status_code
        kind = RegistryUnavailable if status in (408, 429) or status >= 500 else RegistryError
        if response.headers.get("Content-Type") != "application/problem+json":
            return kind(f"{self.url} answered {status}, and not as an evalfleet registry does.", status)
        problem = response.json()
        return kind(problem["detail"], status, problem["code"])

    def call(
        self, method: str, path: str, body: object = None, timeout_s: float = _TIMEOUT_S, **params: Any
    ) -> Any:
        content = None if body is None else to_json(body).encode()
        response = self.request(method, f"/fleet/v1/{path}", content, params, timeout_s)
        try:
            return json.loads(response.content)
        except ValueError:
            raise RegistryError(f"{self.url} did not answer as an evalfleet registry does.") from None

    def pages(self, path: str, **params: Any) -> Iterator[Any]:
        cursor = None
        while True:
            page = self.call("GET", path, cursor=cursor, **params)
            yield from page["items"]
            if (cursor := page["next_cursor"]) is None:
                return


def _under(experiment_id: str, path: str) -> str:
    return f"experiments/{quote(experiment_id, safe='')}/{path}"
