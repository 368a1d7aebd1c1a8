"""Which earlier run is `previous`, which runs may be, and the anchor that each hands on."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from evalfleet_core.analysis.scores import Scores
from evalfleet_core.model.experiments import CONFIG_KEY, DIGEST_KEY, Plan, ScorerSpec
from evalfleet_core.model.verdict import Verdict

ANCHOR_RUNS = 5
_UNSET = object()


class Setting(NamedTuple):
    """What sets a run apart from the other runs of its eval."""

    config: Mapping[str, Any]
    set_keys: Collection[str]
    branch: str | None
    digests: Mapping[str, str]
    """By scorer."""
    sweep_keys: Collection[str] = ()

    @classmethod
    def of(cls, config: Mapping[str, Any], plan: Plan | None, scorers: Iterable[ScorerSpec]) -> "Setting":
        """Make a run's setting. Where it is not known which keys `--set` gave, any of them may have been."""
        keys = plan.get("set_keys") if plan else None
        git = plan.get("git") if plan else None
        return cls(
            config,
            config.keys() - {CONFIG_KEY, DIGEST_KEY} if keys is None else keys,
            git["branch"] if git else None,
            {scorer["name"]: scorer["digest"] for scorer in scorers},
            plan.get("sweep_keys", ()) if plan else (),
        )

    def is_same_arm(self, other: "Setting") -> bool:
        """Say whether the two agree in every key that either swept. Any two runs outside a sweep do."""
        keys = {*self.sweep_keys, *other.sweep_keys}
        return all(self.config.get(key, _UNSET) == other.config.get(key, _UNSET) for key in keys)

    def distance(self, other: "Setting") -> int:
        keys = {*self.set_keys, *other.set_keys}
        differing = sum(self.config.get(key, _UNSET) != other.config.get(key, _UNSET) for key in keys)
        return differing + (self.branch != other.branch)

    def outdated(self, newer: "Setting") -> list[str]:
        """Name the scorers that both runs have, in different versions."""
        return [name for name, digest in self.digests.items() if newer.digests.get(name, digest) != digest]


class EligibleRun(NamedTuple):
    """A run that may be a baseline."""

    experiment_id: str
    setting: Setting
    place: tuple[float, ...]
    """Higher is later. A retry or a rescore has its source's place, and an accepted run that of its acceptance."""


def nearest(
    wanted: Setting, cases: int, runs: Sequence[EligibleRun], shared: Callable[[str], int], *, selected: bool
) -> str | None:
    """Return the id of the baseline for a run with that many cases, of which an earlier run has `shared(id)`.

    A `selected` run has none if no earlier run has any of its cases. A whole run then still has one, since
    replacing every case must not pass unseen. Of two runs in one place, `runs` gives the later last.
    """

    def preference(run: EligibleRun) -> tuple[int, tuple[float, ...], bool]:
        return -wanted.distance(run.setting), run.place, not run.setting.outdated(wanted)

    same_arm = (run for run in runs if wanted.is_same_arm(run.setting))
    ranked = [run.experiment_id for run in sorted(same_arm, key=preference)][::-1]
    if not ranked:
        return None
    # No run can share more than all, so most nights need one count.
    if 10 * shared(ranked[0]) >= 9 * cases:
        return ranked[0]
    best = max(map(shared, ranked))
    return None if selected and not best else next(one for one in ranked if 10 * shared(one) >= 9 * best)


def is_eligible(own: Verdict, against_previous: Verdict | None) -> bool:
    """Say whether a run may be a baseline, given also its verdict against `previous`, if it had one.

    The first whole run after a few cases is eligible whatever it scored, since nothing like it came before.
    """
    held = against_previous is None or set(against_previous["failed"]) <= {"coverage"}
    return own["result"] == "pass" and not own.keys() & {"first_try", "of_sample"} and held


class AnchorRun(NamedTuple):
    """A run that is, or may become, part of an anchor."""

    experiment_id: str
    scores: Scores
    cases: int


def anchor_by_score(anchor: Sequence[AnchorRun], scores: Scores) -> dict[str, list[str]]:
    """Return for each score the anchor's first runs that scored it with the same scorer."""
    return {
        name: [run.experiment_id for run in anchor if name in run.scores and spec.is_like(run.scores[name])][
            :ANCHOR_RUNS
        ]
        for name, spec in scores.items()
    }


def hand_on(anchor: Sequence[AnchorRun], baseline: AnchorRun | None, run: AnchorRun) -> list[str]:
    """Return the anchor that a passing run gives the next: its baseline's, with itself while there is room.

    A score whose scorer has changed starts afresh, from the rescored baseline. A run with under half as many
    cases is dropped, or five quick tries would be the anchor of every whole run after them.
    """
    offered = {one.experiment_id: one for one in (*anchor, baseline, run) if one}
    kept = [one for one in offered.values() if 2 * one.cases >= run.cases]
    used = {member for members in anchor_by_score(kept, run.scores).values() for member in members}
    return [one.experiment_id for one in kept if one.experiment_id in used]
