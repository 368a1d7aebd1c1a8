"""The adapters for pycurl and curl_cffi. libcurl connects in native code, so a transfer is judged by its options."""

import sys
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from evalfleet._boundary.clients.native_http import check_request
from evalfleet._boundary.connections import check_connection
from evalfleet._boundary.request import Request
from evalfleet._runtime.patches import patches

# libcurl's own numbers, from curl.h.
_URL, _CUSTOM_REQUEST, _CONNECT_ONLY = 10002, 10036, 141
_METHODS = {44: "HEAD", 80: "GET", 46: "PUT", 54: "PUT"} | dict.fromkeys(
    (47, 10015, 10024, 10165, 10269), "POST"
)
_WATCHED = {_URL, _CUSTOM_REQUEST, _CONNECT_ONLY, *_METHODS}

_options: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()
"""Each handle's watched options, in the order in which they were last set."""


def install_pycurl() -> None:
    pycurl = sys.modules["pycurl"]
    _watch(pycurl.Curl, pycurl.CurlMulti)


def install_curl_cffi() -> None:
    curl_cffi = sys.modules["curl_cffi"]
    _watch(curl_cffi.Curl, curl_cffi.AsyncCurl)


def _watch(handle: type, multi: type) -> None:
    wrappers: dict[str, Callable[..., Any]] = {"reset": _reset, "duphandle": _copy}
    wrappers |= dict.fromkeys(("setopt", "setopt_string", "unsetopt"), _set)
    wrappers |= dict.fromkeys(("perform", "perform_rb", "perform_rs"), _perform)
    for name, around in wrappers.items():
        if hasattr(handle, name):
            patches.wrap(handle, name, around)
    patches.wrap(multi, "add_handle", _add)


def _set(original: Callable[..., Any], handle: Any, option: int, *args: Any, **kwargs: Any) -> Any:
    answer = original(handle, option, *args, **kwargs)
    if option in _WATCHED:
        own = _options.setdefault(handle, {})
        own.pop(option, None)
        if (value := args[0] if args else kwargs.get("value")) not in (None, 0):
            own[option] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return answer


def _reset(original: Callable[..., Any], handle: Any) -> Any:
    _options.pop(handle, None)
    return original(handle)


def _copy(original: Callable[..., Any], handle: Any) -> Any:
    _options[copy := original(handle)] = dict(_options.get(handle, {}))
    return copy


def _perform(original: Callable[..., Any], handle: Any, /, *args: Any, **kwargs: Any) -> Any:
    _check(_options.get(handle, {}))
    return original(handle, *args, **kwargs)


def _add(original: Callable[..., Any], multi: Any, handle: Any) -> Any:
    _check(_options.get(handle, {}))
    return original(multi, handle)


def _check(options: Mapping[int, Any]) -> None:
    implied = next((_METHODS[option] for option in reversed(list(options)) if option in _METHODS), "GET")
    url = options.get(_URL) or "unknown://libcurl"  # The handle was set up before the guard came on.
    request = Request(
        str(options.get(_CUSTOM_REQUEST, implied)).upper(), url if "://" in url else f"http://{url}"
    )
    if request.location.scheme == "file":
        return
    if request.location.scheme not in ("http", "https") or _CONNECT_ONLY in options:
        return check_connection(request.location.address)
    check_request(request, "libcurl")
