"""Telling a provider's fault from an answer that is the agent's to handle, and reading what it says of a quota."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from evalfleet._boundary.rules.replies import at, parsed
from evalfleet_core.quotas.exchange import Unit

Kind = Literal["quota", "credit", "too_large", "unavailable", "failed", "timeout"]
"""`unavailable` is said of a whole service. `failed` may be one request's doing. `timeout` is the client's own."""

_MAX_MESSAGE_CHARS = 300
_NEARLY_SPENT = 0.05
_CREDIT = re.compile(
    r"insufficient_quota|billing_hard_limit|billing_not_active|credit balance is too low"
    r"|reached your specified .{0,30}usage limits|credits are depleted|insufficient (credits|balance)",
    re.IGNORECASE,
)
_STATUS_OF_WORD = {
    429: r"rate.?limit|throttl|resource.?exhausted|too.?many|insufficient_quota",
    503: r"overload|unavailable",
    500: r"server.?error|api_error|internal|time.?out|stream.?error",
}
_RETRY_DELAY = re.compile(r"""retryDelay['"]\s*:\s*['"](\d+(?:\.\d+)?)s""")
_OF_TOKENS = re.compile(
    r"tokens? per|_token_count|tokensper|too many tokens|token rate|\bTPM\b|\"tokens\"", re.I
)
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|h|m|s|$)")
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001, "": 1}
_LIMIT_NAMES: dict[str, Unit] = {
    "x-ratelimit-{}-requests": "requests",
    "x-ratelimit-{}-tokens": "tokens",
    "anthropic-ratelimit-requests-{}": "requests",
    "anthropic-ratelimit-tokens-{}": "tokens",
    "anthropic-ratelimit-input-tokens-{}": "tokens",
}
_LIMIT_HEADERS = [
    (unit, [name.format(part) for part in ("remaining", "limit", "reset")])
    for name, unit in _LIMIT_NAMES.items()
]
_ERROR_CLASSES: dict[Kind, frozenset[str]] = {
    "unavailable": frozenset(
        {
            *("ConnectError", "ConnectTimeout"),  # httpx, requests
            *("ConnectionRefusedError", "gaierror", "SSLError"),  # The standard library's
            *("ClientConnectorError", "ConnectionTimeoutError"),  # aiohttp
            *("ConnectTimeoutError", "MaxRetryError", "EndpointConnectionError"),  # urllib3, botocore
        }
    ),
    "timeout": frozenset(
        {"ReadTimeout", "WriteTimeout", "ReadTimeoutError", "SocketTimeoutError", "APITimeoutError"}
    ),
    "failed": frozenset(
        {
            *("ConnectionError", "IncompleteRead", "BadStatusLine"),
            "APIConnectionError",  # openai, anthropic, groq, litellm
            *("NetworkError", "RemoteProtocolError", "ProxyError"),
            *("ClientConnectionError", "ClientPayloadError"),
            *("ChunkedEncodingError", "ProtocolError", "ConnectionClosedError"),
        }
    ),
}
_OUR_OWN = frozenset({"LocalProtocolError", "PoolTimeout"})


class Fault(NamedTuple):
    """Why a request got no answer from its model."""

    kind: Kind
    label: str
    """A status or an error's class. Unlike the message, it cannot quote a key."""
    message: str = ""
    retry_after_s: float = 0
    unit: Unit = "requests"
    hinted_per_s: float | None = None

    def __str__(self) -> str:
        return f"{self.label}: {self.message}" if self.message else self.label


def may_be_fault(status: int) -> bool:
    return status in (400, 402, 403, 408, 429) or status >= 500


def of_reply(status: int, headers: Mapping[str, str], body: str) -> Fault | None:
    """Judge a whole reply. The names of its headers are in lower case."""
    if not may_be_fault(status):
        return None
    label, message = f"HTTP {status}", _message(body)
    if status == 402 or (status < 500 and _CREDIT.search(body)):
        return Fault("credit", label, message)
    if status in (400, 403):
        return None
    wait_s = retry_after_s(headers, body)
    if status != 429:
        return Fault("unavailable" if status in (503, 529) else "failed", label, message, wait_s)
    if "Request too large" in body:
        return Fault("too_large", label, message)
    unit: Unit = "tokens" if _OF_TOKENS.search(body) else "requests"
    return Fault("quota", label, message, wait_s, *(spent_quota(headers) or (unit, None)))


def of_event(document: object) -> Fault | None:
    """Judge an error that comes under a status of 200, as one in a stream does."""
    error = at(document, "error") or at(document, "response", "error")
    error = error or (document if at(document, "type") == "error" else None)
    codes = " ".join(str(at(error, key) or "") for key in ("code", "type", "status")).strip()
    return of_code(codes, str(at(error, "message") or "")) if codes else None


def of_code(code: str, message: str = "") -> Fault | None:
    """Judge a provider's name for an error, such as `overloaded_error` or `ThrottlingException`."""
    number = re.match(r"\d{3}\b", code)
    named = (status for status, words in _STATUS_OF_WORD.items() if re.search(words, code, re.IGNORECASE))
    fault = of_reply(int(number[0]) if number else next(named, 0), {}, f"{code} {message}")
    return fault and fault._replace(label=code.split(maxsplit=1)[0][:50], message=_message(message))


def of_error(error: BaseException) -> Fault | None:
    """Judge what an HTTP library raised. Classes are known by name, so that none need be imported."""
    names = {kind.__name__ for kind in type(error).__mro__}
    kind = next((kind for kind, known in _ERROR_CLASSES.items() if names & known), None)
    if kind is None or names & _OUR_OWN:
        return None
    return Fault(kind, type(error).__name__, _message(str(error)))


def retry_after_s(headers: Mapping[str, str], body: str = "") -> float:
    with suppress(KeyError, ValueError):
        return _sane(float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        with suppress(ValueError):
            return _sane(float(headers["retry-after"]))
        from email.utils import parsedate_to_datetime

        return _sane(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return float(delay[1]) if (delay := _RETRY_DELAY.search(body)) else 0


def spent_quota(headers: Mapping[str, str]) -> tuple[Unit, float | None] | None:
    """Return the quota that the headers call all but spent, and the rate at which they say that it refills."""
    for unit, (remaining, limit, reset) in _LIMIT_HEADERS:
        if remaining in headers:
            with suppress(KeyError, ValueError):
                left, most = float(headers[remaining]), float(headers[limit])
                if 0 <= left < most * _NEARLY_SPENT:
                    reset_s = _seconds_until(headers.get(reset, ""))
                    return unit, (_sane((most - left) / reset_s) or None) if reset_s > 0 else None
    return None


def _seconds_until(reset: str) -> float:
    """Read a time as Anthropic gives it, or a duration such as `6m0s`."""
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(reset))


def _sane(number: float) -> float:
    return number if 0 < number < 1e9 else 0


def _message(body: str) -> str:
    document = parsed(body)
    document = document[0] if isinstance(document, list) and document else document
    said = at(document, "error", "message") or at(document, "message") or at(document, "error") or body
    # Whole words only, since part of a key would escape redaction.
    text = " ".join(str(said).split())
    return text if len(text) <= _MAX_MESSAGE_CHARS else text[:_MAX_MESSAGE_CHARS].rpartition(" ")[0] + " …"
