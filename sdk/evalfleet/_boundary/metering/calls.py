"""One model call, from its request to the end of its reply."""

import functools
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from evalfleet._boundary.children import journal
from evalfleet._boundary.holding.holds import ProviderFailed
from evalfleet._boundary.metering import stream_usage
from evalfleet._boundary.metering.answers import Answer
from evalfleet._boundary.metering.prompts import Object, Prompt, prompt_of
from evalfleet._boundary.request import Request
from evalfleet._boundary.rules.models import Endpoint, model_of
from evalfleet._boundary.rules.replies import at
from evalfleet._runtime import guard
from evalfleet._runtime.trial import Trial

BEDROCK, OLLAMA = "aws.bedrock", "ollama"
_APIS = {
    BEDROCK: r"/model/.+/(converse|invoke)[\w-]*$",
    OLLAMA: r"/api/(chat|generate|embed|embeddings)$",
    "anthropic": r"/(messages|complete)$|[rR]awPredict$",
    "gcp.gemini": r":\w+$|/interactions$",
    "cohere": r"/v[12]/(chat|embed)$",
}
PROMPTED = ("chat", "text_completion")
_MAX_HOLDS = 100
_MAX_UNREAD_BYTES = 1_000_000


class Sent(NamedTuple):
    """What a call is known by before its reply. Nothing in it comes from a header or the query."""

    operation: str
    api: str
    """Whose form of request it has, as the GenAI conventions name providers."""
    url: str
    model: str | None
    start_ns: int


class Received(NamedTuple):
    """How a call ended."""

    end_ns: int
    status: int | None
    error: str | None
    """A status or an exception's class. Never the provider's words, which may quote the key."""
    model: str | None
    usage: Object
    terms: dict[str, str]
    cost_usd: float | None
    """The cost as a gateway reports it."""
    messages: list[Object]
    holds: list[tuple[str, int, int]]
    """Each wait for the provider: its reason, its start and its end."""
    was_taken: bool
    """Whether the provider may have taken the request. One that was given up while it was held is no call."""
    replayed: tuple[str, float] | None
    """For a recorded reply, its source and the time that it took then."""


class CallMeter(Protocol):
    """What counts a trial's model calls."""

    def call_started(self, trial: Trial, call: "Call", prompt: Prompt) -> None:
        """Note a call that is about to be sent. This raises `BudgetExceeded` to keep it from being sent."""

    def call_ended(self, call: "Call") -> None:
        """Count a call, now or with others. Reading replies one by one, amid the agent's work, costs twice as much."""

    def tokens_of(self, call: "Call") -> int:
        """Return the input and output tokens of a call that has ended."""

    def call_made_in_child(self, trial: Trial, report: list[Any]) -> None:
        """Count a call from the journal: what was `Sent`, the `Prompt` and what was `Received`, as lists."""


def start(trial: Trial | None, request: Request, endpoint: Endpoint) -> "Call | None":
    """Begin to count a model request, if it is a trial's and is a call. This raises if it is over budget."""
    if trial is None or endpoint.operation is None:
        return None
    url = request.location.origin + request.path
    sent = Sent(endpoint.operation, _api_at(request.path), url, model_of(request), time.time_ns())
    is_prompted = endpoint.operation in PROMPTED
    prompt = prompt_of(request.json() or {}, len(request.body)) if is_prompted else Prompt([], [])
    call = Call(trial, sent, stream_usage.asking_for_usage(request, url))
    if not trial.is_here():
        call.prompt = prompt
    elif trial.meter:
        guard.hear_from_children()  # Their calls count toward the budget.
        trial.meter.call_started(trial, call, prompt)
    return call


@functools.lru_cache(maxsize=256)
def _api_at(path: str) -> str:
    path = unquote(path).rstrip("/")
    return next((api for api, pattern in _APIS.items() if re.search(pattern, path)), "openai")


