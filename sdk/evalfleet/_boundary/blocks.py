"""Stopping something: telling its trial, and saying how it would go through."""

import json
import re
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from evalfleet._boundary import origin
from evalfleet._boundary.request import Location
from evalfleet._runtime import guard
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet_core.base.errors import SideEffectBlocked
from evalfleet_core.base.values import clip, holds_secret

if TYPE_CHECKING:
    from evalfleet_core.model.blocks import Block

_TELEMETRY = (
    "agents.tracing.",
    "langsmith.client",
    "langsmith._internal.",
    "langfuse.",
    "posthog.",
    "sentry_sdk.",
    "logging.handlers",
    "statsd.",
    "datadog.",
)
_ID = re.compile(r"[\d@%\s]|([A-Z].*){5}|.{41}")
_VERSION = re.compile(r"v\d[\w.]*|\d\.\d|\d{4}-\d\d-\d\d|oauth2")
_MAX_CHARS = 400


def general_url(location: Location) -> str:
    """Return the URL with `*` for each id in its path, so that like requests group and no token is shown."""
    segments = location.path.split("/")
    url = location.origin + "/".join("*" if _is_an_id(segment) else segment for segment in segments)
    # A webhook's URL is a secret as a whole.
    return location.origin + re.sub("[^/]+", "*", location.path) if holds_secret(url) else url


def _is_an_id(segment: str) -> bool:
    return bool(_ID.search(segment) and not _VERSION.fullmatch(segment)) or holds_secret(segment)


def block(
    destination: str,
    *,
    allow: str | None,
    stub: str | None = None,
    tool: str | None = None,
    reason: str | None = None,
    is_stream: bool = False,
) -> NoReturn:
    """Note that the caller was stopped, and raise `SideEffectBlocked`.

    Args:
        allow: The entry that would let it through.
        stub: The key that would answer it, if no tool's name is known.
        tool: The tool that is stopped itself. By default, it is the one that is running.
        reason: What to say in place of the usual advice.
        is_stream: Whether it is a connection. A library's thread makes those for the agent, as a pool does.
    """
    here = scope.get()
    trial = current_trial() or (here.call.trial if here.call else None)
    callers = origin.users_frames()
    tool = tool or _running_tool(trial, callers)
    if (here.background and not (callers or is_stream)) or _is_telemetry():
        trial = tool = None
    elif not callers and here.step:
        callers = origin.awaiting_frames(here.step.awaited)
    found: Block = {
        "destination": clip(destination, _MAX_CHARS),
        "tool": tool,
        "line": origin.line_of(callers[0]) if callers else None,
        "stub": None if reason else tool or stub or _stubbable_function(callers),
        "allow": allow,
    }
    reason = reason or explain(found)
    if trial and here.step:
        here.step.blocked = here.step.blocked or reason
    if trial and here.call:
        here.call.note_block(reason)
    guard.note_block(trial, found, reason)
    raise SideEffectBlocked(reason)


def explain(found: "Block") -> str:
    inside = (
        found["tool"] if found["tool"] and not found["destination"].endswith(f" {found['tool']}") else None
    )
    where = (f" in {inside}" if inside else "") + (f" at {found['line']}" if found["line"] else "")
    ways = [f"stubs={{{json.dumps(found['stub'])}: ...}}"] if found["stub"] else []
    ways += [f"allow=[{json.dumps(found['allow'])}]"] if found["allow"] else []
    return f"{found['destination']} was blocked{where}." + (f" Add {' or '.join(ways)}." if ways else "")


def _is_telemetry() -> bool:
    """Say whether a tracing library is sending for itself, and not only wrapping the user's code."""
    for frame in origin.frames():
        if origin.is_users_frame(frame):
            break
        if origin.module_of(frame).startswith(_TELEMETRY) and "integrations" not in origin.module_of(frame):
            return not origin.called_through("openai.", "anthropic.")
    return False


def _running_tool(trial: Trial | None, callers: list[FrameType]) -> str | None:
    """Return the tool that is running. In a hand-written loop, that is a function that the model asked for."""
    asked = {request.name for request in trial.tool_requests} if trial else ()
    by_hand = next((frame.f_code.co_name for frame in callers if frame.f_code.co_name in asked), None)
    return by_hand or (call.name if (call := scope.get().call) else None)


def _stubbable_function(callers: list[FrameType]) -> str | None:
    """Return the import path of the nearest function of the user's, other than the agent itself."""
    for frame in callers[:-1]:
        if "<" not in frame.f_code.co_qualname and not frame.f_code.co_name.startswith("__"):
            return f"{origin.module_of(frame)}.{frame.f_code.co_qualname}"
    return None
