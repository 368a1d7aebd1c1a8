"""Who may call the registry. Each check wraps the whole application, so no path can be left out of it."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from evalfleet_registry.http.responses import problem

_READING_POSTS = ("/traces/read", "/search", "/stats/query")
_SNAPSHOTS = "/fleet/v1/snapshots/"
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class _Check:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        raise NotImplementedError


class LocalCheck(_Check):
    """For a server on loopback, which a page in the user's browser could otherwise reach."""

    def __init__(self, app: ASGIApp, detail: str) -> None:
        super().__init__(app)
        self._detail = detail

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if _LOOPBACK.fullmatch(host) and origin in (None, f"http://{host}"):
            return None
        return problem(403, "forbidden", self._detail)


class KeyCheck(_Check):
    def __init__(self, app: ASGIApp, api_key: str, read_key: str | None) -> None:
        super().__init__(app)
        self._api_key = api_key
        self._read_key = read_key

    def _refusal(self, scope: Scope) -> Response | None:
        if scope["path"] == "/healthz":
            return None
        if not (key := bearer_key(Headers(scope=scope))):
            return _unauthorized("token_missing", "The registry needs an API key. Set EVALFLEET_API_KEY.")
        if matches(key, self._api_key):
            return None
        if not matches(key, self._read_key):
            return _unauthorized(
                "invalid_api_key", "The registry refused the API key. Check EVALFLEET_API_KEY."
            )
        if scope["path"].startswith(_SNAPSHOTS):
            return problem(403, "forbidden", "This API key can only read, and cannot fetch code.")
        if scope["method"] in ("GET", "HEAD") or (
            scope["method"] == "POST" and scope["path"].endswith(_READING_POSTS)
        ):
            return None
        return problem(403, "forbidden", "This API key can only read.")


def bearer_key(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def matches(given: str, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(given.encode(), key.encode())


def _unauthorized(code: str, detail: str) -> Response:
    response = problem(401, code, detail)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
