"""Answers that may be too large to hold, such as a long trace with every prompt whole."""

from collections.abc import Iterable
from itertools import chain, islice

from fastapi import Response
from fastapi.responses import StreamingResponse

from evalfleet_core.base.batches import batched

_CHUNK_CHARS = 1_000_000


def streamed(pieces: Iterable[str], media_type: str = "application/json") -> Response:
    """Answer with text that is made only as the client takes it. A short one goes out at once, with its length."""
    chunks = map("".join, batched(pieces, len, _CHUNK_CHARS))
    first = list(islice(chunks, 2))
    if len(first) < 2:
        return Response("".join(first), media_type=media_type)
    return StreamingResponse(chain(first, chunks), media_type=media_type)
