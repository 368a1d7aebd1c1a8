"""Sending a worker's progress, commits, releases and claims to the registry, many to a request.

A claim is never sent ahead of an earlier commit. So while the registry is away, or behind, finished results
are held and nothing new is claimed.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from evalfleet_core.base.batches import Item, batched
from evalfleet_core.base.errors import RegistryError, RegistryUnavailable
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.exclusions import Exclusion
from evalfleet_core.model.working import Claim, Commit, Grant, Progress, Release, Sync
from evalfleet_core.traces.paid import Paid

log = logging.getLogger(__name__)

_COMMIT_LINGER_S = 0.02
_CLAIM_LINGER_S = 0.002
_MAX_CLAIM_LINGERS = 4
_REST_PER_REQUEST = 6
_MAX_REST_S = 0.5
"""Progress alone is sent once this many times as long as the last request took has passed, to spare a busy registry."""
_MAX_BATCH_BYTES = 8_000_000
_MAX_BATCH_ITEMS = 500
_REJECTIONS = (400, 413, 422)
_FAULT_PATIENCE_S = 60
"""How long a request may keep causing an internal error before it counts as rejected."""


class Uplink:
    """A thread that sends a worker's requests in order, and holds them while the registry is away.

    `on_settled` hears of every commit's end, with whether it is now the trial's result. `on_rejected` hears
    first of one that the registry will never take.
    """

    def __init__(
        self,
        registry: Registry,
        worker_id: str,
        on_settled: Callable[[Commit, bool], None],
        on_rejected: Callable[[Commit, RegistryError], None],
    ) -> None:
        self._on_rejected = on_rejected
        self._registry = registry.using(retry=self._wait_out)
        self._faulting_since: float | None = None
        self._worker_id = worker_id
        self._on_settled = on_settled
        self._progress: dict[str, Progress] = {}
        self._progress_due_at = 0.0
        self._serials = itertools.count(1)
        self._merging = threading.Lock()
        self._commits: deque[Commit] = deque()
        self._releases: deque[Release] = deque()
        self._claims: deque[Claim] = deque()
        self._unanswered: dict[str, Callable[[Grant | Exclusion | None], None]] = {}
        self._pending = threading.Event()
        self._urgent = threading.Event()
        self._closing = False
        self._given_up = False
        self._thread = threading.Thread(target=self._run, name="evalfleet-uplink", daemon=True)
        self._thread.start()

    def claim(self, claim: Claim, answer: Callable[[Grant | Exclusion | None], None]) -> None:
        """Ask for a lease. `answer` is called once, on another thread."""
        self._unanswered[claim["trace_id"]] = answer
        self._claims.append(claim)
        self._wake(self._pending, self._urgent)

    def report(self, attempt: Claim, paid: Paid, parts: list[str]) -> None:
        """Add to what is yet to be said of an attempt's progress."""
        with self._merging:
            is_first = not self._progress
            if unsent := self._progress.get(attempt["trace_id"]):
                paid, parts = Paid.total([unsent["paid"], paid]), unsent["parts"] + parts
            news: Progress = {**attempt, "serial": next(self._serials), "paid": paid, "parts": parts}
            self._progress[attempt["trace_id"]] = news
        if is_first:
            self._wake(self._pending)

    def commit(self, commit: Commit) -> None:
        with self._merging:
            if unsent := self._progress.pop(commit["trace_id"], None):
                commit["paid"] = unsent["paid"]
        self._commits.append(commit)
        self._wake(self._pending)

    def release(self, release: Release) -> None:
        self._releases.append(release)
        self._wake(self._pending)

    def close(self, timeout_s: float) -> None:
        """Send what is left, if the registry answers in time."""
        self._closing = True
        self._wake(self._pending, self._urgent)
        self._thread.join(timeout_s)
        self._given_up = True
        # A thread that still waited for an answer would keep the process from exiting.
        for trace_id in self._unanswered.copy():
            self._answer(trace_id, None)

    def _answer(self, trace_id: str, grant: Grant | Exclusion | None) -> None:
        if answer := self._unanswered.pop(trace_id, None):
            answer(grant)

    @staticmethod
    def _wake(*events: threading.Event) -> None:
        for event in events:
            if not event.is_set():
                event.set()

    def _run(self) -> None:
        while not self._given_up:
            self._pending.clear()
            if not self._has_work():
                rest_s = self._progress_due_at - time.monotonic() if self._progress else None
                if self._closing and rest_s is None:
                    return
                if not self._closing and (rest_s is None or rest_s > 0):
                    self._pending.wait(rest_s)
                    if not self._has_work():
                        continue
                self._urgent.wait(_COMMIT_LINGER_S)
                self._linger()
            self._urgent.clear()
            began_at = time.monotonic()
            self._send(*self._batch())
            took_s = time.monotonic() - began_at
            self._progress_due_at = began_at + min(_MAX_REST_S, _REST_PER_REQUEST * took_s)

    def _has_work(self) -> bool:
        return bool(self._commits or self._releases or self._claims)

    def _linger(self) -> None:
        """Wait out a burst of claims. A request costs as much as dozens of them, but each is an idle slot."""
        for _ in range(_MAX_CLAIM_LINGERS):
            waiting = len(self._claims)
            time.sleep(_CLAIM_LINGER_S)
            if len(self._claims) <= waiting + 1:
                return

    def _batch(self) -> tuple[list[Progress], list[Commit], list[Release], list[Claim]]:
        # Counted first, so that every commit that came before one of these claims is seen below.
        claims, waiting = min(len(self._claims), _MAX_BATCH_ITEMS), self._commits.copy()
        # Escaping makes a body larger than its texts, and one that a proxy refuses goes in parts, at some cost.
        room = int(min(_MAX_BATCH_BYTES, self._registry.max_body_bytes * 0.75))
        commits = next(batched(waiting, _size, room, _MAX_BATCH_ITEMS), [])
        claims = claims if len(commits) == len(waiting) else 0
        with self._merging:
            room -= sum(map(_size, commits))
            sized = batched(self._progress.values(), lambda one: sum(map(len, one["parts"])), room)
            progress = [self._progress.pop(one["trace_id"]) for one in next(sized, [])]
        return (
            progress,
            _take(self._commits, len(commits)),
            _take(self._releases, len(self._releases)),
            _take(self._claims, claims),
        )

    def _send(
        self, progress: list[Progress], commits: list[Commit], releases: list[Release], claims: list[Claim]
    ) -> None:
        if not (progress or commits or releases or claims):
            return
        sync: Sync = {
            "worker_id": self._worker_id,
            "progress": progress,
            "commits": commits,
            "releases": releases,
            "claims": claims,
        }
        self._faulting_since = None
        try:
            synced = self._registry.sync(sync)
        except RegistryError as error:
            if bool(progress) + len(commits) + bool(releases or claims) > 1 and not self._given_up:
                # One bad result must not take the others with it.
                self._send(progress, [], [], [])
                for commit in commits:
                    self._send([], [commit], [], [])
                self._send([], [], releases, claims)
                return
            log.error("The registry did not take a request: %s", error)
            if commits and not self._given_up:
                self._on_rejected(commits[0], error)
            synced = {"commits": ["discarded"] * len(commits), "grants": [None] * len(claims)}
        for claim, grant in zip(claims, synced["grants"], strict=True):
            self._answer(claim["trace_id"], grant)
        for commit, fate in zip(commits, synced["commits"], strict=True):
            self._on_settled(commit, fate != "discarded")

    def _wait_out(self, error: RegistryError, failing_s: float) -> bool:
        """Send a request again until it is answered, rejected, or has long caused nothing but internal errors."""
        now = time.monotonic()
        self._faulting_since = (self._faulting_since or now) if error.code == "internal_error" else None
        hopeless = self._faulting_since and now - self._faulting_since > _FAULT_PATIENCE_S
        if error.code == "disk_full" and self._closing:
            self._given_up = True
        rejected = error.status in _REJECTIONS and not isinstance(error, RegistryUnavailable)
        return not (rejected or hopeless or self._given_up)


def _size(commit: Commit) -> int:
    return len(commit["evidence"]) + sum(len(body) for _, body in commit["spans"])


def _take(waiting: deque[Item], count: int) -> list[Item]:
    return [waiting.popleft() for _ in range(count)]
