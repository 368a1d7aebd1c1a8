"""Sorting an eval's runs into series, within which one can be held against another.

A series is an eval with one setting, on one choice of cases. Each fresh draw in it is a night, whatever the hour.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from statistics import median
from typing import Any, NamedTuple

from evalfleet_core.base.figures import as_json
from evalfleet_registry.store.experiments.recent import Run
from evalfleet_registry.viewer.runs import is_like_in_size

DAY_S = 86_400
_PATIENCE_S = 3 * DAY_S
"""A series that rests for a weekend has not ended."""


@dataclass
class Night:
    """One draw of an eval's trials."""

    first: Run
    last: Run
    """Its latest retry or continuation, or else `first`. This has the night's verdict."""
    measured: Run
    """The run whose scores are the night's: `last`, unless that gave the agent's failures a second chance."""

    @property
    def is_red(self) -> bool:
        return is_red(self.last)


class Setting(NamedTuple):
    """What the runs of a series agree in."""

    config: tuple[tuple[str, str | None], ...]
    """The keys that tell the eval's series apart, with their values as JSON. A stamp's value is left out."""
    branch: str | None
    subject_id: str | None


@dataclass(frozen=True)
class Series:
    """The nights of one setting, oldest first."""

    setting: Setting
    is_partial: bool
    nights: list[Night]

    @cached_property
    def ended(self) -> list[Night]:
        """The nights that say whether it is red. A run without the gate that has just failed does not."""
        found: list[Night] = []
        for night in self.nights:
            if night.last.status != "running" and not (found and _evades(night.last, found[-1].last)):
                found.append(night)
        return found

    @property
    def evading(self) -> list[Night]:
        """The nights that passed without the gate which had just failed."""
        counted = {night.first.id for night in self.ended}
        return [one for one in self.nights if one.last.status != "running" and one.first.id not in counted]

    @property
    def latest(self) -> Night:
        """The last of the nights that have `ended`, if any has."""
        return (self.ended or self.nights)[-1]

    @property
    def red(self) -> list[Night]:
        """The nights since the last that passed or was accepted."""
        return list(takewhile(lambda night: night.is_red, reversed(self.ended)))[::-1]

    @property
    def last_at(self) -> float:
        return self.nights[-1].first.created_at

    def has_ended_by(self, moment: float) -> bool:
        """Say whether it has missed two of its usual turns."""
        gaps = [later.first.created_at - one.first.created_at for one, later in pairwise(self.nights)]
        return moment - self.last_at > max(_PATIENCE_S, 2.5 * median(gaps or [0]))


def is_red(run: Run) -> bool:
    """Say whether the run failed, or failed a gate and has not been accepted."""
    if run.verdict is None:
        return run.status == "failed"
    return run.verdict["result"] != "pass" and "accepted_at" not in (run.standing or {})


def series_of(runs: Sequence[Run]) -> list[Series]:
    """Sort one eval's runs, which are given oldest first. The series that ran last is last."""
    nights = _nights(runs) or [Night(runs[-1], runs[-1], runs[-1])]
    keys = _telling_keys([night.first for night in nights])
    found: dict[Hashable, Series] = {}
    for night in nights:
        setting, cases = _setting(night.first, keys), _cases(night.first)
        series = found.pop((setting, cases), None) or Series(setting, bool(cases), [])
        series.nights.append(night)
        found[setting, cases] = series
    return list(found.values())


def current(everything: Sequence[Series]) -> list[Series]:
    """Return those of an eval's series that say how it stands now.

    A whole series counts while it keeps its pace, or is in the eval's latest suite. A partial one counts until a
    whole run has covered it, so that neither a smoke run nor a try of a few cases outlasts the night.
    """
    whole = {series.setting: series for series in everything if not series.is_partial}
    last_whole_at = max((series.last_at for series in whole.values()), default=0)
    in_suites = [night.first for series in everything for night in series.nights if night.first.suite_id]
    suite_id = max(in_suites, key=lambda run: run.created_at).suite_id if in_suites else None

    def counts(series: Series) -> bool:
        if not series.is_partial:
            is_arm = suite_id and series.nights[-1].first.suite_id == suite_id
            return bool(is_arm) or not series.has_ended_by(last_whole_at)
        is_covered = series.setting in whole and whole[series.setting].last_at > series.last_at
        return not (is_covered or series.has_ended_by(everything[-1].last_at))

    return list(filter(counts, everything))


