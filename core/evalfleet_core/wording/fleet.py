"""How the fleet's status is put into words, in the terminal and in the viewer alike."""

from typing import NamedTuple

from evalfleet_core.base.figures import duration, safe
from evalfleet_core.model.status import ExperimentStatus, FleetStatus


class Lack(NamedTuple):
    """A process that the standing fleet lacks, and the command that starts it."""

    warning: str
    advice: str
    """Follows the warning directly, and leads up to the command."""
    command: str


class Outlook(NamedTuple):
    """When a running experiment will end, in words, and whether anything is running it."""

    words: str
    stalled: bool


def is_awaited(status: FleetStatus) -> bool:
    """Say whether an experiment depends on the standing fleet."""
    return any(one["driver"] == "fleet" and one["paused"] is None for one in status["experiments"])


def lacks(status: FleetStatus) -> list[Lack]:
    """Return what the standing fleet lacks to finish an experiment unattended."""
    found = []
    if not status["orchestrators"]:
        advice = ", so a detached experiment waits. Start one with"
        found.append(Lack("No orchestrator is running", advice, "orchestrator"))
    if not any(worker["standing"] and worker["slots"] for worker in status["workers"]):
        found.append(Lack("No workers are running.", " Start one with", "worker"))
    return found


def outlook(one: ExperimentStatus) -> Outlook:
    if one["paused"] is not None:
        return Outlook(f"paused: {safe(one['paused'], 80)}", True)
    if not one["workers"]:
        return Outlook("waiting for workers" if one["driver"] == "fleet" else "stopped: resume it", True)
    if one["progress"]["done"] == one["progress"]["total"]:
        return Outlook("verifying traces", False)
    left_s = one["time_left_s"]
    return Outlook("unknown" if left_s is None else f"about {duration(max(left_s, 1))}", False)


def rate(trials_per_s: float) -> str:
    return f"{trials_per_s * 60:,.1f}/min" if 0 < trials_per_s < 1 else f"{trials_per_s:,.1f}/s"
