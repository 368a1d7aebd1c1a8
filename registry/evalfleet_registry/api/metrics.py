"""Prometheus metrics. Each is read from the store when scraped, so every registry process gives the same."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, get_args

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge

from evalfleet_core.model.experiments import ProviderWait
from evalfleet_core.model.scalars import Outcome
from evalfleet_core.model.status import ExperimentStatus, FleetStatus
from evalfleet_registry.http.dependencies import Store
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import status

router = APIRouter(tags=["fleet"])

_LABELS = ["workspace_id", "experiment_id", "name"]
_PER_EXPERIMENT: dict[str, tuple[str, Callable[[ExperimentStatus], float | None]]] = {
    "trials": ("Trials in all.", lambda one: one["progress"]["total"]),
    "trials_done": ("Trials with a result.", lambda one: one["progress"]["done"]),
    "trials_running": ("Trials that hold a lease.", lambda one: one["running"]),
    "errors": ("Trials that failed, or that have a scorer's error.", lambda one: one["errors"]),
    "paused": ("1 while it is paused.", lambda one: one["paused"] is not None),
    "waiting_for_provider": (
        "1 while its trials wait for a provider.",
        lambda one: _provider(one) is not None,
    ),
    "provider_requests_per_minute": (
        "The rate that it is held to; absent when there is none.",
        lambda one: wait["requests_per_min"] if (wait := _provider(one)) else None,
    ),
    "provider_tokens_per_minute": (
        "The same, in tokens.",
        lambda one: wait["tokens_per_min"] if (wait := _provider(one)) else None,
    ),
    "time_left_seconds": ("At the recent pace; absent when unknown.", lambda one: one["time_left_s"]),
}


@router.get("/metrics", response_class=Response)
def metrics(store: Store) -> Response:
    """Measure the whole fleet, and every running experiment of every workspace."""
    with store.read() as conn:
        fleet = status.read(conn)
        scrape = _Scrape(fleet, _slots_wanted(conn, fleet))
    return Response(generate_latest(scrape), media_type=CONTENT_TYPE_LATEST)


def _provider(one: ExperimentStatus) -> ProviderWait | None:
    return one["stall"].get("provider") if one["stall"] else None


def _slots_wanted(conn: Connection, fleet: FleetStatus) -> int:
    wanted = 0
    for one in fleet["experiments"]:
        if one["driver"] == "fleet" and one["paused"] is None:
            # With no trial left, its finalizer still needs a worker.
            # More slots would only wait for the same provider.
            unfinished = max(1, one["running"] + (0 if _provider(one) else one["waiting"]))
            wanted += min(unfinished, experiments.get(conn, one["experiment_id"]).concurrency or unfinished)
    return wanted


class _Scrape(NamedTuple):
    """A Prometheus collector of one reading of the fleet."""

    fleet: FleetStatus
    slots_wanted: int

    def collect(self) -> Iterator[Metric]:
        fleet = self.fleet
        pool = [worker for worker in fleet["workers"] if worker["standing"]]
        for name, meaning, total in (
            ("orchestrators", "Live orchestrators.", fleet["orchestrators"]),
            ("workers", "Live standing workers.", len(pool)),
            ("slots", "Their slots.", sum(max(one["slots"], one["slots_in_use"]) for one in pool)),
            ("slots_in_use", "Their slots that run a trial.", sum(one["slots_in_use"] for one in pool)),
            ("slots_wanted", "The slots that the fleet's experiments could fill now.", self.slots_wanted),
            ("trials_waiting", "The fleet's trials yet to start, unless paused.", fleet["waiting"]),
            ("trials_queued", "Trials sent to the broker and not claimed yet.", fleet["queued"]),
            ("trials_per_second", "Recent throughput.", fleet["trials_per_s"]),
        ):
            yield Gauge(f"evalfleet_{name}", meaning, total)

        running = fleet["experiments"]
        labelled = [([one["workspace_id"], one["experiment_id"], one["name"]], one) for one in running]
        for name, (meaning, read) in _PER_EXPERIMENT.items():
            gauge = Gauge(f"evalfleet_experiment_{name}", meaning, labels=_LABELS)
            for labels, one in labelled:
                if (value := read(one)) is not None:
                    gauge.add_metric(labels, value)
            yield gauge

        meaning = "1 while it lacks something that it needs, which `kind` names."
        stalled = Gauge("evalfleet_experiment_stalled", meaning, labels=[*_LABELS, "kind"])
        for labels, one in labelled:
            if stall := one["stall"]:
                stalled.add_metric([*labels, stall["kind"]], 1)
        yield stalled

        results = Gauge("evalfleet_experiment_results", "Results by outcome.", labels=[*_LABELS, "outcome"])
        for labels, one in labelled:
            for outcome in get_args(Outcome):
                results.add_metric([*labels, outcome], one["outcomes"].get(outcome, 0))
        yield results
