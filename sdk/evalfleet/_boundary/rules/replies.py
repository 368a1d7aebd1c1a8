"""Reading a model's reply as it arrives, whole or streamed: what it says, and the tools that it asks for."""

import base64
import json
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from evalfleet._boundary.rules.models import dicts
from evalfleet._tools.defaults import schema_defaults

if TYPE_CHECKING:
    from evalfleet_core.model.results import ToolRequest

_GZIP = b"\x1f"
_ABOUT_TOOLS = re.compile(rb'tool|function|partial_json|"bytes"')
_JSON = json.JSONDecoder()


class Piece(NamedTuple):
    """Some or all of one part of a reply."""

    key: Hashable
    """What tells the part from the reply's others."""
    kind: str
    """`text`, `reasoning` or `tool_call`."""
    value: object
    """The text, or a call's arguments. It replaces what came before, unless it is `More`."""
    name: object = None
    call_id: object = None
    choice: int = 0


class More(str):
    """A further piece of a streamed text, or of a streamed call's arguments."""


class Documents:
    """The JSON documents of a reply: one, one to a line, server-sent events, or Amazon's event frames.

    The form is told from the first byte, since local servers are careless about the content type.
    """

    def __init__(self, wanted: re.Pattern[bytes] | None = None) -> None:
        self._wanted = wanted
        self._pending = bytearray()
        self._first = b""
        self._unzip: Any = None

    def feed(self, chunk: bytes) -> Iterator[Any]:
        """Yield the documents that this chunk completes, leaving out events that `wanted` does not match."""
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
        if self._pending.endswith(b"}") and parsed(self._pending.removeprefix(b"data:")):
            lines, self._pending = [*lines, self._pending], bytearray()
        for line in lines:
            if line.startswith(b"data:") and (self._wanted is None or self._wanted.search(line)):
                yield parsed(line[5:])

    def _frames(self) -> Iterator[Any]:
        while len(self._pending) >= (size := max(16, int.from_bytes(self._pending[:4]))):
            headers = int.from_bytes(self._pending[4:8])
            document = parsed(self._pending[12 + headers : size - 4])
            del self._pending[:size]
            inner = at(document, "bytes")
            with suppress(ValueError):
                document = parsed(base64.b64decode(inner)) if isinstance(inner, str) else document
            yield document


def parsed(text: str | bytes | bytearray) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def at(value: Any, *keys: str) -> Any:
    """Return what nested objects hold under these keys, or None."""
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
        read = parsed(given or "{}") if isinstance(given, str) else given
        request: ToolRequest = {"name": self.name, "args": read if isinstance(read, dict) else str(given)}
        if self.defaults:
            request["defaults"] = self.defaults
        return request


class ToolRequests:
    """The tools that one reply asks for."""

    def __init__(self, request_body: Mapping[str, Any]) -> None:
        self._offered = list(map(request_body.get, ("tools", "functions", "toolConfig")))
        self._documents: Documents | None = None
        self._asked: dict[Hashable, Asked] = {}

    def feed(self, chunk: bytes) -> Iterator[Asked]:
        """Yield each tool that this chunk is the first to name."""
        self._documents = self._documents or Documents(_ABOUT_TOOLS)  # Most replies are never fed.
        for document in self._documents.feed(chunk):
            for key, kind, arguments, name, _, _ in pieces(document):
                if kind != "tool_call":
                    continue
                asked = self._asked.get(key)
                if isinstance(name, str) and name and (asked is None or asked.name != name):
                    asked = self._asked[key] = Asked(name, "", schema_defaults(_schema(self._offered, name)))
                    yield asked
                if asked and isinstance(arguments, More):
                    asked.arguments = (
                        asked.arguments if isinstance(asked.arguments, str) else ""
                    ) + arguments
                elif asked and arguments:
                    asked.arguments = arguments


def pieces(document: object) -> Iterator[Piece]:
    """Read one document of any provider's reply."""
    if isinstance(document, dict):
        for key, read in _READERS.items():
            if document.get(key):
                yield from read(document)


def _more(text: object) -> object:
    return More(text) if isinstance(text, str) and text else text


def _said(key: Hashable, text: object, thought: object = None, choice: int = 0) -> Iterator[Piece]:
    """Yield more of a part's reasoning and of its text."""
    for kind, value in (("reasoning", thought), ("text", text)):
        if value and isinstance(value, str):
            yield Piece((kind, key, choice), kind, More(value), choice=choice)


def _choice(choice: dict[str, Any]) -> int:
    return index if isinstance(index := choice.get("index"), int) else 0


def _of_message(message: object, choice: int = 0, *, is_delta: bool = False) -> Iterator[Piece]:
    """Read a message of OpenAI's chat, Ollama or Cohere, or a streamed piece of one."""
    if not isinstance(message, dict):
        return
    thought = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    text = message.get("content") or message.get("refusal") or at(message, "audio", "transcript")
    for block in [text] if isinstance(text, dict) else dicts(text):
        yield from _said(None, block.get("text"), block.get("thinking"), choice)
    yield from _said(None, text, thought, choice)
    calls = dicts(message.get("tool_calls"))
    if message.get("function_call"):
        calls.append({"function": message["function_call"]})
    for call in calls:
        function = call.get("function") or call.get("custom")
        arguments = at(function, "arguments") or at(function, "input")
        key = repr((choice, call.get("index", call.get("id")))) if is_delta else object()
        value = _more(arguments) if is_delta else arguments
        yield Piece(key, "tool_call", value, at(function, "name"), call.get("id"), choice)


