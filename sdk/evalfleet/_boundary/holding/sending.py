"""One model request, sent until its provider takes it."""

import time
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

from evalfleet._boundary.children import journal
from evalfleet._boundary.client import Client
from evalfleet._boundary.holding import patience
from evalfleet._boundary.holding.gate import Place
from evalfleet._boundary.holding.holds import MAX_RERUNS, NOTICEABLE_S, Holds, ProviderFailed
from evalfleet._boundary.holding.patience import Record, Spoiled
from evalfleet._boundary.holding.streams import Stream, read_ahead
from evalfleet._boundary.incoming import Incoming, Read
from evalfleet._boundary.metering.calls import Call
from evalfleet._boundary.request import Request
from evalfleet._boundary.rules import faults
from evalfleet._boundary.rules.faults import Fault
from evalfleet._runtime.trial import Trial, current_clock, waiting
from evalfleet_core.base.errors import EvalfleetError

_LOOK_EVERY_S = 0.5
_CREDENTIALS_LAST_S = 60
"""Amazon's signatures are good for five minutes, and a token is renewed only shortly before it expires."""
_GIVING_UP = ("CancelledError", "Cancelled", "TimeoutError")
"""How an agent's deadline ends a request under asyncio, trio and aiohttp."""


class Sending:
    """A trial's request to a model. It is also the last `Listener` to the reply that the agent gets."""

    def __init__(self, trial: Trial, holds: Holds, request: Request, client: Client[Any]) -> None:
        self._trial, self._holds, self._try = trial, holds, holds.current
        self._stop_if_spoiled()
        self._client = client
        self._gate = holds.providers.gate_for(request)
        self.provider = self._gate.provider
        self._patience_s = holds.providers.patience_s
        self._is_streamed = _is_streamed(request)
        self._body_bytes = len(request.body)
        self._tokens = self._gate.estimate(self._body_bytes)
        self.record = holds.carried.pop(self.provider, None)
        self._call: Call | None = None
        self._stream: Stream | None = None
        self._turn: int | None = None
        self.sent_at = self._waited_s = 0.0
        self._waiting_since: float | None = None
        self._is_success = self._was_cancelled = self._is_settled = False

    async def open(self, call: Call | None, body: bytes | None) -> Incoming:
        """Return the reply that the agent is to get. This raises `ProviderFailed` if there will be none."""
        self._call = call
        self._try.unanswered.add(self)
        while True:
            if self.record or not self._gate.is_open:
                await self._wait_for_turn()
            self.sent_at = time.monotonic()
            self._gate.note_sent(self.sent_at, self._tokens)
            if not self._patience_s:
                return await self._client.open(body)
            if incoming := await self._send(body):
                return incoming

    def was_given_up(self) -> bool:
        """Say whether a hold may be why the agent has gone on without this request's answer."""
        now = time.monotonic()
        waited_s = self._waited_s + (0 if self._waiting_since is None else now - self._waiting_since)
        if waited_s >= NOTICEABLE_S or (self.record and self.record.fault):
            return True
        # The agent's deadline may be for several requests, and the earlier ones may have used it up.
        return self._was_cancelled and self._try.waited_s >= max(
            NOTICEABLE_S, (now - self._try.began_at) / 10
        )

    def replied(self, status: int, headers: Mapping[str, str]) -> None:
        self._is_success = status < 300
        self._try.has_paid |= self._is_success
        if self._patience_s and (spent := faults.spent_quota(headers)):
            self._gate.note_nearly_spent(*spent)

    def hear(self, chunk: bytes) -> bytes:
        return chunk

    def end(self, error: BaseException | None) -> None:
        self._was_cancelled = type(error).__name__ in _GIVING_UP and not self._is_settled
        if self._was_cancelled:
            self._try.has_paid |= self._waiting_since is None and self.sent_at > 0
            return
        self._try.unanswered.discard(self)
        if self._is_success and not isinstance(error, ProviderFailed):
            self._try.answered_by.add(self.provider)
            tokens = self._call.tokens() if self._call and self._gate.wants_tokens else 0
            self._gate.note_success(self.sent_at, self._body_bytes, self._tokens, tokens)

    async def _send(self, body: bytes | None) -> Incoming | None:
        incoming = None
        try:
            incoming = await self._client.open(body)
            found = await read_ahead(incoming, self._is_streamed)
        except BaseException as error:
            if incoming:
                await incoming.close()
            if (fault := self._fault_of(error)) is None:
                raise
            self._note_failure(fault, answered=incoming is not None)
            if fault.kind == "timeout" and self._is_its_own_failure():
                self._is_settled = True
                raise  # The agent's own deadline is too short for this request.
            return None
        if incoming.status in (401, 403) and self._waited_s > _CREDENTIALS_LAST_S:
            await incoming.close()
            self._try.has_paid = True
            self._stop(
                Spoiled(
                    "again", f"The credentials of a request to {self.provider} expired while it was held."
                )
            )
        if isinstance(found, Fault):
            await incoming.close()
            self._note_failure(found, answered=True)
            return None
        if found:
            self._stream = found
            incoming.watch(self._read_on)
        return incoming

    async def _read_on(self, read: Read) -> bytes:
        """Read more of a stream that the agent has begun to get, and that cannot be taken back."""
        assert self._stream
        try:
            chunk = await read()
        except Exception as error:
            if (fault := self._fault_of(error)) is None:
                raise
        else:
            if (fault := self._stream.hear(chunk)) is None:
                return chunk
        record = self._holds.carried[self.provider] = self._note_failure(fault, answered=True, is_void=False)
        reason = f"A stream from {self.provider} broke ({fault})."
        if record.failures >= MAX_RERUNS and self._gate.standing.is_down:
            self._stop(Spoiled("pause", f"Streams from {self.provider} keep breaking ({fault})."))
        self._stop(Spoiled("again", reason))

    def _fault_of(self, error: BaseException) -> Fault | None:
        if (
            type(error) is TimeoutError and not self._client.is_async
        ):  # A socket's, which `http.client` passes on.
            return Fault("timeout", "TimeoutError")
        return faults.of_error(error)

    def _note_failure(self, fault: Fault, *, answered: bool, is_void: bool = True) -> Record:
        now, gate = time.monotonic(), self._gate
        record = self.record = self.record or Record(self.sent_at)
        record.note_failure(fault, self.sent_at, now, gate.standing, self._patience_s)
        if is_void:
            gate.note_sent(self.sent_at, -self._tokens, -1)
            if clock := current_clock():
                clock.credit(now - self.sent_at)
        self._note_wait(now - self.sent_at if is_void else 0, refused=1)
        if fault.kind not in ("too_large", "credit"):
            gate.note_failure(fault, self.sent_at, self._turn, failures=record.failures, answered=answered)
        return record

    async def _wait_for_turn(self) -> None:
        record = self.record = self.record or Record(time.monotonic())
        self._stop_if_hopeless(record)
        place = Place(self._holds.began_at, self._tokens, record.not_before, record.failures)
        with ExitStack() as stack:
            stack.callback(place.turn.cancel)
            reason = record.fault.label if record.fault else "Waiting for the provider's quota"
            stack.enter_context(self._call.held(reason) if self._call else nullcontext())
            self._waiting_since = time.monotonic()
            self._gate.join(place)
            while not place.turn.done():
                try:
                    with waiting(blocks_thread=not self._client.is_async):
                        await self._sleep(place)
                finally:
                    since, self._waiting_since = self._waiting_since, time.monotonic()
                    self._note_wait(self._waiting_since - since)
                self._stop_if_hopeless(record)
        self._waiting_since = None
        try:
            self._turn = place.turn.result()
        except EvalfleetError as error:
            self._stop(Spoiled("pause", f"Cannot learn the quota of {self.provider}. {error}"))

    async def _sleep(self, place: Place) -> None:
        if self._client.is_async:
            import asyncio

            await asyncio.wait([asyncio.wrap_future(place.turn)], timeout=_LOOK_EVERY_S)
        else:
            wait([place.turn], _LOOK_EVERY_S)

    def _note_wait(self, waited_s: float, refused: int = 0) -> None:
        self._waited_s += waited_s
        self._holds.note_wait(self._try, waited_s, refused)
        if not self._trial.is_here():
            journal.write(self._trial, "held", [waited_s, refused])

    def _is_its_own_failure(self) -> bool:
        assert self.record
        if self.provider in self._holds.suspected & self._try.answered_by and self.record.has_failed_enough:
            return not self._gate.standing.is_down
        return patience.is_its_own_failure(
            self.record, self._gate.standing, time.monotonic(), self._patience_s
        )

    def _stop_if_hopeless(self, record: Record) -> None:
        self._stop_if_spoiled()
        if not self._patience_s:
            return
        provider, standing, fault = self.provider, self._gate.standing, record.fault
        if fault and fault.kind == "too_large":
            self._stop(Spoiled("lost", f"A request is larger than the quota of {provider} ({fault})."))
        if fault and fault.kind != "timeout" and self._is_its_own_failure():
            failed = f"failed {record.failures} times while others succeeded"
            self._stop(Spoiled("lost", f"A request to {provider} {failed} ({fault})."))
        if reason := patience.reason_to_pause(provider, record, standing, time.monotonic(), self._patience_s):
            self._stop(Spoiled("pause", reason))
        is_alone = fault and fault.kind == "failed" and record.has_failed_enough and not standing.is_down
        if is_alone and provider in self._try.answered_by - self._holds.suspected:
            # No other request tells an outage from this request's own trouble. The trial's earlier ones will.
            self._holds.suspected.add(provider)
            self._stop(Spoiled("again", f"A request to {provider} keeps failing ({fault})."))

    def _stop_if_spoiled(self) -> None:
        if self._try.spoiled:
            raise ProviderFailed(self._try.spoiled.reason)

    def _stop(self, spoiled: Spoiled) -> NoReturn:
        self._holds.spoil(spoiled, self._try)
        if not self._trial.is_here():
            journal.write(self._trial, "spoiled", spoiled)
        raise ProviderFailed(spoiled.reason)


def _is_streamed(request: Request) -> bool:
    body = request.json()
    return (isinstance(body, dict) and bool(body.get("stream"))) or "stream" in request.path.lower()
