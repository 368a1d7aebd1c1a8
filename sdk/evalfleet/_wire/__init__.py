"""What the registry's `/fleet/v1` routes take and give.

These are plain dicts to every client; the registry validates them at its HTTP edge.
"""

from evalfleet._wire.experiments import (
    CaseBatch,
    Code,
    Dispatch,
    Experiment,
    Failure,
    Gates,
    Git,
    NewExperiment,
    PinnedDataset,
    PinnedScorer,
    Plan,
    Progress,
    ScorerSpec,
    Selection,
    Source,
    Takeover,
    Tally,
    TrialRef,
)
from evalfleet._wire.results import (
    CaseBody,
    Evidence,
    Marks,
    ModelUsage,
    Result,
    ScoreDetail,
    Span,
    ToolCall,
    Trace,
    Usage,
)
from evalfleet._wire.scalars import Amount, Count, Driver, Name, Outcome, Positive, Status
from evalfleet._wire.status import ExperimentStatus, FleetStatus, RunningTrial, WorkerStatus
from evalfleet._wire.working import (
    Claim,
    Commit,
    Earlier,
    Ending,
    Grant,
    Heartbeat,
    Receipt,
    Release,
    Renewal,
    Sync,
    Synced,
)

__all__ = [
    "DEFAULT_SLOTS",
    "FLEET_DRIVER_ID",
    "HEARTBEAT_S",
    "LEASE_S",
    "MAX_ATTEMPTS",
    "ORCHESTRATOR_PREFIX",
    "WIRE_VERSION",
    "Amount",
    "CaseBatch",
    "CaseBody",
    "Claim",
    "Code",
    "Commit",
    "Count",
    "Dispatch",
    "Driver",
    "Earlier",
    "Ending",
    "Evidence",
    "Experiment",
    "ExperimentStatus",
    "Failure",
    "FleetStatus",
    "Gates",
    "Git",
    "Grant",
    "Heartbeat",
    "Marks",
    "ModelUsage",
    "Name",
    "NewExperiment",
    "Outcome",
    "PinnedDataset",
    "PinnedScorer",
    "Plan",
    "Positive",
    "Progress",
    "Receipt",
    "Release",
    "Renewal",
    "Result",
    "RunningTrial",
    "ScoreDetail",
    "ScorerSpec",
    "Selection",
    "Source",
    "Span",
    "Status",
    "Sync",
    "Synced",
    "Takeover",
    "Tally",
    "ToolCall",
    "Trace",
    "TrialRef",
    "Usage",
    "WorkerStatus",
]

WIRE_VERSION = 1
"""Raised only when a worker of one release can no longer work with a registry of another."""

LEASE_S = 10.0
HEARTBEAT_S = 2.0
MAX_ATTEMPTS = 5
DEFAULT_SLOTS = 16
FLEET_DRIVER_ID = "fleet"
"""Shared by every orchestrator, since any number of them may drive an experiment on the standing fleet."""
ORCHESTRATOR_PREFIX = "orchestrator:"
"""An orchestrator makes itself known by heartbeats without slots, under an id that starts with this."""
