"""What a worker and the registry tell each other."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from evalfleet_core.model.exclusions import Exclusion, Trouble
from evalfleet_core.model.experiments import Failure, TrialRef
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.scalars import Count, Name, Positive
from evalfleet_core.model.summary import TaskMetrics
from evalfleet_core.traces.paid import Paid

WIRE_VERSION = 3
"""Raised only when a worker of one release can no longer work with a registry of another."""

BEATS_PER_LEASE = 5
MAX_ATTEMPTS = 5
DEFAULT_SLOTS = 16
MAX_ERROR_CHARS = 1000
"""Of a broker's or a finalizer's error, as the registry is told it."""
FLEET_DRIVER_ID = "fleet"
"""Shared by every orchestrator, since any number of them may drive an experiment on the standing fleet."""
ORCHESTRATOR_PREFIX = "orchestrator:"
"""An orchestrator makes itself known by heartbeats without slots, under an id that starts with this."""


class Claim(TrialRef):
    """A claim asks for the lease on a trial."""

    trace_id: Name
    """Chosen by the worker. It names the attempt and its lease, so a claim can be repeated."""


class Earlier(TypedDict):
    """A source experiment's result, for a trial that is only to be scored."""

    marks: Measurements
    evidence: str
    """The `Evidence` as JSON text."""
    spans: str | None
    """As a JSON array of pooled spans, unless the trace was pruned."""
    pool: dict[str, str]
    settled: list[str]
    """The scorers whose scores stand."""
    as_stored: bool


class Grant(TypedDict):
    """A grant answers a claim that won its lease."""

    workspace_id: str
    attempt: int
    case: str
    """The case as it is stored, which `case_body` reads."""
    earlier: NotRequired[Earlier]
    alone: NotRequired[bool]
    """Whether another trial of the case has crashed, so that this one should share no runner."""
    recorded: NotRequired[list[str]]
    """The parts of the recording that the trial's earlier attempts made."""
    reusable: NotRequired[list[str]]
    """Those of the same trial in the experiment that is being reused."""


class Progress(Claim):
    """What an attempt has paid and recorded since its last report."""

    serial: Positive
    """It rises with each of a worker's reports, so that a repeated one is known."""
    paid: Paid
    parts: list[str]


class Commit(Claim):
    """A commit offers an attempt's result and trace."""

    marks: Measurements
    score_owners: dict[str, str]
    """The scorer behind each score that is not named after its scorer."""
    evidence: str
    """The `Evidence` as JSON text."""
    spans: list[tuple[Name, str]]
    """The id and text of each pool entry, and of each pooled `Span` as JSON. The root is last."""
    paid: NotRequired[Paid]
    """What the attempt has paid since its last `Progress`."""
    accounted: NotRequired[Paid]
    """How much of all that the trial's attempts have paid is in this result's usage."""


class Release(Claim):
    """A release hands a trial back, at no cost in attempts."""

    trouble: NotRequired[Trouble]
    """Why the worker cannot run the experiment's trials."""
    provider_away: NotRequired[str]
    """Why the experiment is to pause, until a model's provider is back."""


class Sync(TypedDict):
    """A worker's progress, commits, releases and claims, applied in that order in one transaction."""

    worker_id: Name
    progress: NotRequired[list[Progress]]
    commits: list[Commit]
    releases: list[Release]
    claims: list[Claim]


Fate = Literal["stored", "repeated", "discarded"]


class Synced(TypedDict):
    """The answer to each commit and each claim of a `Sync`, in its order."""

    commits: list[Fate]
    grants: list[Grant | Exclusion | None]


class Heartbeat(TypedDict):
    """A heartbeat says that a worker is alive, and which leases it wants to keep."""

    worker_id: Name
    wire_version: int
    version: Name
    standing: bool
    """False for a worker that serves only the experiment whose `driver_id` is its `worker_id`."""
    slots: Count
    """0 once the worker is leaving."""
    idle_slots: Count
    """The fewest that were idle since the last heartbeat."""
    trace_ids: list[Name]
    finalizing: list[Name]
    broker_error: NotRequired[str | None]
    """Why the worker is getting no tasks from the broker."""


class Renewal(TypedDict):
    """A renewal answers a heartbeat."""

    revoked: list[str]
    """Trace ids of attempts that no longer hold a lease."""
    lease_s: float


class Receipt(TypedDict):
    """What a result declares about its trace, which the finalizer checks."""

    number: int
    case_id: str
    trace_id: str
    span_count: int
    trace_bytes: int
    scores: list[str]
    """The names of the scores that have a value."""


class Ending(TypedDict):
    """A request to end an experiment."""

    failure: Failure | None
    """None to complete the experiment."""
    metrics: NotRequired[TaskMetrics]
