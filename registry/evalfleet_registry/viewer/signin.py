"""Signing in. The cookie is an expiry and its signature by a key, so any registry with that key accepts it."""

import hmac
import re
import time
from collections.abc import Sequence
from urllib.parse import parse_qs, quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from evalfleet_registry.http.auth import bearer_key, matches
from evalfleet_registry.viewer.pages import error_page, render

LIFETIME_S = 14 * 24 * 3600
LINK_PARAMETER = "key"

_MAX_FORM_BYTES = 8192
_FORM = "application/x-www-form-urlencoded"
_TOKEN = re.compile(r"([0-9]{1,12})\.[0-9a-f]{64}")


class SignIn:
    """The middleware that lets only signed-in readers through.

    Any page's address shows the form and takes it, so a shared link survives and none names a redirect.
    `by_link` accepts a key in the address too. That is for a key which dies with its process.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str], read_key: str | None, by_link: bool) -> None:
        self._app = app
        self._keys = keys
        self._read_key = read_key
        self._by_link = by_link

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return
        await (answer or self._app)(scope, receive, send)

    async def _answer(self, request: Request) -> Response | None:
        """Return the response that stands in for the page, or None to let the request through."""
        path = request.scope["path"]
        if path == "/healthz" or path.startswith("/static/"):
            return None
        if request.method == "POST" and request.headers.get("content-type", "").startswith(_FORM):
            return await self._take_form(request)
        key = self._key_of_token(request.cookies.get(_cookie_name(request), ""))
        if self._by_link and LINK_PARAMETER in request.query_params:
            return _back(request) if key else self._sign_in(request, request.query_params[LINK_PARAMETER])
        request.scope["signed_in"] = key is not None
        if (key := key or self._known(bearer_key(request.headers))) is None:
            return self._form(request, refused=False)
        request.scope["read_only"] = key == self._read_key
        return None

    async def _take_form(self, request: Request) -> Response:
        if _from_elsewhere(request):
            return error_page(request, 403, "Another site's page cannot sign you in or out.")
        if request.scope["path"] == "/sign-out":
            response = RedirectResponse("/", 303)
            response.delete_cookie(_cookie_name(request), httponly=True, secure=_is_https(request))
            return response
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_FORM_BYTES:
                return error_page(request, 413, "That is too long to be a key.")
        [key, *_] = parse_qs(body.decode(errors="replace")).get("key", [""])
        return self._sign_in(request, key.strip())

    def _sign_in(self, request: Request, key: str) -> Response:
        if self._known(key) is None:
            return self._form(request, refused=True)
        response = _back(request)
        response.set_cookie(
            _cookie_name(request),
            token(key, int(time.time()) + LIFETIME_S),
            max_age=None if self._by_link else LIFETIME_S,
            httponly=True,
            secure=_is_https(request),
            # Strict would ask for the key again whenever a link is followed from a chat or a pull request.
            samesite="lax",
        )
        return response

    def _form(self, request: Request, *, refused: bool) -> Response:
        response = render(request, "signin.html", status_code=401, refused=refused, by_link=self._by_link)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _known(self, given: str) -> str | None:
        return next((key for key in self._keys if matches(given, key)), None)

    def _key_of_token(self, given: str) -> str | None:
        parsed = _TOKEN.fullmatch(given)
        if (expires_at := int(parsed[1]) if parsed else 0) <= time.time():
            return None
        return next((key for key in self._keys if matches(given, token(key, expires_at))), None)


def may_read_code(request: Request) -> bool:
    """Say whether the reader's key could fetch a code snapshot from the API."""
    return not request.scope.get("read_only", False)


def token(key: str, expires_at: int) -> str:
    signature = hmac.digest(key.encode(), b"evalfleet viewer until %d" % expires_at, "sha256")
    return f"{expires_at}.{signature.hex()}"


def _back(request: Request) -> Response:
    """Redirect to the same page, less the key in its address. A second leading slash would name a host."""
    path = "/" + quote(request.scope["path"].lstrip("/"))
    pairs = quote(request.scope["query_string"], safe="%&=+").split("&")
    query = "&".join(pair for pair in pairs if _name(pair) != LINK_PARAMETER)
    return RedirectResponse(f"{path}?{query}" if query else path, 303)


def _name(pair: str) -> str | None:
    return next(iter(parse_qs(pair, keep_blank_values=True)), None)


def _cookie_name(request: Request) -> str:
    """Name the cookie by its port, since a browser shares cookies among a host's ports."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("host", ""))
    return f"evalfleet_{port[1]}" if port else "evalfleet"


def _is_https(request: Request) -> bool:
    """Say whether the browser uses HTTPS. Behind a proxy that says nothing, the form's origin still tells."""
    return (
        request.scope["scheme"] == "https"
        or request.headers.get("x-forwarded-proto", "").startswith("https")
        or request.headers.get("origin", "").startswith("https://")
    )


def _from_elsewhere(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