def _of_openai_chat(document: dict[str, Any]) -> Iterator[Piece]:
    for choice in dicts(document["choices"]):
        index = _choice(choice)
        if delta := choice.get("delta"):
            yield from _of_message(delta, index, is_delta=True)
        elif message := choice.get("message"):
            yield from _of_message(message, index)
        else:
            yield from _said(None, choice.get("text"), choice=index)


def _of_openai_items(items: object) -> Iterator[Piece]:
    for item in dicts(items):
        kind = item.get("type")
        if kind in ("function_call", "custom_tool_call"):
            arguments, call_id = item.get("arguments") or item.get("input"), item.get("call_id")
            yield Piece(str(call_id), "tool_call", arguments, item.get("name"), call_id)
        elif kind in ("message", "reasoning"):
            blocks = dicts(item.get("content")) or dicts(item.get("summary"))
            if text := "".join(str(block.get("text") or block.get("refusal") or "") for block in blocks):
                kind = "text" if kind == "message" else kind
                yield Piece((kind, str(item.get("id")), 0), kind, text)


def _of_response(document: dict[str, Any]) -> Iterator[Piece]:
    """Read an event of OpenAI's responses, or a reply of Ollama's generate."""
    yield from _of_openai_items(at(document, "response", "output"))
    yield from _said(None, document["response"])


def _of_blocks(blocks: object) -> Iterator[Piece]:
    """Read the blocks of a whole reply of Anthropic's or of Bedrock's converse."""
    for block in dicts(blocks):
        yield from _of_block(object(), block)


def _of_block(key: Hashable, block: object) -> Iterator[Piece]:
    if not isinstance(block, dict):
        return
    if use := block if block.get("type") == "tool_use" else block.get("toolUse"):
        call_id = at(use, "id") or at(use, "toolUseId")
        yield Piece(key, "tool_call", _more(at(use, "input")), at(use, "name"), call_id)
    elif arguments := block.get("partial_json"):
        yield Piece(key, "tool_call", _more(arguments))
    else:
        thought = at(block, "reasoningContent", "reasoningText") or block.get("reasoningContent")
        yield from _said(key, block.get("text"), block.get("thinking") or at(thought, "text"))


def _of_block_event(event: dict[str, Any], field: str) -> Iterator[Piece]:
    """Read the start of a block, or more of one, in Anthropic's stream or in Bedrock's."""
    return _of_block(repr(event.get("index", event.get("contentBlockIndex"))), event[field])


def _of_delta(event: dict[str, Any]) -> Iterator[Piece]:
    if event.get("type") == "response.output_text.delta":
        yield from _said(str(event.get("item_id")), event["delta"])
    elif said := at(event, "delta", "message", "content"):  # Cohere
        yield from _said(None, at(said, "text"), at(said, "thinking"))
    else:
        yield from _of_block_event(event, "delta")


def _of_output(document: dict[str, Any]) -> Iterator[Piece]:
    """Read a whole reply of OpenAI's responses or of Bedrock's converse."""
    yield from _of_openai_items(document["output"])
    yield from _of_blocks(at(document, "output", "message", "content"))


def _of_gemini(document: dict[str, Any]) -> Iterator[Piece]:
    for candidate in dicts(document["candidates"]):
        index = _choice(candidate)
        for part in dicts(at(candidate, "content", "parts")):
            if call := part.get("functionCall"):
                yield Piece(object(), "tool_call", at(call, "args"), at(call, "name"), at(call, "id"), index)
            elif part.get("thought"):
                yield from _said(None, None, part.get("text"), index)
            else:
                yield from _said(None, part.get("text"), choice=index)


_READERS: dict[str, Callable[[dict[str, Any]], Iterator[Piece]]] = {
    "choices": _of_openai_chat,
    "message": lambda document: _of_message(document["message"]),
    "item": lambda document: _of_openai_items([document["item"]]),
    "response": _of_response,
    "output": _of_output,
    "content": lambda document: _of_blocks(document["content"]),
    "content_block": lambda event: _of_block_event(event, "content_block"),
    "start": lambda event: _of_block_event(event, "start"),
    "delta": _of_delta,
    "candidates": _of_gemini,
    "generation": lambda document: _said(None, document["generation"]),  # Llama, on Bedrock
}
"""How to read a document that has each key."""


def _schema(offered: object, name: str) -> object:
    """Find a tool's parameters in a request's list of tools, in any provider's nesting."""
    if isinstance(offered, dict) and offered.get("name") == name:
        found = (offered.get(key) for key in ("parameters", "input_schema", "parametersJsonSchema"))
        return next(filter(None, found), at(offered, "inputSchema", "json"))
    if isinstance(offered, dict):
        offered = [] if "name" in offered else list(offered.values())
    for each in offered if isinstance(offered, list) else ():
        if isinstance(each, dict | list) and (schema := _schema(each, name)):
            return schema
    return None
