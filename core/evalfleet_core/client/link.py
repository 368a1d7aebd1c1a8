"""The way to the registry, on which a connection may die unnoticed and a proxy may answer in the registry's place."""

import json
import math
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from evalfleet_core.base.errors import RegistryError, RegistryUnavailable
from evalfleet_core.model.uploads import MAX_PART_BYTES, UPLOAD_HEADER

_CONNECT_S = 5.0
_PROMPT_S = 5.0
_PROMPT_SHARE = 1 / 6
_BYTES_PER_S = 1_000_000
_SILENCES_BEFORE_SLOW = 10
_MIN_PART_BYTES = 16_000
_LIMIT_KEPT_S = 300.0
_PROBLEM = "application/problem+json"
_OWN_TYPES = ("application/json", "application/x-protobuf", "application/octet-stream", "application/zip")


class Request(NamedTuple):
    method: str
    path: str
    content: bytes | None
    params: Mapping[str, Any]
    headers: Mapping[str, str]


class Wait:
    """How long each try of one request waits for an answer.

    A `prompt` one starts short, since a dead connection looks like a slow answer and a new one costs little. It waits
    longer once the registry seems to be slow, and not away: it has answered others meanwhile, or is silent for long.
    """

    def __init__(self, limit_s: float, size_bytes: int, prompt: bool) -> None:
        self._limit_s = limit_s + size_bytes / _BYTES_PER_S
        first_s = max(_PROMPT_S, limit_s * _PROMPT_SHARE) + size_bytes / _BYTES_PER_S
        self.seconds = min(first_s, self._limit_s) if prompt else self._limit_s
        self._silences = 0

    def ran_out(self, others_answered: bool) -> None:
        self._silences += 1
        if others_answered or self._silences >= _SILENCES_BEFORE_SLOW:
            self.seconds = min(2 * self.seconds, self._limit_s)


class Link:
    """One connection pool, and what its requests have learned of the way."""

    def __init__(self, url: str, api_key: str | None) -> None:
        target = httpx.URL(url)
        self.url = str(target.copy_with(userinfo=b"")).rstrip("/")
        self._answered_at = self._refused_at = -math.inf
        self._max_body_bytes = 0
        self._http = httpx.Client(
            base_url=url,
            headers={"Accept": f"{_PROBLEM}, */*"}
            | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            # Loading the certificate store is most of a new client's cost, and plain HTTP has no use for it.
            verify=target.scheme == "https",
            trust_env=target.scheme == "https" or target.host not in ("127.0.0.1", "localhost", "::1"),
        )

    def close(self) -> None:
        self._http.close()

    @property
    def max_body_bytes(self) -> float:
        """The size of the parts in which a larger body is sent, if a proxy has lately refused one."""
        return self._max_body_bytes if time.monotonic() - self._refused_at < _LIMIT_KEPT_S else math.inf

    def send(self, request: Request, wait: Wait) -> httpx.Response:
        """Try a request once, in smaller and smaller parts for as long as a proxy finds them too large."""
        size = len(request.content or b"")
        while True:
            part_bytes = int(min(size, self.max_body_bytes))
            try:
                if part_bytes == size:
                    return self._exchange(request, wait)
                return self._in_parts(request, part_bytes, wait)
            except RegistryUnavailable as error:
                if error.status != 413 or part_bytes < 2 * _MIN_PART_BYTES:
                    raise
            self._max_body_bytes, self._refused_at = min(part_bytes // 2, MAX_PART_BYTES), time.monotonic()

    def foreign(self, status: int) -> RegistryUnavailable:
        """Return the error for an answer that is not the registry's own. It has no code, and counts as an outage."""
        return RegistryUnavailable(
            f"{self.url} answered {status}, and not as an evalfleet registry does.", status
        )

    def _in_parts(self, request: Request, part_bytes: int, wait: Wait) -> httpx.Response:
        body, upload_id = request.content or b"", secrets.token_hex(16)
        path, headers = f"/fleet/v1/uploads/{upload_id}", {"Content-Type": "application/octet-stream"}
        for start in range(0, len(body), part_bytes):
            self._exchange(
                Request("PUT", path, body[start : start + part_bytes], {"start": start}, headers), wait
            )
        joined = {**request.headers, UPLOAD_HEADER: f"{upload_id}/{len(body)}"}
        return self._exchange(request._replace(content=None, headers=joined), wait)

    def _exchange(self, request: Request, wait: Wait) -> httpx.Response:
        started = time.monotonic()
        try:
            response = self._http.request(
                request.method,
                request.path,
                content=request.content,
                params=request.params,
                headers=request.headers,
                timeout=httpx.Timeout(wait.seconds, connect=min(wait.seconds, _CONNECT_S)),
            )
        except httpx.RequestError as cause:
            if isinstance(cause, httpx.ReadTimeout | httpx.WriteTimeout):
                wait.ran_out(others_answered=self._answered_at > started + wait.seconds / 2)
            raise RegistryUnavailable(f"Cannot reach the registry at {self.url}: {cause}") from None
        status, media_type = response.status_code, response.headers.get("Content-Type", "").partition(";")[0]
        if response.is_success and media_type in _OWN_TYPES:
            self._answered_at = time.monotonic()
            return response
        if media_type == _PROBLEM:
            with suppress(ValueError, LookupError, TypeError):
                problem = json.loads(response.content)
                kind = RegistryUnavailable if status in (408, 429) or status >= 500 else RegistryError
                raise kind(problem["detail"], status, problem["code"])
        raise self.foreign(status)
