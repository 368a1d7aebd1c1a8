"""Reading a model's reply as it arrives, whole or streamed, for the tools that it asks for."""

import base64
import json
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evalfleet._boundary.rules.models import dicts
from evalfleet._tools.defaults import schema_defaults

if TYPE_CHECKING:
    from evalfleet_core.model.results import ToolRequest

_GZIP = b"\x1f"
_ABOUT_TOOLS = re.compile(rb'tool|function|partial_json|"bytes"')
_JSON = json.JSONDecoder()

Piece = tuple[Hashable, object, object]
"""Part of a tool request: what tells it from the reply's others, its name if given, and arguments."""


class Documents:
    """The JSON documents of a reply: one, one to a line, server-sent events, or Amazon's event frames.

    The form is told from the first byte, since local servers are careless about the content type.
    """

    def __init__(self) -> None:
        self._pending = bytearray()
        self._first = b""
        self._unzip: Any = None

    def feed(self, chunk: bytes) -> Iterator[Any]:
        """Yield the documents that this chunk completes, leaving out some that are not about tools."""
        if not (self._first or self._unzip) and chunk.startswith(_GZIP):
            self._unzip = zlib.decompressobj(wbits=31)
        with suppress(zlib.error):  # The client will say so.
            self._pending += self._unzip.decompress(chunk) if self._unzip else chunk
        self._first = self._first or bytes(self._pending.lstrip()[:1])
        split = {b"{": self._values, b"[": self._values, b"\0": self._frames}.get(self._first, self._events)
        for document in split():
            yield from document if isinstance(document, list) else [document]

    def _values(self) -> Iterator[Any]:
        if not (b"\n" in self._pending or self._pending.endswith((b"}", b"]"))):
            return
        text = self._pending.decode(errors="surrogateescape")
        with suppress(ValueError, RecursionError):
            while text := text.lstrip():
                document, end = _JSON.raw_decode(text)
                text = text[end:]
                yield document
        self._pending[:] = text.encode(errors="surrogateescape")

    def _events(self) -> Iterator[Any]:
        *lines, self._pending = self._pending.split(b"\n")
        # The last event need not end its line.
        if self._pending.endswith(b"}") and _parsed(self._pending.removeprefix(b"data:")):
            lines, self._pending = [*lines, self._pending], bytearray()
        for line in lines:
            if line.startswith(b"data:") and _ABOUT_TOOLS.search(line):
                yield _parsed(line[5:])

    def _frames(self) -> Iterator[Any]:
        while len(self._pending) >= (size := max(16, int.from_bytes(self._pending[:4]))):
            headers = int.from_bytes(self._pending[4:8])
            document = _parsed(self._pending[12 + headers : size - 4])
            del self._pending[:size]
            inner = _at(document, "bytes")
            yield _parsed(base64.b64decode(inner)) if isinstance(inner, str) else document


def _parsed(text: str | bytes | bytearray) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


@dataclass
class Asked:
    """A tool that the model asks for. In a stream, its arguments come after its name."""

    name: str
    arguments: Any
    defaults: dict[str, Any]

    def as_request(self) -> "ToolRequest":
        given = self.arguments
        parsed = _parsed(given or "{}") if isinstance(given, str) else given
        request: ToolRequest = {"name": self.name, "args": parsed if isinstance(parsed, dict) else str(given)}
        if self.defaults:
            request["defaults"] = self.defaults
        return request


class ToolRequests:
    """The tools that one reply asks for."""

    def __init__(self, request_body: Mapping[str, Any]) -> None:
        self._offered = [request_body.get(key) for key in ("tools", "functions", "toolConfig")]
        self._documents = Documents()
        self._asked: dict[Hashable, Asked] = {}

    def feed(self, chunk: bytes) -> Iterator[Asked]:
        """Yield each tool that this chunk is the first to name."""
        for document in self._documents.feed(chunk):
            for key, name, arguments in _pieces(document) if isinstance(document, dict) else ():
                asked = self._asked.get(key)
                if isinstance(name, str) and name and (asked is None or asked.name != name):
                    asked = self._asked[key] = Asked(name, "", schema_defaults(_schema(self._offered, name)))
                    yield asked
                if asked and isinstance(arguments, _More):
                    asked.arguments = (
                        asked.arguments if isinstance(asked.arguments, str) else ""
                    ) + arguments
                elif asked and arguments:
                    asked.arguments = arguments


