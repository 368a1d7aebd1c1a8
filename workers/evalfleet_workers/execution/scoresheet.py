"""Gathering what a trial's scorers gave."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from evalfleet._declare.scorer import read_scores
from evalfleet_core.base.values import clip, redact, storable
from evalfleet_core.model.experiments import PinnedScorer
from evalfleet_core.model.results import ScoreDetail, Span
from evalfleet_core.traces.verify import score_spans

_MAX_COMMENT_CHARS = 16_000
_MAX_METADATA_BYTES = 64_000


class Scoresheet:
    def __init__(self, pinned: Mapping[str, PinnedScorer], errors: Mapping[str, str]) -> None:
        self._pinned = pinned
        self.scores: dict[str, float | None] = {}
        self.details: dict[str, ScoreDetail] = {}
        self.errors = dict(errors)
        self.owners: dict[str, str] = {}

    def keep(self, scores: Mapping[str, float | None], details: Mapping[str, ScoreDetail]) -> None:
        """Enter scores that were given earlier."""
        self.scores.update(scores)
        self.details.update(details)
        self.owners.update({name: own["scorer"] for name, own in details.items() if own["scorer"] != name})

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

    def spans(self, root_span_id: str) -> Iterator[Span]:
        return score_spans(self.scores, self.details, self._pinned, root_span_id, time.time_ns())
