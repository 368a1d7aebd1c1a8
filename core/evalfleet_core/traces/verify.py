"""The spans that a result's trace must hold: a root, as many as it declares, and one for each score."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evalfleet_core.base.ids import new_span_id
from evalfleet_core.model.experiments import PinnedScorer
from evalfleet_core.model.results import ScoreDetail, Span
from evalfleet_core.model.working import Receipt
from evalfleet_core.traces import attributes as attrs


class Fault(NamedTuple):
    """Something that is wrong with a result's trace."""

    reason: str
    may_arrive: bool
    """Whether waiting could mend it."""


def find_fault(receipt: Receipt, spans: Sequence[Span], versions: Mapping[str, int]) -> Fault | None:
    """Return what is wrong with a result's trace. `versions` has the pinned version of each scorer, by id."""
    if not any(span["parent_span_id"] is None for span in spans):
        return Fault("its trace has no root span" if spans else "its trace is missing", True)
    if len(spans) < receipt["span_count"]:
        return Fault(f"its trace has {len(spans)} of {receipt['span_count']} spans", True)
    cited = {a[attrs.SCORE_NAME]: a for span in spans if attrs.SCORE_NAME in (a := span["attributes"])}
    for name in receipt["scores"]:
        if name not in cited:
            return Fault(f"its score {name!r} has no span", True)
        version = cited[name].get(attrs.SCORER_VERSION)
        pinned = versions.get(cited[name].get(attrs.SCORER_ID, ""))
        if pinned is None:
            return Fault(f"its score {name!r} cites a scorer that the experiment did not pin", False)
        if version != pinned:
            return Fault(f"its score {name!r} cites scorer version {version}, not the pinned {pinned}", False)
    return None


def score_spans(
    scores: Mapping[str, float | None],
    details: Mapping[str, ScoreDetail],
    pinned: Mapping[str, PinnedScorer],
    root_span_id: str,
    moment_ns: int,
) -> Iterator[Span]:
    """Yield a span for each score that has a value, citing its scorer's version."""
    for name, value in scores.items():
        if value is None:
            continue
        detail = details[name]
        attributes = {
            attrs.TYPE: "score",
            attrs.SCORE_NAME: name,
            attrs.SCORE_VALUE: value,
            attrs.SCORER_ID: pinned[detail["scorer"]]["scorer_id"],
            attrs.SCORER_VERSION: detail["scorer_version"],
        }
        if "comment" in detail:
            attributes[attrs.SCORE_COMMENT] = detail["comment"]
        yield {
            "span_id": new_span_id(),
            "parent_span_id": root_span_id,
            "name": f"score.{name}",
            "start_ns": moment_ns,
            "end_ns": moment_ns,
            "status": "ok",
            "attributes": attributes,
        }
