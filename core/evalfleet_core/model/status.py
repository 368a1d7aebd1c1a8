"""The state of the fleet."""

from typing_extensions import TypedDict

from evalfleet_core.model.exclusions import Exclusion
from evalfleet_core.model.experiments import Progress, Stall, TrialRef
from evalfleet_core.model.scalars import Driver


class WorkerStatus(TypedDict):
    """A live worker."""

    worker_id: str
    version: str
    standing: bool
    slots: int
    slots_in_use: int
    silent_s: float
    """Since its last heartbeat."""


class ExperimentStatus(TypedDict):
    """A running experiment's progress and pace."""

    experiment_id: str
    workspace_id: str
    name: str
    driver: Driver
    paused: str | None
    stall: Stall | None
    progress: Progress
    outcomes: dict[str, int]
    errors: int
    """Trials that did not end `ok`, or that have a scorer's error."""
    workers: int
    """The live workers that may run its trials."""
    excluded_workers: list[Exclusion]
    """Those of them that take none."""
    running: int
    queued: int
    """Trials that were sent to the broker, and that no worker has claimed yet."""
    waiting: int
    """Trials that have no result and are not running, whether queued or not."""
    trials_per_s: float
    time_left_s: float | None
    """None while it is paused or stalled, or has no recent result to judge by."""


class RunningTrial(TrialRef):
    """A trial that holds a lease."""

    attempt: int
    worker_id: str
    running_s: float


class FleetStatus(TypedDict):
    """What `evalfleet status --json` prints. The totals cover every workspace, since all share the workers."""

    lease_s: float
    orchestrators: int
    workers: list[WorkerStatus]
    slots: int
    slots_in_use: int
    queued: int
    waiting: int
    """Of the standing fleet's experiments that are not paused: the work that more workers would speed up."""
    trials_per_s: float
    experiments: list[ExperimentStatus]
    slowest: list[RunningTrial]
