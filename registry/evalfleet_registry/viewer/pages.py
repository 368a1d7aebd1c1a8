"""What every page is made with: its workspace, errors and links, and the helpers of its template."""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote, urlencode

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from starlette.exceptions import HTTPException

from evalfleet_core import wording
from evalfleet_core.base import figures
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import spelled
from evalfleet_core.base.version import __version__
from evalfleet_core.fresh import wording as fresh
from evalfleet_core.gates.thresholds import describe_threshold
from evalfleet_core.model.scale import Scale
from evalfleet_registry.http import store_errors
from evalfleet_registry.http.dependencies import MAX_WORKSPACE_CHARS
from evalfleet_registry.refusals import Invalid, Refusal
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.viewer import forms, verdicts

_UNUSABLE = "A name, id or number in this address is one that the store cannot hold."
_WORD_END = re.compile(r"[\w.]{0,40}")
_request: ContextVar[Request] = ContextVar("request")


async def _workspace(request: Request) -> str:
    named = request.query_params.get("workspace", "")
    if len(named) > MAX_WORKSPACE_CHARS:
        raise Invalid(f"A workspace's id has at most {MAX_WORKSPACE_CHARS} characters.")
    return named or str(request.app.state.workspace_id)


Workspace = Annotated[str, Depends(_workspace)]
PageNumber = Annotated[int, Query(ge=1, le=2**31 - 1)]


def render(request: Request, template: str, /, *, status_code: int = 200, **context: Any) -> HTMLResponse:
    refused = forms.refused(request).values() if status_code == 200 else ()
    if refused:
        context["live"] = False
    token = _request.set(request)
    try:
        page = templates.get_template(template).render(request=request, **context)
    finally:
        _request.reset(token)
    for one in refused:
        if not one.is_shown:
            return error_page(request, one.status, one.message)
        status_code = one.status
    # Done to the whole page, so that no template can forget it.
    return HTMLResponse(spelled(page, multiline=True), status_code)


def error_page(request: Request, status: int, detail: str) -> HTMLResponse:
    title = HTTPStatus(status).phrase.capitalize()
    return render(request, "error.html", status_code=status, title=title, detail=detail)