class Call:
    """A call under way. It hears only the reply that reaches the agent, however often its request is sent."""

    def __init__(self, trial: Trial, sent: Sent, body: bytes | None) -> None:
        self.sent = sent
        self.body = body
        """What to send in place of the agent's body. While it is set, the reply loses bytes on its way."""
        self.prompt: Prompt | None = None
        """In a child process, the prompt, which is reported with the reply."""
        self.span_id: str | None = None
        self.replayed: tuple[str, float] | None = None
        self._trial = trial
        self._status: int | None = None
        self._headers: Mapping[str, str] | None = None
        """Those of a reply that is no error."""
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._answer: Answer | None = None
        self._filter: stream_usage.WithoutUsage | None = None
        self._was_taken_back = False
        self._holds: list[list[Any]] = []
        self._is_held = False
        self._end: tuple[int, str | None, bool] | None = None
        """When it ended, with what class of error, and whether the provider may have taken it."""
        self._received: Received | None = None
        self._reading = threading.Lock()

    def takes_back(self, status: int) -> bool:
        """Say whether the provider may have refused our change, so that the agent's own body must be sent."""
        if self.body is None or status not in (400, 422):
            return False
        self.body, self._was_taken_back = None, True
        return True

    @contextmanager
    def held(self, reason: str) -> Iterator[None]:
        """Note a wait for the provider. Those past the hundredth are shown as one."""
        if len(self._holds) < _MAX_HOLDS:
            self._holds.append([reason, time.time_ns(), None])
        hold = self._holds[-1]
        try:
            hold[2], self._is_held = None, True
            yield
            self._is_held = False
        finally:
            hold[2] = time.time_ns()

    def replied(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        if status >= 300:
            return
        self._headers = headers
        self._filter = stream_usage.WithoutUsage() if self.body else None
        if self._was_taken_back:
            stream_usage.refusers.add(self.sent.url)

    def hear(self, chunk: bytes) -> bytes:
        """Read more of the reply, and return what the agent gets of it. An empty chunk is the reply's end."""
        if chunk and self._headers is not None:
            self._unread.append(chunk)
            self._unread_bytes += len(chunk)
            if self._unread_bytes > _MAX_UNREAD_BYTES:
                with self._reading:
                    self._read_on()
        if self._filter:
            return self._filter.filter(chunk) if chunk else self._filter.rest()
        return chunk

    def end(self, error: BaseException | None) -> None:
        """End the call, unless it has ended. One that is cancelled has not failed, and may yet be billed."""
        was_taken = self._status is not None or not (self._is_held or isinstance(error, ProviderFailed))
        with self._reading:
            if self._end:
                return
            self._end = (
                time.time_ns(),
                type(error).__name__ if isinstance(error, Exception) else None,
                was_taken,
            )
        if self.prompt is not None:
            journal.write(self._trial, "model_call", [self.sent, self.prompt, self.received()])
        elif self._trial.meter and self._trial.is_here():
            self._trial.meter.call_ended(self)

    def tokens(self) -> int:
        """Return the input and output tokens, once it has ended. They are not known in a child process."""
        return self._trial.meter.tokens_of(self) if self._trial.meter and self._trial.is_here() else 0

    def holds(self) -> list[tuple[str, int, int]]:
        return [(reason, since_ns, until_ns or time.time_ns()) for reason, since_ns, until_ns in self._holds]

    def received(self) -> Received:
        """Read the reply of a call that has ended, unless it has been read."""
        assert self._end
        with self._reading:
            self._received = self._received or self._read(*self._end)
            return self._received

    def _read_on(self) -> Answer:
        self._answer = self._answer or Answer(self._headers or {})
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        for chunk in unread:
            self._answer.feed(chunk)
        return self._answer

    def _gateways_cost_usd(self) -> float | None:
        with suppress(ValueError):  # LiteLLM's proxy gives 0 for a stream, and where it has no price.
            return float((self._headers or {}).get("x-litellm-response-cost", 0)) or None
        return None

    def _read(self, end_ns: int, failure: str | None, was_taken: bool) -> Received:
        answer, self._answer = self._read_on(), None
        answer.finish()
        failure = failure or ("stream_error" if answer.failed else None)
        if self._status and self._status >= 300:
            failure = str(self._status)
        cost = answer.usage.get("cost")  # OpenRouter's is a number, and Perplexity's an object.
        cost = at(cost, "total_cost") if isinstance(cost, dict) else cost
        return Received(
            end_ns,
            self._status,
            failure,
            # The id in Bedrock's path has the region, which the price depends on.
            None if self.sent.api == BEDROCK else answer.model,
            answer.usage,
            answer.terms,
            cost if isinstance(cost, int | float) else self._gateways_cost_usd(),
            answer.messages(),
            self.holds(),
            was_taken,
            self.replayed,
        )
