"""The decisions of scheduling, as pure functions over plain values. `dispatch` and `sync` act on them."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

from evalfleet_core.analysis.causes import cause
from evalfleet_core.model.experiments import Failure, Pause, SentTrial
from evalfleet_core.model.results import Measurements
from evalfleet_core.model.working import BEATS_PER_LEASE, MAX_ATTEMPTS
from evalfleet_core.traces.paid import Paid

MAX_TRIALS_PER_DISPATCH = 2000
EARLY_ABORT_CASES = 20
MAX_FINALIZER_TRIES = 5
DISK_FULL = Pause("The store's disk is full, so results cannot be stored. Make room on it.", "disk_full")
_RESERVE_MB = 16
"""Room for the pause itself, and for the results of the trials that are running."""
_MIN_MARGIN = 128
_MAX_SHARDS = 16
_MIN_SHARD_TRIALS = 100


class Clock(NamedTuple):
    """The store's time. An outage keeps workers from renewing their leases, and must cost them no attempts."""

    now: float
    up_since: float
    lease_s: float

    @property
    def settled(self) -> bool:
        """Whether every live worker has had a whole lease in which to be heard. Until then no lease expires."""
        return self.now - self.up_since >= self.lease_s

    def at(self, moment: float) -> "Clock":
        """Return the clock when the store is next reached. Callers come often, so a long silence is an outage."""
        return Clock(moment, moment if moment - self.now > self.lease_s / 2 else self.up_since, self.lease_s)


class Worker(NamedTuple):
    """A live worker, as of its last heartbeat."""

    id: str
    slots: int
    idle_slots: int
    seen_at: float
    broker_error: str | None = None


class Reported(TypedDict):
    """What a trial's attempts have reported as they ran."""

    paid: Paid
    serials: dict[str, int]
    """The serial of each attempt's last report, by its trace id."""
    parts: int
    """How many rows its recording has."""


class Lease(NamedTuple):
    """A trial from its first dispatch until its result. It is `due`, then `sent` to the broker, then `leased`."""

    number: int
    case_id: str
    trial: int
    state: Literal["due", "sent", "leased", "provisional"] = "due"
    attempt: int = 0
    trace_id: str | None = None
    claimed_at: float | None = None
    reported: Reported | None = None


class Room(NamedTuple):
    """How many more trials an experiment may send."""

    trials: int
    urgent: int
    """How many of them jump the queue, because the experiment has less than its share of the slots."""


