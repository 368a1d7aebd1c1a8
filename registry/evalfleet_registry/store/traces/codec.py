"""The stored form of a trace, and of the evidence that goes with it. No other module knows what those columns hold.

A trace's text is the JSON array of its pooled spans, and then each pool entry's id and recipe, all parted by NUL. It is
compressed into `traces.packed`. A row whose `spans` is not empty is from before that, and has its whole array there.

Long evidence keeps its head in `results.evidence`, for previews, and the rest is compressed into `evidence_rest`. Its
trace is then compressed against it, so that a tool's result is stored once. That way round, because a result never
changes and outlives its trace.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import func, select

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Span
from evalfleet_core.traces import pool
from evalfleet_core.traces.pool import Pool
from evalfleet_registry.refusals import Invalid
from evalfleet_registry.store.schema import results, traces
from evalfleet_registry.store.traces.compression import compress, decompress

EVIDENCE_HEAD_CHARS = 4000

STORED_BYTES = func.length(traces.c.spans) + func.coalesce(func.length(traces.c.packed), 0)
WHOLE_BYTES = func.coalesce(traces.c.whole_bytes, func.length(traces.c.spans))
"""About the length of a trace's whole JSON, by which a page is bounded."""
EVIDENCE_BYTES = func.coalesce(results.c.evidence_bytes, func.length(results.c.evidence))
EVIDENCE = results.c["evidence", "evidence_rest"]
"""The arguments of `evidence_text`."""
_ITS_RESULT = results.c.experiment_key == traces.c.experiment_key, results.c.number == traces.c.result_number
# Not a join, for which PostgreSQL might read every result of an experiment newer than its statistics.
STORED = select(
    *traces.c["trace_id", "spans", "packed"],
    *(select(column).where(*_ITS_RESULT).correlate(traces).scalar_subquery() for column in EVIDENCE),
)
"""The query of the rows that `decode` reads."""


class Encoded(NamedTuple):
    """A trace that is ready to store."""

    spans: Sequence[Span]
    packed: bytes
    text_bytes: int
    whole_bytes: int
    evidence_rest: bytes | None
    """Its result's evidence past the head, if that was long enough for the trace to be compressed against it."""

    def columns(self, result_number: int | None) -> dict[str, object]:
        against = None if self.evidence_rest is None else result_number
        return {"spans": "", "packed": self.packed, "whole_bytes": self.whole_bytes, "result_number": against}

    def evidence_columns(self, evidence: str) -> dict[str, object]:
        if self.evidence_rest is None:
            return {"evidence": evidence, "evidence_rest": None, "evidence_bytes": None}
        head = evidence[:EVIDENCE_HEAD_CHARS]
        return {"evidence": head, "evidence_rest": self.evidence_rest, "evidence_bytes": len(evidence)}


class StoredTrace(NamedTuple):
    """A trace as it was read. It is small, and its spans are made whole one at a time."""

    pooled_json: str
    """The JSON array of its pooled spans, for passing on unparsed."""
    pool: Pool
    text_bytes: int

    @classmethod
    def empty(cls) -> "StoredTrace":
        return cls("[]", Pool({}), 0)

    def pooled_spans(self) -> list[Span]:
        spans: list[Span] = json.loads(self.pooled_json)
        return spans

    def whole_json(self, spans: Iterable[Span]) -> Iterator[str]:
        """Yield in pieces the JSON array of these of its spans, whole."""
        yield "["
        for index, span in enumerate(spans):
            yield "," * bool(index) + to_json(self.pool.whole(span))
        yield "]"


def encode(spans: Sequence[Span], entries: Mapping[str, str] = {}, evidence: str = "") -> Encoded:
    return _encoded(spans, to_json(spans), entries, evidence)


def encode_commit(items: Iterable[tuple[str, str]], evidence: str) -> Encoded:
    """Encode the spans and entries that a worker sends. They are parsed once, and not written again."""
    texts, entries = pool.split(items)
    text = f"[{','.join(texts)}]"
    try:
        spans = json.loads(text)
    except (ValueError, RecursionError):
        raise Invalid("Each of a result's spans must be JSON.") from None
    if any("\0" in part for part in chain(*entries.items())) or not Pool(entries).is_sound(spans):
        raise Invalid("A result's spans must be objects, with every pooled text that they refer to.")
    return _encoded(spans, text, entries, evidence)


def _encoded(spans: Sequence[Span], pooled_json: str, entries: Mapping[str, str], evidence: str) -> Encoded:
    text = "\0".join((pooled_json, *chain(*entries.items())))
    whole_bytes = len(pooled_json) + (sum(map(pool.pooled_chars, spans)) if entries else 0)
    if len(evidence) <= EVIDENCE_HEAD_CHARS:
        return Encoded(spans, compress(text), len(text), whole_bytes, None)
    rest = compress(evidence[EVIDENCE_HEAD_CHARS:])
    return Encoded(spans, compress(text, _as_known(evidence)), len(text), whole_bytes, rest)


def decode(row: Sequence[Any]) -> StoredTrace:
    """Read a row of `STORED`. This raises ValueError if it is damaged."""
    _, plain, packed, head, rest = row
    if plain and not _is_array(plain):  # It has no checksum.
        raise ValueError("It is not a JSON array.")
    text = plain or decompress(packed or b"", _as_known(evidence_text(head or "", rest)))
    pooled_json, *others = text.split("\0")
    return StoredTrace(pooled_json, Pool(dict(zip(others[::2], others[1::2], strict=True))), len(text))


def _as_known(evidence: str) -> str:
    """Return what a trace is compressed against. Stored traces depend on every character of it.

    A prompt holds a structured result as JSON within a string, compact or spaced, so those forms are added.
    """
    if '"result":{' not in evidence and '"result":[' not in evidence:
        return evidence
    quoted = evidence.replace("\\", "\\\\").replace('"', '\\"')
    spaced = quoted.replace('":', '": ').replace(',\\"', ', \\"').replace("},{", "}, {")
    return spaced + quoted + evidence


def _is_array(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except (ValueError, RecursionError):
        return False


def evidence_text(head: str, rest: bytes | None) -> str:
    return head if rest is None else head + decompress(rest)