class _More(str):
    """A further piece of a streamed call's arguments."""


def _more(text: object) -> object:
    return _More(text) if isinstance(text, str) and text else text


def _pieces(document: dict[str, Any]) -> Iterator[Piece]:
    for key, read in _READERS.items():
        if key in document:
            yield from read(document)


def _of_openai_chat(document: dict[str, Any]) -> Iterator[Piece]:
    for choice in dicts(document["choices"]):
        yield from _whole_calls(choice.get("message"))
        if not (delta := choice.get("delta")):
            continue
        for call in dicts(_at(delta, "tool_calls")):
            key = repr((choice.get("index"), call.get("index", call.get("id"))))
            yield key, _at(call, "function", "name"), _more(_at(call, "function", "arguments"))
        if call := _at(delta, "function_call"):
            yield "function_call", _at(call, "name"), _more(_at(call, "arguments"))


def _of_openai_items(items: object) -> Iterator[Piece]:
    for item in dicts(items):
        if item.get("type") in ("function_call", "custom_tool_call"):
            yield str(item.get("call_id")), item.get("name"), item.get("arguments") or item.get("input")


def _of_anthropic(document: dict[str, Any]) -> Iterator[Piece]:
    for block in dicts(document["content"]):
        if block.get("type") == "tool_use":
            yield object(), block.get("name"), block.get("input")


def _of_anthropic_start(event: dict[str, Any]) -> Iterator[Piece]:
    if _at(event, "content_block", "type") == "tool_use":
        yield _block_index(event), _at(event, "content_block", "name"), _at(event, "content_block", "input")


def _of_bedrock_start(event: dict[str, Any]) -> Iterator[Piece]:
    if name := _at(event, "start", "toolUse", "name"):
        yield _block_index(event), name, None


def _of_block_delta(event: dict[str, Any]) -> Iterator[Piece]:
    """Read more of a call's arguments, in Anthropic's stream or in Bedrock's."""
    if text := _at(event, "delta", "partial_json") or _at(event, "delta", "toolUse", "input"):
        yield _block_index(event), None, _more(text)


def _block_index(event: dict[str, Any]) -> str:
    return repr(event.get("index", event.get("contentBlockIndex")))


def _of_output(document: dict[str, Any]) -> Iterator[Piece]:
    """Read a whole reply of OpenAI's responses or of Bedrock's converse."""
    yield from _of_openai_items(document["output"])
    for block in dicts(_at(document, "output", "message", "content")):
        yield object(), _at(block, "toolUse", "name"), _at(block, "toolUse", "input")


def _of_gemini(document: dict[str, Any]) -> Iterator[Piece]:
    for candidate in dicts(document["candidates"]):
        for part in dicts(_at(candidate, "content", "parts")):
            yield object(), _at(part, "functionCall", "name"), _at(part, "functionCall", "args")


_READERS: dict[str, Callable[[dict[str, Any]], Iterator[Piece]]] = {
    "choices": _of_openai_chat,
    "message": lambda document: _whole_calls(document["message"]),  # Ollama, Cohere
    "item": lambda document: _of_openai_items([document["item"]]),
    "response": lambda document: _of_openai_items(_at(document, "response", "output")),
    "output": _of_output,
    "content": _of_anthropic,
    "content_block": _of_anthropic_start,
    "start": _of_bedrock_start,
    "delta": _of_block_delta,
    "candidates": _of_gemini,
}
"""How to read a document that has each key."""


def _whole_calls(message: object) -> Iterator[Piece]:
    calls = [call.get("function") or call.get("custom") for call in dicts(_at(message, "tool_calls"))]
    for call in dicts([*calls, _at(message, "function_call")]):
        yield object(), call.get("name"), call.get("arguments") or call.get("input")


def _schema(offered: object, name: str) -> object:
    """Find a tool's parameters in a request's list of tools, in any provider's nesting."""
    if isinstance(offered, dict) and offered.get("name") == name:
        found = (offered.get(key) for key in ("parameters", "input_schema", "parametersJsonSchema"))
        return next(filter(None, found), _at(offered, "inputSchema", "json"))
    if isinstance(offered, dict):
        offered = [] if "name" in offered else list(offered.values())
    for each in offered if isinstance(offered, list) else ():
        if isinstance(each, dict | list) and (schema := _schema(each, name)):
            return schema
    return None
