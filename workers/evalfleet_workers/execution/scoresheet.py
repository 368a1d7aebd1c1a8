"""Gathering what a trial's scorers gave."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from evalfleet import _spans
from evalfleet import _wire as wire
from evalfleet._ids import new_span_id
from evalfleet._scorer import read_scores
from evalfleet._values import clip, redact, storable

_MAX_COMMENT_CHARS = 16_000
_MAX_METADATA_BYTES = 64_000


class Scoresheet:
    def __init__(self, pinned: Mapping[str, wire.PinnedScorer], errors: Mapping[str, str]) -> None:
        self._pinned = pinned
        self.scores: dict[str, float | None] = {}
        self.details: dict[str, wire.ScoreDetail] = {}
        self.errors = dict(errors)
        self.owners: dict[str, str] = {}

    def enter(self, scorer: str, returned: Any) -> None:
        scores, errors = read_scores(scorer, returned)
        for name in (*scores, *errors):
            if name != scorer and (name in self._pinned or name in self.owners):
                self.errors[scorer] = f"It gave a score named {name!r}, and so does another scorer."
                continue
            if name != scorer:
                self.owners[name] = scorer
            if name in errors:
                self.errors[name] = redact(errors[name])
                continue
            score = scores[name]
            self.scores[name] = score.value
            self.details[name] = {"scorer": scorer, "scorer_version": self._pinned[scorer]["version"]}
            if score.comment is not None:
                self.details[name]["comment"] = clip(score.comment, _MAX_COMMENT_CHARS)
            if score.metadata is not None:
                self.details[name]["metadata"] = storable(score.metadata, _MAX_METADATA_BYTES).value

    def spans(self, root_span_id: str) -> Iterator[wire.Span]:
        moment_ns = time.time_ns()
        for name, value in self.scores.items():
            if value is None:
                continue
            detail = self.details[name]
            attributes = {
                _spans.TYPE: "score",
                _spans.SCORE_NAME: name,
                _spans.SCORE_VALUE: value,
                _spans.SCORER_ID: self._pinned[detail["scorer"]]["scorer_id"],
                _spans.SCORER_VERSION: detail["scorer_version"],
            }
            if "comment" in detail:
                attributes[_spans.SCORE_COMMENT] = detail["comment"]
            yield {
                "span_id": new_span_id(),
                "parent_span_id": root_span_id,
                "name": f"score.{name}",
                "start_ns": moment_ns,
                "end_ns": moment_ns,
                "status": "ok",
                "attributes": attributes,
            }
