"""Answering a bad value in the form that sent it.

The page is made again without the value. The form's field then shows what was typed, and why it was refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from evalfleet_core.base.errors import InputError
from evalfleet_registry.refusals import Refusal

_KEY = "refused_values"


class BadValue(Exception):
    """A parameter's value that cannot be used. `path` is the form's page, if that is not the one asked for."""

    def __init__(self, name: str, message: str, status: int = 400, path: str | None = None) -> None:
        super().__init__(message)
        self.name, self.status, self.path = name, status, path


@dataclass
class Refused:
    """What was sent for one parameter, and why it was not used."""

    values: Sequence[str]
    message: str
    status: int
    is_shown: bool = False
    """Whether a form has shown it. If none does, it came from an edited address, and gets an error page."""


@contextmanager
def field(name: str) -> Iterator[None]:
    """Blame a refusal within the block on this parameter's value."""
    try:
        yield
    except (Refusal, InputError) as error:
        is_missing = isinstance(error, Refusal) and error.status == 404
        raise BadValue(name, str(error), 404 if is_missing else 400) from None


def refused(request: Request) -> Mapping[str, Refused]:
    found: Mapping[str, Refused] = request.scope.get(_KEY, {})
    return found


def explain(request: Request, name: str) -> str:
    """Return why a field's value was refused, for its form to show."""
    found = refused(request)[name]
    found.is_shown = True
    return found.message


def without(request: Request, bad: BadValue) -> Response | None:
    """Return the page as it is without the value, unless none was sent. A field left blank is only dropped."""
    values = request.query_params.getlist(bad.name)
    if not (values or bad.path):
        return None
    kept = [pair for pair in request.query_params.multi_items() if pair[0] != bad.name]
    added = {} if values == [""] else {bad.name: Refused(values, str(bad), bad.status)}
    return _Again(
        {
            "path": bad.path or request.scope["path"],
            "query_string": urlencode(kept).encode(),
            _KEY: {**refused(request), **added},
        }
    )


class _Again(Response):
    """The app's answer to the same request with some changes."""

    def __init__(self, changes: Scope) -> None:
        super().__init__()
        self._changes = changes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope["app"]({**scope, **self._changes}, receive, send)
