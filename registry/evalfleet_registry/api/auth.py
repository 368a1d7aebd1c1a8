"""API keys. The check wraps the whole application, so no path can be left out of it."""

import hmac

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from evalfleet_registry.api.responses import problem

_READING_POSTS = ("/traces/read", "/search", "/stats/query")


class KeyCheck:
    def __init__(self, app: ASGIApp, api_key: str, read_key: str | None) -> None:
        self._app = app
        self._api_key = api_key
        self._read_key = read_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        if scope["path"] == "/healthz":
            return None
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key:
            return _unauthorized("token_missing", "The registry needs an API key. Set EVALFLEET_API_KEY.")
        if matches(key, self._api_key):
            return None
        if not matches(key, self._read_key):
            return _unauthorized(
                "invalid_api_key", "The registry refused the API key. Check EVALFLEET_API_KEY."
            )
        if scope["method"] in ("GET", "HEAD") or (
            scope["method"] == "POST" and scope["path"].endswith(_READING_POSTS)
        ):
            return None
        return problem(403, "forbidden", "This API key can only read.")


def matches(given: str, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(given.encode(), key.encode())


def _unauthorized(code: str, detail: str) -> Response:
    response = problem(401, code, detail)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
