"""A trace as rows, each with a bar on the trace's own time scale."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalfleet_core.base.figures import as_text, safe
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.model_calls import SCOPE, ModelCall, is_model_span
from evalfleet_core.traces.pool import Pool
from evalfleet_core.traces.repeats import Folded, is_tool
from evalfleet_core.traces.tree import Node
from evalfleet_registry.viewer.pages import Paged, paged

PER_PAGE = 150
_CHARS_PER_VALUE = 600
_CHARS_PER_SPAN = 2400
_REPEATS_LISTED = 5
_STAMPS = (names.EXPERIMENT_ID, names.CASE_ID)
_FLAGS = {names.STUBBED: "stubbed", names.BLOCKED: "blocked", names.UNFINISHED: "unfinished"}


class Bar(NamedTuple):
    """One span's row."""

    span: Span
    depth: int
    kind: str
    start_s: float
    duration_s: float
    left_percent: float
    width_percent: float
    call: ModelCall | None
    flags: list[str]
    details: list[tuple[str, str]]
    repeats: list[tuple[str, str]]
    """The library and the id of each other span of the same call."""


class Waterfall(NamedTuple):
    """One page of a trace's rows, and their time scale."""

    page: Paged
    counts: dict[str, int]
    """Of each kind of span that the rows can be limited to."""
    duration_s: float
    waited_s: float
    """From the trace's start to the scale's."""


def waterfall(nodes: Sequence[Node], trace: Folded, pool: Pool, only: str | None, number: int) -> Waterfall:
    # The queue, and the root's wait for a runner, would squeeze a short trial into a corner.
    first_ns = min((node.span["start_ns"] for node in nodes), default=0)
    working = (span for span, *_ in nodes if span["name"] not in (names.ROOT, names.QUEUE))
    start_ns = min((span["start_ns"] for span in working), default=first_ns)
    end_ns = max((max(node.span["start_ns"], node.span["end_ns"]) for node in nodes), default=0)
    by_kind = {
        "model": [node for node in nodes if _is_model(node.span, trace)],
        "tool": [node for node in nodes if is_tool(node.span)],
        "failed": [node for node in nodes if node.span["status"] == "error"],
    }
    page = paged(by_kind.get(only or "", nodes), number, PER_PAGE)
    bars = [_bar(node, trace, pool, start_ns, max(1, end_ns - start_ns)) for node in page.rows]
    counts = {kind: len(found) for kind, found in by_kind.items() if found}
    return Waterfall(page._replace(rows=bars), counts, (end_ns - start_ns) / 1e9, (start_ns - first_ns) / 1e9)


def _is_model(span: Span, trace: Folded) -> bool:
    return span["span_id"] in trace.calls or is_model_span(span["attributes"])


def _bar(node: Node, trace: Folded, pool: Pool, start_ns: int, whole_ns: int) -> Bar:
    span, call = node.span, trace.calls.get(node.span["span_id"])
    offset_ns, length_ns = span["start_ns"] - start_ns, max(0, span["end_ns"] - span["start_ns"])
    scoring = span["name"].startswith(("scorer.", "score."))
    return Bar(
        span,
        node.depth,
        "model" if _is_model(span, trace) else "tool" if is_tool(span) else "scoring" if scoring else "other",
        offset_ns / 1e9,
        length_ns / 1e9,
        round(100 * max(0, offset_ns) / whole_ns, 2),
        round(100 * max(0, length_ns + min(0, offset_ns)) / whole_ns, 2),
        call,
        [word for key, word in _FLAGS.items() if span["attributes"].get(key)],
        list(_details(pool.whole(span))),
        [
            (as_text(other["attributes"].get(SCOPE, other["name"])), other["span_id"])
            for other in trace.repeats.get(span["span_id"], [])[:_REPEATS_LISTED]
        ],
    )


def _details(span: Span) -> Iterator[tuple[str, str]]:
    """Yield as many attributes as a row has room for, the payloads first."""
    attributes = span["attributes"]
    details = {"error": span.get("status_message")} if span.get("status_message") else {}
    details |= {key: attributes[key] for key in (*names.INPUTS, *names.OUTPUTS) if key in attributes}
    details |= {key: value for key, value in attributes.items() if key not in _STAMPS}
    if events := span.get("events"):
        details["events"] = as_text(events)
    room = _CHARS_PER_SPAN
    for index, (key, value) in enumerate(details.items()):
        if room <= 0:
            yield "…", f"and {len(details) - index:,} more"
            return
        label, text = safe(key, 80), safe(as_text(value), _CHARS_PER_VALUE, multiline=True)
        room -= len(label) + len(text) + 20
        yield label, text
