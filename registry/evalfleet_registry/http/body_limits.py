"""Bounds on request bodies. Routes get a body that is already decoded, and whose JSON is safe to parse and store."""

import base64
import binascii
import gzip
import io
import json
import math
import re
import zlib
from array import array
from itertools import accumulate

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalfleet_core.model.uploads import MAX_PART_BYTES, UPLOAD_HEADER
from evalfleet_registry.http.responses import problem, store_away
from evalfleet_registry.refusals import Invalid, Refusal, TooLarge, Unsupported
from evalfleet_registry.store import uploads
from evalfleet_registry.store.db.database import STORE_ERRORS, outage_cause

_MIB = 2**20
_LIMITS = {
    r".*/(search|stats/query|traces/read)": _MIB // 4,
    # A worker cuts each trial down to a fraction of this, so no result of its is refused.
    r"/fleet/v1/sync": 256 * _MIB,
    r"/fleet/v1/snapshots/.*": 2 * _MIB,
    r"/fleet/v1/uploads/.*": MAX_PART_BYTES,
    r"/otel/v1/traces|.*/(cases|results|records|bulk)|.*/records/[^/]+": 64 * _MIB,
    r".*/(experiments|outside|baseline|sessions)|/eval/v1/(experiments|datasets|scorers)(/[^/]+)?": 16 * _MIB,
    r".*": _MIB,
}
"""By the first pattern that a path fits: queries, then users' values, then configs, and last what holds only ids."""
MAX_DEPTH = 128
"""Room for a value of the SDK's greatest depth inside any request."""

_SYNC = "/fleet/v1/sync"
_SNAPSHOTS = "/fleet/v1/snapshots/"
_JSON_ONLY = ("/eval/", "/agent/")
_INLINE_BYTES = 100_000

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_NUMBER_SHAPES = bytes.maketrans(b"123456789E", b"000000000e")
_DOUBTFUL_NUMBERS = (b"N", b"I", b"e000", b"0" * 200)


class BodyLimits:
    """Middleware that reads, decodes and checks each body before a route sees it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        try:
            pending = [await _accept(scope, receive)]
        except ClientDisconnect:
            return None
        except Refusal as refusal:
            return await problem(refusal.status, refusal.code, str(refusal))(scope, receive, send)
        except STORE_ERRORS as error:
            if (cause := outage_cause(error)) is None:
                raise
            return await store_away(cause)(scope, receive, send)

        async def replay() -> Message:
            return {"type": "http.request", "body": pending.pop()} if pending else await receive()

        return await self._app(scope, replay, send)


def max_bytes(path: str) -> int:
    return next(limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, path, re.DOTALL))


async def _accept(scope: Scope, receive: Receive) -> bytes:
    path, headers = scope["path"], Headers(scope=scope)
    limit = max_bytes(path)
    encodings = _encodings(headers.get("content-encoding", ""))
    too_large = "compressed_payload_too_large" if "gzip" in encodings else "payload_too_large"
    body = await _read(receive, int(headers.get("content-length", 0)), limit, too_large)
    if upload := headers.get(UPLOAD_HEADER):
        body = await _joined(scope, upload, limit, too_large)
    if encodings:
        body = await run_in_threadpool(_decode, body, encodings, limit)
    if encodings or upload:
        kept = (pair for pair in scope["headers"] if pair[0] not in (b"content-encoding", b"content-length"))
        scope["headers"] = [*kept, (b"content-length", b"%d" % len(body))]
    # A sync holds its users' values as text, and scanning it would tax every trial.
    if not body or path == _SYNC or path.startswith(_SNAPSHOTS):
        return body
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type.endswith("json"):
        if len(body) < _INLINE_BYTES:
            _check_json(body)
        else:
            await run_in_threadpool(_check_json, body)
    elif path.startswith(_JSON_ONLY):
        raise Unsupported(f"The body's Content-Type must be application/json, not {media_type!r}.")
    return body


def _encodings(header: str) -> list[str]:
    encodings = [name for part in header.lower().split(",") if (name := part.strip()) not in ("", "identity")]
    if encodings not in ([], ["gzip"], ["base64"], ["gzip", "base64"]):
        raise Unsupported(
            f"Content-Encoding may be `gzip`, `base64` or `gzip, base64`, not {header!r}.",
            "unsupported_content_encoding",
        )
    return encodings


async def _read(receive: Receive, declared: int, limit: int, code: str) -> bytes:
    chunks, size = [], 0
    while max(declared, size) <= limit:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if not message.get("more_body") and size <= limit:
            return b"".join(chunks)
    raise _too_large(limit, code)


async def _joined(scope: Scope, upload: str, limit: int, code: str) -> bytes:
    if not (named := re.fullmatch("([0-9a-f]{32})/([0-9]{1,18})", upload)):
        raise Refusal(f"{UPLOAD_HEADER} must be an upload's id, a slash, and its length in bytes.")
    if int(named[2]) > limit:
        raise _too_large(limit, code)
    return await run_in_threadpool(uploads.take, scope["app"].state.database, named[1], int(named[2]))


def _too_large(limit: int, code: str, when: str = "") -> TooLarge:
    return TooLarge(f"The request's body is over {limit / _MIB:g} MiB{when}. Send less at a time.", code)


def _decode(body: bytes, encodings: list[str], limit: int) -> bytes:
    if "base64" in encodings:
        try:
            body = base64.b64decode(body.translate(None, b"\r\n"), validate=True)
        except binascii.Error as error:
            raise Refusal(f"The body is not base64: {error}.", "invalid_base64") from None
    if "gzip" in encodings:
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise Refusal(f"The body is not gzip: {error}.", "invalid_gzip") from None
        if len(body) > limit:
            raise _too_large(limit, "decompressed_payload_too_large", " once decompressed")
    return body


def _check_json(body: bytes) -> None:
    """Refuse what Python's parser would take and the store could not, without parsing an ordinary body twice."""
    if b"\0" in body or not _is_utf8(body):
        raise Refusal("The body is not JSON in UTF-8.", "invalid_json")
    outside_strings = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = array("b", outside_strings.translate(_STEPS, _NOT_BRACKETS))
    if any(map(MAX_DEPTH.__lt__, accumulate(steps))):
        raise Invalid(f"The body is nested more than {MAX_DEPTH} levels deep.")
    shapes = outside_strings.translate(_NUMBER_SHAPES, b"+")
    if any(shape in shapes for shape in _DOUBTFUL_NUMBERS):
        try:
            json.loads(body, parse_constant=_finite, parse_float=_finite)
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON: {error}.", "invalid_json") from None


def _is_utf8(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeDecodeError:
        return False
    return True


def _finite(text: str) -> None:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
