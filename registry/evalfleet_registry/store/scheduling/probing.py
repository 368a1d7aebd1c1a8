"""An experiment that is paused for its provider. A standing fleet tries one trial at a time, and goes on by itself."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import lifecycle
from evalfleet_registry.store.scheduling.policy import Lease
from evalfleet_registry.store.suites import rows as suites

_LONGEST_GAP_S = 300
_PROVEN_AFTER_S = 90
"""A trial gives a provider that is still down up well before this."""


class Probe(NamedTuple):
    """The column `experiments.probe`."""

    paused_at: float
    at: float
    """When the next trial is due, or when the one that is out was sent."""
    sent: int = 0
    done_before: int | None = None
    """How many results there were when the trial that is out was sent."""


def pause(conn: Connection, experiment: ExperimentRow, reason: str, now: float, lease_s: float) -> None:
    """Pause, or put off the next probe. The gaps widen, since a probe of a judge pays for the agent first."""
    if experiment.status != "running" or experiment.pause_kind not in (None, "provider"):
        return
    probe = _probe(experiment) or Probe(now, now)
    gap_s = min(_LONGEST_GAP_S, max(lease_s, (now - probe.paused_at) / 4))
    going_on = " The fleet keeps trying, and goes on by itself." if experiment.driver == "fleet" else ""
    lifecycle.pause(conn, experiment, reason + going_on, "provider")
    experiments.change(conn, experiment, probe=probe._replace(at=now + gap_s, done_before=None)._asdict())


def next_probe(
    conn: Connection, experiment: ExperimentRow, out: int, due: Sequence[Lease], now: float
) -> Lease | None:
    """Return the trial to send, if one is due. They take turns, in case the trouble is one case's own."""
    probe = _probe(experiment)
    if (
        probe is None
        or out
        or not due
        or now < probe.at <= now + _LONGEST_GAP_S
        or experiment.driver != "fleet"
    ):
        return None
    sent = probe._replace(at=now, sent=probe.sent + 1, done_before=experiment.done)
    experiments.change(conn, experiment, probe=sent._asdict())
    return sorted(due)[-sent.sent % len(due)]


def lift_if_back(conn: Connection, experiment: ExperimentRow, running: int, now: float) -> bool:
    """Lift the pause once a probe has got through, or once the cost cap forbids more probes."""
    if (probe := _probe(experiment)) is None:
        return False
    is_back = probe.done_before is not None and (
        experiment.done > probe.done_before or (running and now - probe.at > _PROVEN_AFTER_S)
    )
    cap_usd = experiment.max_cost_usd
    if not (is_back or (cap_usd is not None and suites.cost_usd(conn, experiment) >= cap_usd)):
        return False
    experiments.change(conn, experiment, paused=None, pause_kind=None)
    lifecycle.hold_to_max_cost(conn, experiment._replace(paused=None, pause_kind=None))
    return True


def _probe(experiment: ExperimentRow) -> Probe | None:
    return Probe(**experiment.probe) if experiment.probe and experiment.pause_kind == "provider" else None
