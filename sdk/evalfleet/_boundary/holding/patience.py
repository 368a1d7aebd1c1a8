"""When to stop holding a request, and whose fault it then is. These are functions over plain values."""

import random
from dataclasses import dataclass
from typing import Literal, NamedTuple

from evalfleet._boundary.rules.faults import Fault
from evalfleet_core.base.figures import duration
from evalfleet_core.quotas.exchange import NEVER, Provider, Standing

MAX_FAILURES = 12
MAX_TIMEOUTS = 3
_UNANSWERED_S = 20
"""How long an address gets that has never answered, and a request that finds its provider long since down."""
_DOUBT_S = 120
_ORDER_S = 0.1
"""By how much two processes' events may be misordered."""
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 4.0
# Not the module's own generator, whose sequence an agent may have seeded.
_jitter = random.SystemRandom()


class Spoiled(NamedTuple):
    """Why a try is not scored."""

    remedy: Literal["again", "lost", "pause"]
    reason: str


@dataclass
class Record:
    """What has happened to a request that is held. It outlives a try that gives the request up."""

    held_since: float
    fault: Fault | None = None
    failures: int = 0
    failures_amid_successes: int = 0
    first_sent_at: float = NEVER
    first_failed_at: float = NEVER
    last_failed_at: float = NEVER
    not_before: float = NEVER

    def note_failure(
        self, fault: Fault, sent_at: float, now: float, standing: Standing, patience_s: float
    ) -> None:
        if not self.failures:
            self.first_sent_at, self.first_failed_at = sent_at, now
        elif standing.success_sent_at > self.last_failed_at:
            self.failures_amid_successes += 1
        longest_s = min(_LONGEST_BACKOFF_S, patience_s / (3 * MAX_FAILURES))
        backoff_s = min(longest_s, _FIRST_BACKOFF_S * 2.0 ** min(self.failures, 10)) * _jitter.uniform(0.5, 1)
        self.fault, self.failures, self.last_failed_at = fault, self.failures + 1, now
        self.not_before = now + max(fault.retry_after_s, backoff_s)

    @property
    def has_failed_enough(self) -> bool:
        return self.failures >= (
            MAX_TIMEOUTS if self.fault and self.fault.kind == "timeout" else MAX_FAILURES
        )


def is_its_own_failure(record: Record, standing: Standing, now: float, patience_s: float) -> bool:
    """Say whether a request keeps failing while others succeed.

    At the start of an outage, replies that were under way still arrive. So the firm evidence is the success of a
    request that was sent after this one had failed.
    """
    if not (record.fault and record.has_failed_enough):
        return False
    kind = record.fault.kind
    if record.failures_amid_successes >= MAX_FAILURES - 1:
        return True
    if kind == "quota":
        return False
    if standing.success_sent_at > record.first_failed_at + _ORDER_S:
        return kind == "failed" or not standing.has_new_failures
    if standing.has_new_failures or standing.succeeded_at < record.first_sent_at:
        return False
    return kind != "unavailable" or now - record.first_failed_at >= min(_DOUBT_S, patience_s / 2)


def reason_to_pause(
    provider: Provider, record: Record, standing: Standing, now: float, patience_s: float
) -> str | None:
    fault, held_s = record.fault, now - record.held_since
    if fault and fault.kind == "credit":
        return f"The credit for {provider} is spent ({fault})."
    if not (standing.failing_s and (fault or standing.is_down)) or held_s < min(patience_s, _UNANSWERED_S):
        return None
    if not standing.answered:
        return f"{provider.origin} has never answered ({standing.error}). Check its address."
    if standing.failing_s >= patience_s:
        return f"The provider of {provider} has failed for {duration(standing.failing_s)} ({standing.error})."
    return None
