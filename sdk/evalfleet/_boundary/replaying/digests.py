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
_CALL_IDS = frozenset({"tool_call_id", "call_id", "tool_use_id", "toolUseId"})
_HOLDERS = frozenset(
    {"content", "parts", "tool_calls", "toolUse", "toolResult"}
    | {"functionCall", "functionResponse", "function_call", "function_response"}
)
"""The fields on the way from a message to the id of a tool call. A tool's arguments and result are in none."""
_FEATURE_HEADERS = ("anthropic-beta", "openai-beta")
_KEY_IN_QUERY = re.compile(r"(^|&)(key|api[-_]?key|access_token)=[^&]*")
_encode = json.JSONEncoder(separators=(",", ":")).encode

aliases: dict[str, str] = {}
"""The lasting name of each origin that this process serves itself, on a port that differs in every run."""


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
        origin = location.origin
        return cls(" ".join(filter(None, target)), document, aliases.get(origin, origin))


class Digested(NamedTuple):
    request: str
    settings: str
    """The JSON of all but the conversation."""


class Digests:
    """The maker of one trial's digests. A conversation that has grown costs only its new messages."""

    def __init__(self) -> None:
        self._conversation: tuple[list[Any], Any, dict[str, int]] = [], hashlib.sha256(), {}
        self._settings: tuple[dict[str, Any], str] = {}, "{}"

    def of(self, question: Question) -> Digested:
        document = question.document
        key = next((key for key in _CONVERSATION if key in document), "")
        given = document.get(key)
        items = given if isinstance(given, list) else [given]
        known, so_far, numbers = self._conversation
        if items[: len(known)] != known:
            known, so_far, numbers = [], hashlib.sha256(), {}
        digest, numbers = so_far.copy(), numbers.copy()
        if new := [_numbered(item, numbers) for item in items[len(known) :]]:
            digest.update(f"{_encode(new)[1:-1]},".encode())
        self._conversation = items, digest.copy(), numbers
        rest = {name: value for name, value in document.items() if name != key and name not in _BOOKKEEPING}
        earlier, settings = self._settings
        if rest != earlier:
            self._settings = _, settings = rest, _encode(dict(sorted(rest.items())))
        digest.update(f"{settings}{question.target}".encode(errors="replace"))
        return Digested(digest.hexdigest()[:16], settings)


def _numbered(item: Any, numbers: dict[str, int], depth: int = 3) -> Any:
    """Return a message with numbers for its tool calls' ids, which a framework may make up afresh in each run."""
    if isinstance(item, list):
        return [_numbered(each, numbers, depth) for each in item]
    if not (isinstance(item, dict) and depth):
        return item
    item = item.copy()
    is_result = item.get("role") in ("tool", "function") or "tool_use_id" in item or "toolUseId" in item
    is_call = (
        "name" in item or "function" in item
    )  # Any other `id` may stand for something that the provider keeps.
    for key, value in item.items():
        if (key in _CALL_IDS or (key == "id" and is_call)) and isinstance(value, str):
            item[key] = numbers.setdefault(value, len(numbers))
        elif key in _HOLDERS and not (is_result or isinstance(value, str)):
            item[key] = _numbered(value, numbers, depth - 1)
    return item
