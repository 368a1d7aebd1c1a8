"""A candidate's cases, paired with the pooled trials of its anchor's runs."""

from collections.abc import Mapping, Sequence

from evalfleet_core.analysis.scores import Scores, case_mean
from evalfleet_core.gates.baselines import AnchorRun, anchor_by_score
from evalfleet_core.gates.findings import CaseSide
from evalfleet_core.gates.regression import Pairs


class DriftBuilder:
    """Each score's pairs with the anchor, in the making."""

    def __init__(self, anchor: Sequence[AnchorRun], baseline_id: str, scores: Scores) -> None:
        # An anchor of the baseline alone would only repeat the step's test.
        self._members = {
            name: runs
            for name, runs in anchor_by_score(anchor, scores).items()
            if runs not in ([], [baseline_id])
        }
        self.scores = {name: Pairs(scores[name].scale) for name in self._members}
        self.needed = {member for runs in self._members.values() for member in runs}
        """The runs whose results must be read."""

    def add(self, anchor: Mapping[str, CaseSide], candidate: CaseSide) -> None:
        """Add a case, given its trials in each needed run. Those of a run in which it had other content are unused."""
        alike = {run: side.trials for run, side in anchor.items() if not side.differs_from(candidate)}
        for name, pairs in self.scores.items():
            pooled = [trial for run in self._members[name] for trial in alike.get(run, ())]
            before, before_count = case_mean(pooled, name, pairs.scale)
            after, after_count = case_mean(candidate.trials, name, pairs.scale)
            pairs.add(before, after, before_count == after_count == 1)