def comparable(series: Series) -> Iterator[Run]:
    """Yield, latest first, the completed runs that ran all of much the same cases as the last of them."""
    latest, replaced = None, False
    for night in reversed(series.nights):
        run = night.measured
        if run.verdict is None or "of_sample" in run.verdict:
            continue
        latest = latest or run
        is_same = _digest(run) and _digest(run) == _digest(latest)
        if is_same or (not replaced and is_like_in_size(_case_count(run), _case_count(latest))):
            replaced = replaced or "cases" in run.verdict["failed"]
            yield run


def _evades(run: Run, earlier: Run) -> bool:
    """Say whether the run passed without a gate that the earlier one is red by. In time, that gate has been dropped."""
    if not (is_red(earlier) and earlier.verdict and run.verdict and run.verdict["result"] == "pass"):
        return False
    failed = set(earlier.verdict["failed"])
    lacks_limit = "limit" in failed and not run.verdict["gates"]
    lacks_baseline = bool(failed - {"limit", "errors", "unknown_score"}) and not run.verdict["baseline"]
    is_soon = run.created_at - earlier.created_at <= _PATIENCE_S
    return (lacks_limit or lacks_baseline) and is_soon and "accepted_at" not in (run.standing or {})


def _nights(runs: Iterable[Run]) -> list[Night]:
    """Leave out the runs that drew nothing new, and join each retry to its source."""
    nights: list[Night] = []
    by_run: dict[str, Night] = {}
    for run in runs:
        source = run.plan.get("source") if run.plan else None
        is_empty = run.status == "completed" and not run.done
        if is_empty or (run.plan and run.plan.get("reuse")) or (source and not source["calls_agent"]):
            continue
        if night := source and by_run.get(source["experiment_id"]):
            if run.verdict or night.last.verdict is None:  # A retry that is cancelled takes no verdict away.
                night.last = run
            if run.verdict and "first_try" not in run.verdict:
                night.measured = run
        else:
            nights.append(night := Night(run, run, run))
        by_run[run.id] = night
    return nights


def _telling_keys(runs: Sequence[Run]) -> dict[str, bool]:
    """Return the config keys that were swept or set, and for each whether its value tells series apart.

    One that moves on and does not come back, as `--set commit=...` does, is only a stamp.
    """
    swept = {key for run in runs for key in _named(run, "sweep_keys")}
    given = defaultdict[str, list[str]](list)
    for run in runs:
        for key in _named(run, "set_keys"):
            given[key].append(as_json(run.config.get(key)))

    def comes_back(values: Sequence[str]) -> bool:
        distinct = len(set(values))
        returns = sum(one != later for one, later in pairwise(values)) - (distinct - 1)
        return distinct == 1 or 2 * returns >= distinct

    return {key: key in swept or comes_back(given[key]) for key in sorted(swept | given.keys())}


def _setting(run: Run, keys: dict[str, bool]) -> Setting:
    config = tuple(
        (key, as_json(run.config.get(key)) if by_value else None)
        for key, by_value in keys.items()
        if by_value or key in _named(run, "set_keys")
    )
    git = run.plan.get("git") if run.plan else None
    return Setting(config, git["branch"] if git else None, run.subject_id)


def _named(run: Run, field: str) -> Sequence[str]:
    plan: Any = run.plan or {}
    return plan.get(field) or ()


def _cases(run: Run) -> str:
    """Name the run's choice of cases, apart from what changes from night to night. A whole run made none."""
    selection: dict[str, Any] = dict(run.plan.get("selection", {})) if run.plan else {}
    selection.pop("seed", None)
    selection |= dict.fromkeys(selection.keys() & {"failing", "regressed"}, True)
    return as_json(sorted(selection.items())) if selection else ""


def _digest(run: Run) -> str | None:
    return run.plan["cases_digest"] if run.plan else None


def _case_count(run: Run) -> int:
    return run.total // (run.plan["trials"] if run.plan else 1)
