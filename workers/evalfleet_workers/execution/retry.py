"""Deciding whether an error is a provider's passing trouble, and how long to wait before trying again."""

import random
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_RETRY_AFTER_S = 300
_FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 30
_MAX_CAUSES = 20

_DROPPED = frozenset(
    {
        *("ConnectionError", "IncompleteRead"),  # The standard library's; requests has the first too.
        "APIConnectionError",  # openai, anthropic, groq, litellm
        *("NetworkError", "RemoteProtocolError", "TimeoutException"),  # httpx
        *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
        *("ChunkedEncodingError", "ProtocolError", "ConnectionClosedError"),  # requests, urllib3, botocore
    }
)
# Not the module's own generator, whose sequence an agent may have seeded.
_jitter = random.SystemRandom()


def wait_s(error: BaseException, retries_made: int) -> float | None:
    """Return the wait before a retry, or None if the error is not transient or the provider asks for too long."""
    causes = list(_causes(error))
    status = next(filter(None, map(_status, causes)), None)
    dropped = any(kind.__name__ in _DROPPED for cause in causes for kind in type(cause).__mro__)
    if not (status == 429 or status >= 500 if status else dropped):
        return None
    asked_s = max(map(_retry_after_s, causes))
    backoff_s = min(_FIRST_WAIT_S * 2.0**retries_made, _LONGEST_WAIT_S) * _jitter.uniform(0.5, 1)
    return None if asked_s > MAX_RETRY_AFTER_S else max(asked_s, backoff_s)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and what it was raised from, since frameworks wrap their clients' errors."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _status(error: BaseException) -> int | None:
    response = _part(error, "response")
    statuses = [
        _part(holder, name) for holder in (error, response) for name in ("status_code", "status", "code")
    ]
    statuses.append(_part(_part(response, "ResponseMetadata"), "HTTPStatusCode"))
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)


def _retry_after_s(error: BaseException) -> float:
    from email.utils import parsedate_to_datetime

    headers = _part(_part(error, "response"), "headers") or _part(error, "headers") or {}
    with suppress(AttributeError, StopIteration, ValueError):
        value = str(next(value for name, value in headers.items() if name.lower() == "retry-after"))
        with suppress(ValueError):
            return max(0.0, float(value))
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _part(holder: object, name: str) -> Any:
    try:
        return holder.get(name) if isinstance(holder, dict) else getattr(holder, name)
    except Exception:  # Another library's property may raise anything.
        return None
