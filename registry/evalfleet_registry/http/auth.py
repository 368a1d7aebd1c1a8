"""Who may call the registry. Each check wraps the whole application, so no path can be left out of it."""

import hmac
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from evalfleet_registry.http.responses import problem

_READING_POSTS = ("/traces/read", "/search", "/stats/query")
_SNAPSHOTS = "/fleet/v1/snapshots/"
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def local_only(app: ASGIApp, detail: str) -> ASGIApp:
    """Guard a server on loopback, which a page in the user's browser could otherwise reach."""

    def refusal(scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if _LOOPBACK.fullmatch(host) and origin in (None, f"http://{host}"):
            return None
        return problem(403, "forbidden", detail)

    return _guarded(app, refusal)


def keys_only(app: ASGIApp, api_key: str, read_key: str | None) -> ASGIApp:
    """Let `api_key` do anything, and `read_key` read anything but code."""

    def refusal(scope: Scope) -> Response | None:
        method, path, key = scope["method"], scope["path"], bearer_key(Headers(scope=scope))
        if path == "/healthz" or matches(key, api_key):
            return None
        if not key:
            detail = "The registry needs an API key. Set EVALFLEET_API_KEY."
            return problem(401, "token_missing", detail, _CHALLENGE)
        if not matches(key, read_key):
            detail = "The registry refused the API key. Check EVALFLEET_API_KEY."
            return problem(401, "invalid_api_key", detail, _CHALLENGE)
        if path.startswith(_SNAPSHOTS):
            return problem(403, "forbidden", "This API key can only read, and cannot fetch code.")
        if method in ("GET", "HEAD") or (method == "POST" and path.endswith(_READING_POSTS)):
            return None
        return problem(403, "forbidden", "This API key can only read.")

    return _guarded(app, refusal)


def _guarded(app: ASGIApp, refusal: Callable[[Scope], Response | None]) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        refused = refusal(scope) if scope["type"] == "http" else None
        await (refused or app)(scope, receive, send)

    return guard


def bearer_key(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def matches(given: str, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(given.encode(), key.encode())
