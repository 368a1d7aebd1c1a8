"""A provider's state, which all who call it share, and the one step that updates it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from evalfleet_core.quotas.exchange import NEVER, UNITS, News, Refusal, Standing, Unit
from evalfleet_core.quotas.pace import Pace

FORGET_AFTER_S = 600
"""A state that nobody has asked about for so long is dropped."""
SLICE_S = 0.25
RECENT_S = 66
"""A little more than the longest window that a quota is expected to have."""
_ENOUGH_REQUESTS = 4
_FREE_AFTER_S = 120
_BATCH_S = 0.25
"""How much of the rate one answer hands out, so that processes take turns."""
_AHEAD_S = 2.0
_CATCH_UP_S = 0.1
_CEILING_SLACK = 1.02
_DOWN_AFTER_FAILURES = 3
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 4.0
_LONGEST_RETRY_AFTER_S = 3600
_PROBE_S = 0.5
"""How long a refusal may take to come back."""
_LONG_STOP_S = 3.0


@dataclass
class State:
    """Times are on the keeper's clock."""

    paces: dict[Unit, Pace] = field(default_factory=dict)
    ceilings_booked_until: dict[Unit, float] = field(default_factory=dict)
    accepted: list[list[float]] = field(default_factory=list)
    """For each recent slice of time: its start, and the requests and tokens sent in it and not refused."""
    refused_at: float = NEVER
    turns: int = 0
    first_turn: int = 0
    """The first turn since the last refusal. The refusal of an earlier one says nothing new."""
    long_stop_at: float = NEVER
    is_stopped: bool = False
    """Whether the quota refuses everything."""
    stopped_since: float = NEVER
    probe_turn: int = -1
    probe_at: float = NEVER
    """Nothing is sent before this time."""
    probing: bool = False
    new_failures: int = 0
    failing_since: float | None = None
    error: str = ""
    answered: bool = False
    succeeded_at: float = NEVER
    success_sent_at: float = NEVER
    asked_at: float = NEVER

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "State":
        state = cls(**stored)
        state.paces = {unit: Pace(**own) for unit, own in stored.get("paces", {}).items()}
        return state

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def is_down(self) -> bool:
        return self.new_failures >= _DOWN_AFTER_FAILURES

    def is_stale(self, now: float) -> bool:
        """Say whether it is too old to go by, or lies ahead of a clock that has stepped back."""
        return not -1 < now - self.asked_at < FORGET_AFTER_S

    def exchange(self, news: News, now: float) -> Standing:
        shift = now - news.now
        self.asked_at = now
        self._count(news, shift, now)
        self.note_success(news.success_sent_at + shift, news.succeeded_at + shift)
        self._note_failures(news, shift)
        for refusal in news.refusals:
            self._note_refusal(refusal, now)
        booked_until = max((pace.booked_until for pace in self.paces.values()), default=NEVER)
        if now - self.refused_at > _FREE_AFTER_S and booked_until < now:
            self.paces.clear()
        delays_s, ask_again_s = self._grant(news, now)
        return Standing(
            delays_s,
            self.turns - len(delays_s),
            ask_again_s,
            is_paced=bool(self.paces) or self.is_down or self.probe_at > now,
            is_down=self.is_down or self.is_stopped,
            has_new_failures=self.new_failures > 0,
            failing_s=0 if self.failing_since is None else now - self.failing_since,
            error=self.error,
            answered=self.answered,
            succeeded_at=self.succeeded_at - shift,
            success_sent_at=self.success_sent_at - shift,
        )

    def note_success(self, sent_at: float, at: float) -> None:
        self.success_sent_at = max(self.success_sent_at, sent_at)
        if at > max(self.succeeded_at, NEVER / 2):
            self.succeeded_at, self.answered = at, True
            if self.failing_since is not None and at >= self.failing_since:
                self.probe_at = NEVER if self.is_down else self.probe_at
                self.failing_since, self.new_failures = None, 0

    def _count(self, news: News, shift: float, now: float) -> None:
        slices = {start: [start, requests, tokens] for start, requests, tokens in self.accepted}
        for at, requests, tokens in news.sent:
            start = (at + shift) // SLICE_S * SLICE_S
            own = slices.setdefault(start, [start, 0, 0])
            own[1] += requests
            own[2] += round(tokens)
        self.accepted = [own for start, own in slices.items() if start > now - RECENT_S]
        if pace := self.paces.get("tokens"):
            pace.booked_until += news.extra_tokens / pace.per_s
        if per_s := news.ceilings_per_s.get("tokens"):
            booked_until = self.ceilings_booked_until.get("tokens", now)
            self.ceilings_booked_until["tokens"] = booked_until + news.extra_tokens / per_s

    def _note_failures(self, news: News, shift: float) -> None:
        self.answered |= news.answered
        self.error = news.error or self.error
        if self.failing_since is None and news.failed_at + shift > max(self.succeeded_at, NEVER / 2):
            self.failing_since = news.failed_at + shift
        self.new_failures += sum(sent_at + shift > self.succeeded_at for sent_at in news.new_failures)

    def _note_refusal(self, refusal: Refusal, now: float) -> None:
        unit, pace = refusal.unit, self.paces.get(refusal.unit)
        last_second_per_s = self._accepted(unit, now - 1 - SLICE_S)
        if pace is None:
            guess_per_s = max(last_second_per_s, self._accepted_per_s(unit, now))
            self.paces[unit] = Pace(refusal.hinted_per_s or guess_per_s or self._amount_each(unit))
            self.paces[unit].searching = not (refusal.hinted_per_s or guess_per_s)
            self._stop(now, now, refusal.retry_after_s)
        elif refusal.turn is None:  # Its process is new here, and has just told what it had been sending.
            if not refusal.hinted_per_s and self.first_turn == 0:
                pace.per_s = max(pace.per_s, last_second_per_s)
            return
        elif refusal.turn < self.first_turn:
            return
        elif refusal.turn == self.first_turn:
            if not (was_probe := refusal.turn == self.probe_turn):
                pace.cut(None)
            since = self.stopped_since if was_probe else now
            self._stop(now, since, refusal.retry_after_s - 1)  # Providers round it up to a whole second.
        else:
            # Under a long window, a second's count says nothing. Nor does a count of two or three.
            span_s = max(1, _ENOUGH_REQUESTS * self._amount_each(unit) / pace.per_s)
            is_telling = now - self.long_stop_at > RECENT_S
            pace.cut(self._accepted(unit, now - span_s - SLICE_S) / span_s if is_telling else None)
        self.refused_at, self.first_turn = now, self.turns

    def _stop(self, now: float, since: float, asked_s: float) -> None:
        """Send nothing for a while, and then one request by itself."""
        self.is_stopped, self.stopped_since, self.probe_turn = True, since, self.turns
        wait_s = max(_backoff_s(now - since), min(asked_s, _LONGEST_RETRY_AFTER_S))
        self.probe_at, self.probing = now + wait_s, True

    def _go_on(self, now: float, stopped_s: float) -> None:
        """End a stop. A long one shows a window that a burst used up, and the average with it is the rate."""
        if stopped_s > _LONG_STOP_S:
            self.long_stop_at, is_known = now, self._accepted("requests", NEVER) >= _ENOUGH_REQUESTS
            for unit, pace in self.paces.items():
                per_s = self._accepted_per_s(unit, now) if is_known else self._amount_each(unit)
                pace.restart(per_s, searching=not is_known)
        self.is_stopped = False

    def _accepted(self, unit: Unit, since: float) -> float:
        return max(0, sum(own[1 + UNITS.index(unit)] for own in self.accepted if own[0] >= since))

    def _accepted_per_s(self, unit: Unit, now: float) -> float:
        first = min((own[0] for own in self.accepted), default=now)
        return self._accepted(unit, first) / max(1, now - first)

    def _amount_each(self, unit: Unit) -> float:
        return max(1, self._accepted(unit, NEVER) / max(1, self._accepted("requests", NEVER)))

    def _grant(self, news: News, now: float) -> tuple[list[float], float]:
        """Book the first of the wanted requests. Return their delays, and when to ask for more."""
        if not news.wanted:
            return [], 0
        if now < self.probe_at:
            return [], self.probe_at - now
        if self.is_stopped and not (self.probing or self.is_down):
            self._go_on(now, now - self.stopped_since)
        is_probe = self.probing or self.is_down
        delays_s: list[float] = []
        for tokens in news.wanted[: 1 if is_probe else None]:
            at = self._free_at(news, now)
            if at > (now + delays_s[0] + _BATCH_S if delays_s else now + _AHEAD_S):
                break
            self._book(news, {"requests": 1, "tokens": tokens}, at)
            delays_s.append(max(0, at - now))
        self.turns += len(delays_s)
        if is_probe and delays_s:
            gap_s = _backoff_s(now - (self.failing_since or now)) if self.is_down else _PROBE_S
            self.probe_at, self.probing = now + delays_s[0] + gap_s, False
        return delays_s, 0 if delays_s else self._free_at(news, now) - now - _AHEAD_S

    def _free_at(self, news: News, now: float) -> float:
        ceilings = (max(now, self.ceilings_booked_until.get(unit, now)) for unit in news.ceilings_per_s)
        return max(now - _CATCH_UP_S, *(pace.booked_until for pace in self.paces.values()), *ceilings, NEVER)

    def _book(self, news: News, amounts: dict[Unit, float], at: float) -> None:
        for unit, pace in self.paces.items():
            pace.book(at, amounts[unit], had_to_wait=pace.booked_until >= at)
        for unit, per_s in news.ceilings_per_s.items():
            self.ceilings_booked_until[unit] = at + amounts[unit] / per_s * _CEILING_SLACK


def _backoff_s(failing_s: float) -> float:
    """Space probes by a quarter of the time that the trouble has lasted, so that little is lost after its end."""
    return min(_LONGEST_BACKOFF_S, max(_FIRST_BACKOFF_S, failing_s / 4))
