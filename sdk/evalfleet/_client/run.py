"""An experiment while an outside harness runs it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from evalfleet._client import uploads
from evalfleet._client.link import Link
from evalfleet._client.report import Report, Results
from evalfleet._declare.case import Case
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import DIGEST_KEY
from evalfleet_core.secrets.known import hide_variables
from evalfleet_core.secrets.references import resolved_config

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from evalfleet._client.tracing import Recorder

_SUMMARY_TIMEOUT_S = 600


class Run:
    """An experiment that an outside harness is running. Threads and tasks may share it.

    `start_experiment` and `Client.open_experiment` return one. Wherever a `case`
    is asked for, give a `Case` or its id.
    """

    def __init__(self, link: Link, opened: Mapping[str, Any], tracer_provider: TracerProvider | None) -> None:
        self.experiment_id: str = opened["experiment_id"]
        self._link = link
        self._opened = opened
        self._provider = tracer_provider
        self._lock = threading.Lock()
        self._recorder: Recorder | None = None
        self._ended = False
        self._traced: dict[str, dict[str, Any]] = {}
        """The trace and the duration of each case that has no result yet."""

    def __repr__(self) -> str:
        return f"Run({self.experiment_id!r})"

    def cases(self) -> Iterator[Case]:
        """Yield the dataset's cases as they stood when the experiment started. A case's id is its record's."""
        from evalfleet_core.client.datasets import Datasets

        if self._opened["dataset_id"] is None:
            raise InputError(f"{self.experiment_id} has no dataset. Start it with dataset=NAME.")
        datasets, config = Datasets(self._link.registry), resolved_config(self._opened["config"])
        for record in datasets.records(self._opened["dataset_id"], self._opened["dataset_revision"]):
            if record["case"] is None:
                raise InputError(f"The input of record {record['alias']!r} lacks the dataset's input key.")
            yield Case(**record["case"], id=record["record_id"], config=config)

    @contextmanager
    def trace(self, case: Case | str | int | None = None) -> Iterator[None]:
        """Stamp the experiment on every span that starts in the block, and store them all before it ends.

        With a case, they make one trace under a new root span, and the case's result will name that trace.
        """
        hide_variables(os.environ)
        case_id = None if case is None else uploads.case_id_of(case)
        recorder, started = self._tracing(), time.perf_counter()
        with recorder.recording(case_id) as trace_id:
            if case_id is None:
                yield
                return
            self._traced[case_id] = traced = {"trace_id": trace_id, "started": started}
            try:
                yield
            finally:
                traced["ended"] = time.perf_counter()

    def add_result(
        self,
        case: Case | str | int,
        *,
        output: Any = None,
        scores: Mapping[str, float | None] | None = None,
        error: BaseException | str | None = None,
        input: Any = None,
        expected: Any = None,
        duration_s: float | None = None,
        trace_id: str | None = None,
    ) -> None:
        """Store a case's one result. A second is a `RegistryError` with status 409.

        A score is a bool, a number in [0, 1], or None to abstain. `input` and `expected` default to those of a
        `Case`, and `duration_s` and `trace_id` to those of the case's last `trace` block.
        """
        values = {"input": input, "expected": expected, "output": output, "scores": scores, "error": error}
        self.add_results([{"case": case, **values, "duration_s": duration_s, "trace_id": trace_id}])

    def add_results(self, results: Iterable[Mapping[str, Any]]) -> None:
        """Store any number of results, each a dict of `add_result`'s arguments.

        One that the registry refuses does not hold up the others: the error comes last, and names the cases.
        """
        if self._recorder:
            self._recorder.flush()
        hide_variables(os.environ)
        bodies = map(self._body, results)
        uploads.upload(
            self._link.registry, self.experiment_id, bodies, lambda id_: self._traced.pop(id_, None)
        )

    def finalize(self) -> Report:
        """Complete the experiment, after which it cannot change. The registry derives the summary."""
        from evalfleet_core.analysis.summary import summary_of

        if self._recorder:
            self._recorder.flush()
        self._end("completed")
        experiment = self._link.registry.experiment(self.experiment_id)
        results = Results(
            partial(_read_results, self._link, self.experiment_id), experiment["progress"]["done"]
        )
        return Report(self.experiment_id, summary_of(experiment), results, experiment)

    def fail(self) -> None:
        """End the experiment without a verdict. Its results and traces stay."""
        try:
            if self._recorder:
                self._recorder.flush()
        finally:
            self._end("failed")

    def _tracing(self) -> Recorder:
        from evalfleet._client.tracing import Recorder

        with self._lock:
            if self._ended:
                raise InputError(f"{self.experiment_id} has ended, and takes no more spans.")
            if self._recorder is None:
                digest = self._opened["config"].get(DIGEST_KEY)
                self._recorder = Recorder(self._link, self.experiment_id, digest, self._provider)
            return self._recorder

    def _body(self, result: Mapping[str, Any]) -> dict[str, Any]:
        body = uploads.body_of(result)
        if traced := self._traced.get(body["case_id"]):
            elapsed_s = traced.get("ended", time.perf_counter()) - traced["started"]
            body = {"trace_id": traced["trace_id"], "duration_ms": round(elapsed_s * 1000)} | body
        if self._opened["dataset_id"] and body["case_id"].startswith("dataset_record_"):
            body["dataset_record_id"] = body["case_id"]
        return body

    def _end(self, status: Literal["completed", "failed"]) -> None:
        registry, patch = self._link.registry, to_json({"experiment_status": status}).encode()
        path = f"/eval/v1/experiments/{self.experiment_id}"
        try:
            registry.request("PATCH", path, patch, timeout_s=_SUMMARY_TIMEOUT_S)
        except RegistryError as error:
            if (
                error.status != 409
                or registry.experiment(self.experiment_id, summary=False)["status"] != status
            ):
                raise
        self._ended = True
        if self._recorder:
            self._recorder.close()


def _read_results(link: Link, experiment_id: str) -> Iterator[Any]:
    yield from link.registry.results(experiment_id)