def room(*, slots: int, concurrency: int | None, own: int, rivals: int, rivals_out: int) -> Room:
    """Size the window. `own` and `rivals_out` count the trials sent or running, here and in `rivals` others."""
    if not slots:
        return Room(0, 0)
    if rivals:
        # The queue stays short, so that nobody's trials wait behind many of another's.
        urgent = max(0, math.ceil(slots / (rivals + 1)) + 1 - own)
        trials = max(urgent, slots + max(2, slots // 4) - own - rivals_out)
    else:
        urgent, trials = 0, slots + max(_MIN_MARGIN, slots // 2) - own
    if concurrency is not None and concurrency < slots:
        trials = min(trials, concurrency - own)
    return Room(min(max(0, trials), MAX_TRIALS_PER_DISPATCH), urgent)


def to_send_again(due: Sequence[Lease], room: Room, concurrency: int | None) -> list[Lease]:
    """Choose among the due. Those whose worker died go first, even if the window has shrunk by its slots."""
    ordered = sorted(due, key=lambda lease: (-lease.attempt, lease.number))[:MAX_TRIALS_PER_DISPATCH]
    return ordered[: room.trials] + [one for one in ordered[room.trials :] if one.attempt and not concurrency]


def as_sent(chosen: Sequence[Lease], room: Room) -> list[SentTrial]:
    """Mark as urgent the trials that were tried before, and those within the experiment's share."""
    return [
        SentTrial(lease.case_id, lease.trial, lease.attempt > 0 or index < room.urgent)
        for index, lease in enumerate(chosen)
    ]


def answer_claim(lease: Lease, trace_id: str, free_slots: int) -> Lease | None:
    """Return the lease after a claim: `leased` if granted, `due` if turned away, or None if it is ignored."""
    repeated = lease.trace_id == trace_id
    if lease.state != "sent":
        return lease if repeated and lease.state == "leased" else None
    if free_slots <= 0:
        return lease._replace(state="due")
    return lease._replace(state="leased", attempt=lease.attempt + (not repeated), trace_id=trace_id)


def undelivered_before(serving: Sequence[Worker], last_claimed_sent_at: float, lease_s: float) -> float:
    """Return the time before which a task that was sent, and is still unclaimed, is taken for lost.

    The evidence is a worker that has sat idle since, or has claimed a later task. A task that the broker still has
    reaches an idle worker well within a heartbeat and a half, and a mistake costs only a duplicate.
    """
    evidence = max([last_claimed_sent_at, *(worker.seen_at for worker in serving if worker.idle_slots)])
    return evidence - 1.5 * lease_s / BEATS_PER_LEASE


def is_lost(expired: Lease) -> bool:
    """Say whether a trial whose lease has expired gets the outcome `lost`, and no further attempt."""
    return expired.attempt >= MAX_ATTEMPTS


def finalizer_shards(
    total: int, done: int, workers: int, expires_at: float, now: float
) -> list[tuple[int, int]]:
    """Return ranges of trial numbers, one a worker up to a bound, if the finalizer is to be launched.

    The launch is a lease that workers renew while they finalize, so a lost chord is launched again.
    """
    if done < total or not workers or expires_at >= now:
        return []
    size = max(_MIN_SHARD_TRIALS, math.ceil(total / min(workers, _MAX_SHARDS)))
    return [(start, min(start + size, total)) for start in range(0, total, size)]


def finalizer_pause(tries: int, error: str | None) -> Pause | None:
    """Stop launching a finalizer that workers have begun again and again, and never finished."""
    if tries < MAX_FINALIZER_TRIES:
        return None
    cause = error or "Its worker died each time, or its result was lost."
    return Pause(
        f"Every trial has a result, but reading the traces back failed {tries} times. {cause}", "finalizer"
    )


def cost_pause(cost_usd: float, max_cost_usd: float | None, trials_left: int) -> Pause | None:
    """Pause at the cap, unless only finalizing is left."""
    if max_cost_usd is None or cost_usd < max_cost_usd or not trials_left:
        return None
    return Pause(f"The cost has reached --max-cost {max_cost_usd:g}.", "cost_cap")


def disk_pause(folder: str, free_bytes: int) -> Pause | None:
    """Pause before the store's disk is full, since going on would pay for results that cannot be kept."""
    if free_bytes >= _RESERVE_MB << 20:
        return None
    message = f"The store's disk is full: {folder} has under {_RESERVE_MB} MB left. Make room on it."
    return Pause(message, "disk_nearly_full")


def early_abort_trials(per_case: int) -> int:
    """Return how many trials it takes to reach enough distinct cases."""
    return (EARLY_ABORT_CASES - 1) * per_case + 1


def early_abort(first: Sequence[tuple[str, Measurements]], per_case: int) -> Failure | None:
    """Fail an experiment whose first cases all failed in the same way. `first` is their trials, by case id.

    They are the first in order, not the first to finish, because failures finish sooner.
    """
    causes = {cause(measurements) for _, measurements in first}
    if (
        len(first) < early_abort_trials(per_case)
        or len(causes) > 1
        or first[0][1]["outcome"] in ("ok", "lost")
    ):
        return None
    reason = (
        f"The first {EARLY_ABORT_CASES} cases all failed in the same way, so the rest were not run "
        f"(--no-early-abort runs them): {first[0][1]['error']}"
    )
    return {"reason": reason, "case_ids": list(dict.fromkeys(case_id for case_id, _ in first))}