def show_errors(app: FastAPI) -> None:
    """Answer every error that reaches the app with a page."""

    @app.exception_handler(Refusal)
    async def refused(request: Request, error: Refusal) -> Response:
        return error_page(request, 400 if error.status == 422 else error.status, str(error))

    @app.exception_handler(InputError)
    async def unanswerable(request: Request, error: InputError) -> Response:
        return error_page(request, 400, str(error))

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        details = {404: "There is no page at this address.", 405: "The viewer only reads."}
        response = error_page(request, error.status_code, details.get(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(forms.BadValue)
    async def bad_value(request: Request, error: forms.BadValue) -> Response:
        return forms.without(request, error) or error_page(request, error.status, str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        name = first["loc"][1]
        return await bad_value(request, forms.BadValue(name, f"`{name}` is not valid. {first['msg']}."))

    store_errors.install(
        app,
        unstorable=lambda request: error_page(request, 400, _UNUSABLE),
        away=lambda request, cause: error_page(request, 503, f"The store is unavailable: {cause}"),
    )

    @app.exception_handler(Exception)
    async def broken(request: Request, _: Exception) -> Response:
        return error_page(request, 500, "This page could not be made. The server's log has the cause.")


def link(request: Request, path: str, /, **query: object) -> str:
    """Return a page's address in the request's workspace. None leaves a parameter out; a list repeats it."""
    query.setdefault("workspace", request.query_params.get("workspace") or None)
    given = {name: one for name, one in query.items() if one is not None}
    encoded = urlencode(given, doseq=True, errors="surrogatepass")
    return quote(path, errors="surrogatepass") + (f"?{encoded}" if encoded else "")


def _url(path: str, /, **query: object) -> str:
    return link(_request.get(), path, **query)


def _here(path: str | None = None, /, **changes: object) -> str:
    """Return this page's address, or another's with this one's parameters, with some of them changed."""
    request = _request.get()
    kept: dict[str, object] = {name: request.query_params.getlist(name) for name in request.query_params}
    return link(request, path or request.scope["path"], **kept | changes)


class Paged(NamedTuple):
    """One page of a list. `start` is the index of its first row, and `last` the last page's number."""

    rows: Sequence[Any]
    start: int
    total: int
    number: int
    last: int


def paged(rows: Sequence[Any], number: int, size: int) -> Paged:
    """Return one page of the rows. A number past the end gives the last."""
    last = max(1, -(-len(rows) // size))
    number = min(number, last)
    start = (number - 1) * size
    return Paged(rows[start : start + size], start, len(rows), number, last)


class Marked(NamedTuple):
    """A text, split around the part that differs from another."""

    before: str
    differing: str
    after: str


def marked(text: str, other: str, limit: int) -> Marked:
    """Return about `limit` characters of `text`, around where it first differs from `other`, in whole words."""
    start = _shared(text, other)
    start -= _word_length(text[max(0, start - 40) : start][::-1])
    end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
    end += _word_length(text[end : end + 40])
    first = 0 if len(text) <= limit or start < limit // 2 else start - limit // 4
    stop = first + limit
    return Marked(
        ("…" if first else "") + text[first:start],
        text[start : min(end, stop)],
        text[end:stop] + ("…" if stop < len(text) else ""),
    )


def _shared(text: str, other: str) -> int:
    lengths = range(1, min(len(text), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not other.startswith(text[:length]))


def _word_length(text: str) -> int:
    return match.end() if (match := _WORD_END.match(text)) else 0


def _value(stored: object, limit: int = 20_000) -> str:
    """Write text as it is and anything else as JSON. Past `limit` characters it is cut, and says so."""
    text = stored if isinstance(stored, str) else json.dumps(stored, ensure_ascii=False, indent=2)
    if len(text) <= limit:
        return text
    return f"{text[:limit]}… ({figures.count(len(text) - limit, 'more character')})"


def _line(stored: object, limit: int = 120) -> str:
    """Write a value on one line, for a table's cell."""
    return figures.safe(" ".join(figures.as_text(stored)[: limit * 4].split()), limit)


def _cost(spent: Mapping[str, Any] | float | None) -> str:
    """Write the cost of a usage, or an amount in dollars."""
    return figures.cost(spent) if isinstance(spent, Mapping) else figures.usd_or_unknown(spent)


def _when(timestamp_s: float) -> Markup:
    """Write a time in UTC, which the page's script turns into the reader's own time."""
    moment = datetime.fromtimestamp(timestamp_s, UTC)
    return Markup('<time datetime="{0:%Y-%m-%dT%H:%M:%SZ}">{1}</time>').format(moment, _utc(timestamp_s))


def _utc(timestamp_s: float) -> str:
    return f"{datetime.fromtimestamp(timestamp_s, UTC):%Y-%m-%d %H:%M} UTC"


def _day(timestamp_s: float) -> Markup:
    """Write a time's date in the same way."""
    moment = datetime.fromtimestamp(timestamp_s, UTC)
    return Markup('<time class="day" datetime="{0:%Y-%m-%dT%H:%M:%SZ}">{0:%Y-%m-%d}</time>').format(moment)


def _count(number: int, noun: str | None = None) -> str:
    return figures.count(number, noun) if noun else f"{number:,}"


templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    optimized=False,  # Folding constants would slow each page's first answer.
)
templates.globals |= {
    "url": _url,
    "here": _here,
    "named_workspace": lambda: _request.get().query_params.get("workspace"),
    "command_line": figures.command_line,
    "describe_threshold": describe_threshold,
    "fresh": fresh,
    "marked": marked,
    "refusal": lambda name: forms.refused(_request.get()).get(name),
    "explain_refusal": lambda name: forms.explain(_request.get(), name),
    "verdicts": verdicts,
    "view_of": experiments.view,
    "wording": wording,
    "scale_of": Scale.of,
    "version": __version__,
}
templates.filters |= {
    "as_json": figures.as_json,
    "as_text": figures.as_text,
    "cost": _cost,
    "count": _count,
    "day": _day,
    "duration": figures.duration,
    "line": _line,
    "score": figures.score,
    "short": lambda identifier: identifier.partition("_")[2][:8] or identifier,
    "text": figures.safe,
    "value": _value,
    "utc": _utc,
    "when": _when,
}
