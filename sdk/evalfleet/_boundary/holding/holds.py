"""What providers have done to a trial, through all its tries."""

import functools
import hashlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs

from evalfleet._boundary.holding.gate import Ask, Gate
from evalfleet._boundary.holding.patience import Record, Spoiled
from evalfleet._boundary.request import Request
from evalfleet._boundary.rules.models import model_of
from evalfleet._declare.quotas import Quotas, ceilings_per_s
from evalfleet_core.quotas.exchange import Provider

if TYPE_CHECKING:
    from evalfleet._boundary.holding.sending import Sending
    from evalfleet_core.model.results import ProviderFigures

MAX_RERUNS = 10
NOTICEABLE_S = 0.1
"""A shorter wait is not why an agent gave a request up."""
_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_SIGNED = re.compile(r"Credential=([^/]+)")
_MAX_NAME_CHARS = 200


class ProviderFailed(BaseException):
    """The error that ends a try which a provider has spoiled. It is no `Exception`, so retry loops let it through."""


class Providers:
    """One eval's terms with its providers, and this process's gates to them."""

    def __init__(self, patience_s: float, quotas: Quotas, ask: Ask) -> None:
        self.patience_s = patience_s
        self.quotas = quotas
        self._ask = ask
        self._gates: dict[Provider, Gate] = {}

    def gate_for(self, request: Request) -> Gate:
        model = (model_of(request) or "")[:_MAX_NAME_CHARS]
        provider = Provider(
            request.location.origin, model, _digest(_key(request.headers, request.location.query))
        )
        if (gate := self._gates.get(provider)) is None:
            gate = self._gates.setdefault(
                provider, Gate(provider, self._ask, ceilings_per_s(self.quotas, model))
            )
        return gate


def _key(headers: Mapping[str, str], query: str) -> str:
    key = next((headers[name] for name in _KEY_HEADERS if name in headers), None)
    if key is None:
        return parse_qs(query).get("key", [""])[0]
    return signed[1] if key.startswith("AWS4") and (signed := _SIGNED.search(key)) else key


@functools.lru_cache(maxsize=64)
def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]


@dataclass(eq=False)
class Try:
    """One call of the agent, or of its scorers."""

    began_at: float = field(default_factory=time.monotonic)
    spoiled: Spoiled | None = None
    unanswered: "set[Sending]" = field(default_factory=set)
    """The requests that the agent has no answer to yet, and those that it has cancelled."""
    answered_by: set[Provider] = field(default_factory=set)
    has_paid: bool = False
    """Whether a provider has worked on any of its requests."""
    waited_s: float = 0
    uncredited_s: float = 0
    """The waits of child processes that its deadline has yet to allow for."""


@dataclass(eq=False)
class Holds:
    """A trial's holds."""

    providers: Providers
    began_at: float = field(default_factory=time.monotonic)
    current: Try = field(default_factory=Try)
    refused: int = 0
    waited_s: float = 0
    carried: dict[Provider, Record] = field(default_factory=dict)
    """The records of requests that spoiled tries, for the next try's requests to go on with."""
    suspected: set[Provider] = field(default_factory=set)
    """The providers for which a try was run again, to see whether its earlier requests still succeed."""
    _paid_reruns: int = 0

    def spoil(self, spoiled: Spoiled, own: Try) -> None:
        if own.spoiled is None or own.spoiled.remedy == "again":
            own.spoiled = spoiled

    def note_replayed(self, request: Request) -> None:
        """Count a recorded reply as its provider's, so that a request which alone keeps failing is looked into."""
        self.current.answered_by.add(self.providers.gate_for(request).provider)

    def note_wait(self, own: Try, waited_s: float, refused: int) -> None:
        own.waited_s += waited_s
        self.waited_s += waited_s
        self.refused += refused

    def hear_from_child(self, kind: str, content: list[Any]) -> None:
        if kind == "spoiled":
            self.current.has_paid = True  # Its records die with it, so only the count of reruns bounds these.
            return self.spoil(Spoiled(*content), self.current)
        waited_s, refused = content
        self.current.uncredited_s += waited_s
        self.note_wait(self.current, waited_s, refused)

    def take_figures(self, earlier: "ProviderFigures | None" = None) -> "ProviderFigures | None":
        """Return the refusals and waits since this was last asked, with any earlier ones."""
        refused, waited_s = self.refused, round(self.waited_s, 3)
        self.refused, self.waited_s = 0, 0
        if earlier:
            refused, waited_s = refused + earlier["refused"], round(waited_s + earlier["waited_s"], 3)
        return {"refused": refused, "waited_s": waited_s} if refused or waited_s else None

    def take_uncredited_s(self) -> float:
        uncredited_s, self.current.uncredited_s = self.current.uncredited_s, 0
        return uncredited_s

    def end_try(self, timed_out: bool) -> Spoiled | None:
        """Say why the try that has just ended must not be scored, if it must not, and begin the next."""
        ended, self.current = self.current, Try()
        for sending in () if timed_out else ended.unanswered.copy():
            if ended.spoiled is None and sending.was_given_up():
                ended.spoiled = Spoiled(
                    "again", f"It gave up on a request that was held for {sending.provider}."
                )
                if sending.record:
                    self.carried[sending.provider] = sending.record
        ended.unanswered.clear()
        if (spoiled := ended.spoiled) is None or spoiled.remedy != "again":
            self._paid_reruns = 0
            return spoiled
        self._paid_reruns += ended.has_paid
        if self._paid_reruns <= MAX_RERUNS:
            return spoiled
        self._paid_reruns = 0
        return Spoiled("lost", f"Its provider spoiled {MAX_RERUNS + 1} tries in a row. {spoiled.reason}")
