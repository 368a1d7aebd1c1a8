"""Reading a reply as far as can still be taken back, and watching the rest for a break."""

import re

from evalfleet._boundary.incoming import Incoming
from evalfleet._boundary.rules import faults
from evalfleet._boundary.rules.faults import Fault
from evalfleet._boundary.rules.models import dicts
from evalfleet._boundary.rules.replies import Documents, at, parsed

_MAX_AHEAD_BYTES = 1_000_000
_MEDIA = ("audio/", "image/", "video/", "application/octet-stream")
_OVERLAP_BYTES = 80
_ERROR = re.compile(rb'"error"\s*:\s*\{|"type"\s*:\s*"error"')
_AMAZON_ERROR = re.compile(rb":exception-type\x07..([A-Za-z]+?Exception)", re.DOTALL)
_END = re.compile(
    rb'\[DONE\]|"(finish|stop)_reason"\s*:\s*"|"message_stop"|"response\.(completed|incomplete|failed)"'
    rb'|"done"\s*:\s*true|"error"\s*:\s*[{"]|"type"\s*:\s*"error"'
)
_OPENINGS = frozenset({"message_start", "response.created"})
_PREAMBLE = _OPENINGS | {
    *("ping", "content_block_start", "response.queued", "response.in_progress"),
    *("response.output_item.added", "response.content_part.added"),
}
_CUT_SHORT = Fault("failed", "A broken stream", "It ended before its last event.")


class Stream:
    """What a streamed reply has shown of its health."""

    def __init__(self) -> None:
        self._errors = Documents(_ERROR)
        self._tail = b""
        self.must_end = False
        """Whether it is of a form that marks its end."""
        self._has_ended = False

    def hear(self, chunk: bytes) -> Fault | None:
        """Return the fault that this chunk shows. An empty chunk is the reply's end."""
        if not chunk:
            return _CUT_SHORT if self.must_end and not self._has_ended else None
        recent = self._tail + chunk
        self._tail = recent[-_OVERLAP_BYTES:]
        self._has_ended = self._has_ended or _END.search(recent) is not None
        if named := _AMAZON_ERROR.search(recent):
            return faults.of_code(named[1].decode())
        documents = list(self._errors.feed(chunk))
        # Bedrock's invoke sends a model's own events in base64, where the pattern cannot see them.
        self._has_ended |= any(map(_is_amazons_last, documents))
        return next(filter(None, map(faults.of_event, documents)), None)


async def read_ahead(incoming: Incoming, is_streamed: bool) -> Fault | Stream | None:
    """Read a whole reply, or a stream up to its first content. Return its fault, or what must watch the rest."""
    kind = incoming.headers.get("content-type", "")
    if faults.may_be_fault(incoming.status):
        body = await _whole(incoming)
        return faults.of_reply(incoming.status, incoming.headers, body.decode(errors="replace"))
    if incoming.status >= 300 or kind.startswith(_MEDIA):
        return None
    if not (is_streamed or "stream" in kind or "ndjson" in kind):
        body = await _whole(incoming)
        return faults.of_event(parsed(body)) if b'"error"' in body and _ERROR.search(body) else None
    stream, documents, size = Stream(), Documents(), 0
    while size < _MAX_AHEAD_BYTES:
        chunk = await incoming.read_ahead()
        heard = list(documents.feed(chunk))
        is_plain = not (size == 0 and chunk.startswith(b"\x1f"))  # `http.client` leaves gzip to its caller.
        stream.must_end |= not (size or chunk) or (is_plain and any(map(_marks_its_end, heard)))
        if fault := stream.hear(chunk):
            return fault
        if not (chunk and is_plain and all(map(_is_preamble, heard))):
            break
        size += len(chunk)
    return stream


async def _whole(incoming: Incoming) -> bytes:
    chunks = []
    while chunk := await incoming.read_ahead():
        chunks.append(chunk)
    return b"".join(chunks)


def _marks_its_end(document: object) -> bool:
    is_chat = any("delta" in choice for choice in dicts(at(document, "choices")))
    return is_chat or str(at(document, "type")) in _OPENINGS or at(document, "done") is False


def _is_amazons_last(document: object) -> bool:
    return at(document, "type") == "message_stop" or bool(at(document, "amazon-bedrock-invocationMetrics"))


def _is_preamble(document: object) -> bool:
    """Say whether a stream's event only announces the reply."""
    if not isinstance(document, dict):
        return False
    if "choices" in document:
        return not any(
            choice.get("finish_reason")
            or choice.get("text")
            or any(
                value for delta in dicts([choice.get("delta")]) for k, value in delta.items() if k != "role"
            )
            for choice in dicts(document["choices"])
        )
    return str(document.get("type")) in _PREAMBLE or document.keys() - {"p"} == {"role"}
