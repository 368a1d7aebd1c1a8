"""The stored form of a trace. No other module knows what the column `traces.spans` holds."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import func

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Span
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.schema import traces

STORED_BYTES = func.length(traces.c.spans)
JSON_BYTES = STORED_BYTES
"""The length of a stored trace's `as_json`, by which a page is bounded."""


class Encoded(NamedTuple):
    """A trace that is ready to store."""

    spans: Sequence[Span]
    stored: str
    json_bytes: int


def encode(spans: Sequence[Span]) -> Encoded:
    text = to_json(spans)
    return Encoded(spans, text, len(text))


def encode_commit(items: Iterable[tuple[str, str]], evidence: str) -> Encoded:
    """Encode spans that are JSON already, as a worker sends them. They are parsed once, and not written again."""
    text = f"[{','.join(text for _, text in items)}]"
    try:
        return Encoded(json.loads(text), text, len(text))
    except (ValueError, RecursionError):
        raise Invalid("Each of a result's spans must be JSON.") from None


def as_json(stored: str) -> str:
    """Return a stored trace as a JSON array of its spans, for passing on unparsed."""
    return stored


def decode(stored: str) -> list[Span]:
    spans: list[Span] = json.loads(as_json(stored))
    return spans
