"""What every page is made with: its store and workspace, its links, and its template's helpers."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from evalfleet_core.base import figures
from evalfleet_core.base.inert import spelled
from evalfleet_core.base.version import __version__
from evalfleet_registry.http.dependencies import MAX_WORKSPACE_CHARS, Store
from evalfleet_registry.refusals import Invalid

__all__ = ["Store", "Workspace", "link", "render", "templates", "value"]

_request: ContextVar[Request] = ContextVar("request")


async def _workspace(request: Request) -> str:
    named = request.query_params.get("workspace", "")
    if len(named) > MAX_WORKSPACE_CHARS:
        raise Invalid(f"A workspace's id has at most {MAX_WORKSPACE_CHARS} characters.")
    return named or str(request.app.state.workspace_id)


Workspace = Annotated[str, Depends(_workspace)]


def render(request: Request, template: str, /, *, status_code: int = 200, **context: Any) -> HTMLResponse:
    token = _request.set(request)
    try:
        page = templates.get_template(template).render(request=request, **context)
    finally:
        _request.reset(token)
    # Done to the whole page, so that no template can forget it.
    return HTMLResponse(spelled(page, multiline=True), status_code)


def link(request: Request, path: str, /, **query: object) -> str:
    """The address of a page in the request's workspace. None leaves a parameter out, and a list repeats it."""
    query.setdefault("workspace", request.query_params.get("workspace") or None)
    given = {name: one for name, one in query.items() if one is not None}
    encoded = urlencode(given, doseq=True, errors="surrogatepass")
    return quote(path, errors="surrogatepass") + (f"?{encoded}" if encoded else "")


def _url(path: str, /, **query: object) -> str:
    return link(_request.get(), path, **query)


def _here(**changes: object) -> str:
    """This page's address, with some of its parameters changed."""
    request = _request.get()
    kept: dict[str, object] = {name: request.query_params.getlist(name) for name in request.query_params}
    return link(request, request.scope["path"], **kept | changes)


def value(stored: object, limit: int = 20_000, *, indent: int | None = 2) -> str:
    """Text as it is and anything else as JSON. Past `limit` characters it is cut, and says so."""
    text = stored if isinstance(stored, str) else json.dumps(stored, ensure_ascii=False, indent=indent)
    if len(text) <= limit:
        return text
    return f"{text[:limit]}… ({figures.count(len(text) - limit, 'more character')})"


def _line(stored: object, limit: int = 120) -> str:
    """A value on one line, for a table's cell."""
    text = stored if isinstance(stored, str) else json.dumps(stored, ensure_ascii=False)
    return figures.safe(" ".join(text[: limit * 4].split()), limit)


def _cost(spent: Mapping[str, Any] | float | None) -> str:
    """Of a usage, or of an amount in dollars."""
    if isinstance(spent, Mapping):
        return figures.cost(spent)
    return "unknown" if spent is None else figures.usd(spent)


def _when(timestamp_s: float) -> Markup:
    """In UTC, which the page's script turns into the reader's own time."""
    moment = datetime.fromtimestamp(timestamp_s, UTC)
    return Markup('<time datetime="{:%Y-%m-%dT%H:%M:%SZ}">{:%Y-%m-%d %H:%M} UTC</time>').format(
        moment, moment
    )


def _count(number: int, noun: str | None = None) -> str:
    return figures.count(number, noun) if noun else f"{number:,}"


templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {
    "url": _url,
    "here": _here,
    "named_workspace": lambda: _request.get().query_params.get("workspace"),
    "command_line": figures.command_line,
    "version": __version__,
}
templates.filters |= {
    "cost": _cost,
    "count": _count,
    "duration": figures.duration,
    "line": _line,
    "score": figures.score,
    "short": lambda identifier: identifier.partition("_")[2][:8] or identifier,
    "text": figures.safe,
    "value": value,
    "when": _when,
}
