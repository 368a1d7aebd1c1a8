"""The adapter for primp, an HTTP client in Rust, which web search libraries use."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary.clients.native_http import check_request
from evalfleet._boundary.request import Request
from evalfleet._runtime.patches import patches

_SENDERS = ("request", "get", "head", "options", "post", "put", "patch", "delete")


def install() -> None:
    primp = sys.modules["primp"]
    for name in _SENDERS:
        patches.wrap(primp, name, functools.partial(_function, name))
        for kind in (primp.Client, primp.AsyncClient):
            patches.wrap(kind, name, functools.partial(_method, name))


def _function(name: str, send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _check(name, None, *args, **kwargs)
    return send(*args, **kwargs)


def _method(name: str, send: Callable[..., Any], client: Any, /, *args: Any, **kwargs: Any) -> Any:
    _check(name, getattr(client, "base_url", None), *args, **kwargs)
    return send(client, *args, **kwargs)


def _check(name: str, base_url: str | None, /, *args: Any, **kwargs: Any) -> None:
    given = dict(zip(("method", "url") if name == "request" else ("url",), args, strict=False)) | kwargs
    url = str(given.get("url", ""))
    if base_url and not url.startswith(("http://", "https://")):
        url = f"{base_url.rstrip('/')}/{url.lstrip('/')}"
    check_request(Request(str(given.get("method", name)).upper(), url), "primp")
