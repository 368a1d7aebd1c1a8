"""`transient_retries`: whether an error that the boundary did not see is passing trouble, and how long to wait."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

from evalfleet._boundary.rules import faults
from evalfleet._boundary.rules.faults import Fault

MAX_RETRY_AFTER_S = 300
_FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 30
_MAX_CAUSES = 20

# Not the module's own generator, whose sequence an agent may have seeded.
_jitter = random.SystemRandom()


def wait_s(error: BaseException, retries_made: int) -> float | None:
    """Return the wait before a retry, or None if the error is not transient or the provider asks for too long."""
    causes = list(_causes(error))
    found = [fault for cause in causes if (fault := _fault(cause))]
    status = next(filter(None, map(_status, causes)), None)
    is_the_agents = status is not None and faults.of_reply(status, {}, "") is None
    if not found or is_the_agents or any(fault.kind in ("credit", "too_large") for fault in found):
        return None
    asked_s = max(fault.retry_after_s for fault in found)
    backoff_s = min(_FIRST_WAIT_S * 2.0**retries_made, _LONGEST_WAIT_S) * _jitter.uniform(0.5, 1)
    return None if asked_s > MAX_RETRY_AFTER_S else max(asked_s, backoff_s)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and what it was raised from, since frameworks wrap their clients' errors."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _fault(error: BaseException) -> Fault | None:
    if status := _status(error):
        text = f"{_part(error, 'body') or _part(error, 'details') or ''} {_part(error, 'args')}"
        return faults.of_reply(status, _headers(error), text)
    # An error within a stream has no status of its own.
    body = _part(error, "body")
    return faults.of_error(error) or faults.of_event(body) or faults.of_event({"error": body})


def _status(error: BaseException) -> int | None:
    response = _part(error, "response")
    statuses = [
        _part(holder, name) for holder in (error, response) for name in ("status_code", "status", "code")
    ]
    statuses.append(_part(_part(response, "ResponseMetadata"), "HTTPStatusCode"))
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)


def _headers(error: BaseException) -> dict[str, str]:
    response = _part(error, "response")
    places = (
        _part(error, "litellm_response_headers"),
        _part(response, "headers"),
        _part(_part(response, "ResponseMetadata"), "HTTPHeaders"),
        _part(error, "headers"),
    )
    given = (headers for headers in places if isinstance(headers, Mapping))
    return {str(name).lower(): str(value) for headers in given for name, value in headers.items()}


def _part(holder: object, name: str) -> Any:
    try:
        return holder.get(name) if isinstance(holder, dict) else getattr(holder, name)
    except Exception:  # Another library's property may raise anything.
        return None
