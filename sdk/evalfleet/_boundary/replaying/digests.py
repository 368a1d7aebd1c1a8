"""What makes two requests to a model the same."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from evalfleet._boundary.request import Request
from evalfleet._boundary.rules.models import Endpoint, model_of

_CONVERSATION = ("messages", "contents", "input", "prompt")
_BOOKKEEPING = frozenset(
    {"user", "metadata", "safety_identifier", "prompt_cache_key", "requestMetadata", "labels"}
)
"""The fields that have no bearing on the reply, and in which frameworks put an id of each run."""
_FEATURE_HEADERS = ("anthropic-beta", "openai-beta")
_KEY_IN_QUERY = re.compile(r"(^|&)(key|api[-_]?key|access_token)=[^&]*")
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Question(NamedTuple):
    """A request, as far as its reply depends on it. Its address is apart, so a laptop can replay a fleet's trial."""

    target: str
    document: dict[str, Any]
    origin: str

    @classmethod
    def of(cls, request: Request, endpoint: Endpoint) -> "Question":
        location, headers, document = request.location, request.headers, request.json()
        path = endpoint.path.search(location.path)
        target = [path[1] if path else location.path, model_of(request) or ""]
        if location.query:
            target.append(_KEY_IN_QUERY.sub("", location.query).strip("&"))
        target += [headers[name] for name in _FEATURE_HEADERS if name in headers]
        if not isinstance(document, dict):  # A form, whose parts are set apart by a random text.
            parting = headers.get("content-type", "").partition("boundary=")[2].strip('"').encode()
            document = {"form": hashlib.sha256(request.body.replace(parting, b"")).hexdigest()}
        return cls(" ".join(filter(None, target)), document, location.origin)


class Digested(NamedTuple):
    request: str
    settings: str
    """The JSON of all but the conversation."""


class Digests:
    """The maker of one trial's digests. A conversation that has grown costs only its new messages."""

    def __init__(self) -> None:
        self._conversation: tuple[list[Any], Any] = [], hashlib.sha256()
        self._settings: tuple[dict[str, Any], str] = {}, "{}"

    def of(self, question: Question) -> Digested:
        document = question.document
        key = next((key for key in _CONVERSATION if key in document), "")
        given = document.get(key)
        items = given if isinstance(given, list) else [given]
        known, so_far = self._conversation
        if items[: len(known)] != known:
            known, so_far = [], hashlib.sha256()
        digest = so_far.copy()
        if new := items[len(known) :]:
            digest.update(f"{_encode(new)[1:-1]},".encode())
        self._conversation = items, digest.copy()
        rest = {name: value for name, value in document.items() if name != key and name not in _BOOKKEEPING}
        earlier, settings = self._settings
        if rest != earlier:
            self._settings = _, settings = rest, _encode(dict(sorted(rest.items())))
        digest.update(f"{settings}{question.target}".encode(errors="replace"))
        return Digested(digest.hexdigest()[:16], settings)
