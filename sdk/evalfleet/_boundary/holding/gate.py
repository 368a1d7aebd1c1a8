"""Where one process's requests to one provider wait for their turns.

Until the provider pushes back, a gate only keeps notes. After that a thread takes them to the registry, and
brings back turns.
"""

import _thread
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from evalfleet._boundary.rules.faults import Fault
from evalfleet_core.quotas.exchange import MAX_WANTED, News, Provider, Refusal, Standing, Unit
from evalfleet_core.quotas.state import RECENT_S, SLICE_S, State

Ask = Callable[[Provider, News], Standing]
"""A function that takes news to the keeper of a provider's state."""

_LONGEST_SILENCE_S, _SHORTEST_SILENCE_S = 1.0, 0.05
_FIRST_TOKENS_PER_BYTE = 0.25
_SAMPLE_EVERY = 16
_LEARNING = 0.2


def in_this_process() -> Ask:
    """Return a keeper for a process that cannot reach the registry."""
    states: dict[Provider, State] = {}
    return lambda provider, news: states.setdefault(provider, State()).exchange(news, time.monotonic())


@dataclass(eq=False)
class Place:
    """A request's place in the queue."""

    trial_began_at: float
    """Older trials go first, so that they end, and so that an agent's own deadline is met if any can be."""
    tokens: float
    not_before: float
    failures: int
    turn: Future[int] = field(default_factory=Future)


class Gate:
    """One process's notes on a provider, and its queue."""

    def __init__(self, provider: Provider, ask: Ask, ceilings_per_s: dict[Unit, float]) -> None:
        self.provider = provider
        self.standing = Standing(is_paced=bool(ceilings_per_s))
        self._ask = ask
        self._ceilings_per_s = ceilings_per_s
        self._news = News()
        self._sent: dict[float, list[float]] = {}
        """The requests and tokens that the news will tell of, by their slice of time."""
        self._tokens_per_byte = _FIRST_TOKENS_PER_BYTE
        self._successes = 0
        self._queue: list[Place] = []
        self._is_serving = self._must_tell = False
        self._changed = threading.Condition()

    @property
    def is_open(self) -> bool:
        """Whether a request may be sent without asking."""
        return not (self.standing.is_paced or self._ceilings_per_s or self._news.refusals)

    @property
    def wants_tokens(self) -> bool:
        """Whether to tell it a reply's tokens. Until a provider pushes back, a sample keeps its estimates true."""
        return not self.is_open or self._successes < _SAMPLE_EVERY or self._successes % _SAMPLE_EVERY == 0

    def estimate(self, body_bytes: int) -> float:
        return body_bytes * self._tokens_per_byte

    def note_sent(self, at: float, tokens: float, requests: float = 1) -> None:
        with self._changed:
            start = at // SLICE_S * SLICE_S
            if (sums := self._sent.get(start)) is None:
                self._sent = {other: own for other, own in self._sent.items() if other > at - RECENT_S}
                sums = self._sent[start] = [0, 0]
            sums[0] += requests
            sums[1] += tokens

    def note_success(self, sent_at: float, body_bytes: int, estimated: float, tokens: int) -> None:
        with self._changed:
            self._successes += 1
            news = self._news
            news.answered, news.succeeded_at = True, time.monotonic()
            news.success_sent_at = max(news.success_sent_at, sent_at)
            if tokens and body_bytes:
                self._tokens_per_byte += _LEARNING * (tokens / body_bytes - self._tokens_per_byte)
                self.note_sent(sent_at, tokens - estimated, 0)
                news.extra_tokens += 0 if self.is_open else tokens - estimated
            if self.standing.failing_s:
                self._tell()

    def note_nearly_spent(self, unit: Unit, hinted_per_s: float | None) -> None:
        with self._changed:
            if self.is_open:
                self._news.refusals.append(Refusal(None, unit, 0, hinted_per_s))
                self._tell()

    def note_failure(
        self, fault: Fault, sent_at: float, turn: int | None, *, failures: int, answered: bool
    ) -> None:
        with self._changed:
            news = self._news
            news.error, news.failed_at = str(fault), time.monotonic()
            news.answered |= answered
            if fault.kind == "quota" and (failures <= 2 or self.standing.is_down):
                # A request that is refused again and again says more of itself than of the quota.
                news.refusals.append(Refusal(turn, fault.unit, fault.retry_after_s, fault.hinted_per_s))
            elif fault.kind != "quota" and failures == 1:
                news.new_failures.append(sent_at)
            self._tell()

    def join(self, place: Place) -> None:
        with self._changed:
            self._queue.append(place)
            if self._is_serving:
                self._changed.notify()
            else:
                self._start()

    def _tell(self) -> None:
        self._must_tell = True
        self._changed.notify()
        if not self._is_serving:
            self._start()

    def _start(self) -> None:
        # A `threading.Thread` would be made part of the trial that happened to start it.
        _thread.start_new_thread(self._serve, ())
        self._is_serving = True

    def _serve(self) -> None:
        while news := self._take_news():
            try:
                self.standing = standing = self._ask(self.provider, news)
            except Exception as error:
                with self._changed:
                    while self._release(error, self._queue):
                        pass
                continue
            with self._changed:
                self._hand_out(standing, news)

    def _take_news(self) -> News | None:
        with self._changed:
            self._queue = [place for place in self._queue if not place.turn.done()]
            if not (self._queue or self._must_tell):
                self._is_serving = False
                return None
            news, self._news, self._must_tell = self._news, News(), False
            news.sent = [
                (start + SLICE_S / 2, requests, tokens) for start, (requests, tokens) in self._sent.items()
            ]
            self._sent = {}
            self.standing.is_paced |= bool(news.refusals)
            news.now, news.ceilings_per_s = time.monotonic(), self._ceilings_per_s
            news.wanted = [place.tokens for place in self._ready()[:MAX_WANTED]]
            news.waiting = len(self._queue)
            news.in_doubt = any(place.failures > 2 for place in self._queue)
            return news

    def _ready(self) -> list[Place]:
        """Return the requests that may go, in order. A provider that is down is probed with the least suspect."""
        now, is_down = time.monotonic(), self.standing.is_down
        ready = (place for place in self._queue if place.not_before <= now and not place.turn.done())
        return sorted(ready, key=lambda place: (place.failures if is_down else 0, place.trial_began_at))

    def _hand_out(self, standing: Standing, asked: News) -> None:
        """Let requests go at their turns, and return when it is time to ask again."""
        start = time.monotonic()
        for index, delay_s in enumerate(standing.delays_s):
            # After a second refusal, the rest of the turns would only be refused too.
            if self._changed.wait_for(
                lambda: len(self._news.refusals) > 1, start + delay_s - time.monotonic()
            ):
                return
            place = self._release(standing.first_turn + index, self._ready())
            self._news.extra_tokens += (place.tokens if place else 0) - asked.wanted[index]
        if standing.delays_s:
            return
        if asked.wanted:
            silence_s = min(_LONGEST_SILENCE_S, max(_SHORTEST_SILENCE_S, standing.ask_again_s))
            self._changed.wait_for(lambda: self._must_tell, silence_s)
        elif self._queue and not self._must_tell:
            soonest = min(place.not_before for place in self._queue)
            self._changed.wait(min(_LONGEST_SILENCE_S, soonest - time.monotonic()))

    def _release(self, turn: int | Exception, places: list[Place]) -> Place | None:
        for place in places.copy():
            self._queue.remove(place)
            if place.turn.set_running_or_notify_cancel():
                place.turn.set_exception(turn) if isinstance(turn, Exception) else place.turn.set_result(turn)
                return place
        return None
