"""Finding why cases regressed: chance, something outside the project, or some of its changes."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evalfleet_core.base.figures import count
from evalfleet_core.base.values import clip, to_json
from evalfleet_core.fresh.model import Cause, Finding, FreshCase
from evalfleet_core.fresh.trials import (
    Batch,
    CannotRun,
    Change,
    DoesNotLoad,
    Draw,
    Drawn,
    Fall,
    Split,
    chance_of,
    mean,
    new_error,
    on_both_sides,
)

SAMPLED_CASES = 6

_TRIALS = 5
"""Of each sampled case on each side. One wholly broken case then has a chance of 1 in 252."""
_MIXTURE_CASES = 3
_MIXTURE_TRIALS = 6
"""Of all its cases together."""
_ALPHA = 0.02
_MOSTLY = 0.8
_SELDOM = 0.4
_NAMED = 8

_Changes = tuple[Change, ...]


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    """Yield the path of each value that differs between two configs."""
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from ((key, *rest) for rest in changed_keys(old, new))
        elif (key in before, to_json(old)) != (key in after, to_json(new)):
            yield (key,)


def mixed_config(before: Mapping[str, Any], after: Mapping[str, Any], swapped: _Changes) -> dict[str, Any]:
    """Return the baseline's config, with the candidate's values for the keys among `swapped`."""
    mixed = copy.deepcopy(dict(before))
    for *outer, key in (change.path for change in swapped if not change.is_file):
        target, source = mixed, after
        for part in outer:
            target, source = target[part], source[part]
        if key in source:
            target[key] = source[key]
        else:
            del target[key]
    return mixed


def most_trials(cases: int, changes: int) -> int:
    sampled = min(cases, SAMPLED_CASES)
    check = min(sampled, _MIXTURE_CASES) * _TRIALS * (changes > 1)
    return 2 * sampled * _TRIALS + _most_mixtures(changes) * _MIXTURE_TRIALS + check


def _most_mixtures(changes: int) -> int:
    """Return enough to find two changes that fail only together, or one beside two that only load together."""
    return 6 * (changes - 1).bit_length() if changes > 1 else 0


def explain(falls: Sequence[Fall], changes: Sequence[Change], draw: Draw) -> Finding:
    """Find the cause of these falls, which are of different cases, the likeliest to be real first."""
    search = _Search(falls[:SAMPLED_CASES], tuple(changes), draw)
    try:
        return search.run()
    except CannotRun as error:
        return search.found("unknown", f"The trials could not go on. {error}", search.suspected)


class _Search:
    """One explanation, with what it has ruled out so far."""

    def __init__(self, falls: Sequence[Fall], changes: _Changes, draw: Draw) -> None:
        self._falls, self._changes, self._draw = falls, changes, draw
        self._cases: list[FreshCase] = []
        self._ruled_out: list[str] = []
        self._notes: list[str] = []
        self._tried: dict[frozenset[Change], bool] = {frozenset(): False, frozenset(changes): True}
        self._unloadable: set[frozenset[Change]] = set()
        self._before: Drawn = {}
        self._after: Drawn = {}
        self.suspected: _Changes = ()

    def run(self) -> Finding:
        falls = self._falls
        self._before, self._after = sides = on_both_sides(
            self._draw, "sides", [fall.case_id for fall in falls], _TRIALS
        )
        splits = [_split(fall, *sides) for fall in falls]
        self._cases = [
            fall.listed(
                fall.values(self._before), fall.values(self._after), _failing([fall], self._after) > 0.5
            )
            for fall in falls
        ]
        if not any(split.baseline and split.candidate for split in splits):
            raise CannotRun("They gave no score on one side.")
        if chance_of(splits) < _ALPHA:
            self._ruled_out += [
                "Chance: the failure repeats.",
                "A change outside: the baseline's code does better.",
            ]
            ranked = sorted(zip(splits, falls, strict=True), key=lambda pair: -pair[0].gap)
            clear = [fall for split, fall in ranked if split.gap >= 0.6 * ranked[0][0].gap]
            self._falls = clear[:_MIXTURE_CASES]
            return self._among_changes()
        stuck = [fall for fall in falls if min(_failing([fall], side) for side in sides) >= _MOSTLY]
        if stuck and (2 * len(stuck) >= len(falls) or _failing(stuck, self._before) == 1):
            self._ruled_out.append("This run's changes to code and config: it fails without them.")
            cases = count(len(stuck), "case")
            return self.found("outside", f"The baseline's code and config now fail too, in {cases}.")
        before, after = (_failing(falls, side) for side in sides)
        if after <= _SELDOM and all(_failing([fall], self._after) < 1 for fall in falls):
            return self.found("noise", f"This run's code now passes, in {1 - after:.0%} of the fresh trials.")
        shares = f"{after:.0%} of them fail on this run's code, and {before:.0%} on the baseline's"
        return self.found("unknown", f"The fresh trials cannot tell: {shares}.")

    def _among_changes(self) -> Finding:
        if not self._changes:
            return self.found("unknown", "The two runs differ, but not in any file or config key.")
        self.suspected = self._changes
        guilty = self.suspected = self._narrow(self._changes, ())
        # Some may be there only because a larger mixture needed them to load.
        self.suspected = next(((change,) for change in guilty if self._fails((change,))), guilty)
        for change in self.suspected:
            if self._fails(rest := tuple(one for one in self.suspected if one != change)):
                self.suspected = rest
        guilty = self.suspected
        if len(self._changes) > 1 and not self._is_checked(guilty):
            self.suspected = self._changes
            return self.found("unknown", "No set of the changes brought the failure reliably.", self._changes)
        if cleared := [change.name for change in self._changes if change not in guilty]:
            self._ruled_out.append(f"{count(len(cleared), 'other change')}: {_named(cleared)}.")
        names = _named([change.name for change in guilty])
        if any(frozenset(guilty) - {change} in self._unloadable for change in guilty):
            return self.found("unknown", f"It is among {names}, which do not load apart.", guilty)
        cause: Cause = "code" if any(change.is_file for change in guilty) else "config"
        together = " together" * (len(guilty) > 1)
        return self.found(cause, f"The baseline fails once it has this run's {names}{together}.", guilty)

    def _narrow(self, changes: _Changes, given: _Changes) -> _Changes:
        """Return those of the changes that the failure needs, beside the `given` ones. All of them bring it."""
        if len(changes) == 1:
            return changes
        first, second = changes[: len(changes) // 2], changes[len(changes) // 2 :]
        for half in (first, second):
            if self._fails(half + given):
                self.suspected = half + given
                return self._narrow(half, given)
        needed = self._narrow(first, second + given)
        return needed + self._narrow(second, needed + given)

    def _fails(self, swapped: _Changes) -> bool:
        """Say whether the mixture is nearer to the candidate than to the baseline. One that does not load is not."""
        if (key := frozenset(swapped)) not in self._tried:
            if len(self._tried) - 2 >= _most_mixtures(len(self._changes)):
                raise CannotRun("Many changes bring the failure only together, or do not load apart.")
            drawn = self._mixture("mixture", swapped, _MIXTURE_TRIALS // len(self._falls))
            halfway = mean([_failing(self._falls, side) for side in (self._before, self._after)])
            self._tried[key] = _failing(self._falls, drawn) >= halfway
        return self._tried[key]

    def _is_checked(self, guilty: _Changes) -> bool:
        """Try the set once more, since one wrong turn in a flaky agent's search would blame the wrong change."""
        drawn = self._mixture("check", guilty, _TRIALS)
        return chance_of([_split(fall, self._before, drawn) for fall in self._falls]) < 2.5 * _ALPHA

    def _mixture(self, step: str, swapped: _Changes, trials: int) -> Drawn:
        ids = tuple(fall.case_id for fall in self._falls)
        try:
            (drawn,) = self._draw([Batch(step, "mixture", ids, trials, tuple(sorted(swapped)))])
            if error := new_error(drawn, self._after):
                raise DoesNotLoad(error)
        except DoesNotLoad as error:
            self._unloadable.add(frozenset(swapped))
            names = _named([change.name for change in swapped])
            self._notes.append(f"The baseline does not run with only {names}. {clip(str(error), 300)}")
            return {}
        return drawn

    def found(self, cause: Cause, reason: str, changes: _Changes = ()) -> Finding:
        return {
            "cause": cause,
            "items": [] if cause == "unknown" else sorted(change.name for change in changes),
            "files": sorted(change.name for change in changes if change.is_file),
            "keys": sorted(list(change.path) for change in changes if not change.is_file),
            "reason": reason,
            "notes": self._notes[-3:] if cause == "unknown" else [],
            "ruled_out": self._ruled_out,
            "cases": self._cases,
        }


def _failed(fall: Fall, drawn: Drawn) -> list[bool]:
    """Say of each trial whether it is nearer to the candidate's stored mean than to the baseline's."""
    return [value < (fall.before + fall.after) / 2 for value in fall.values(drawn)]


def _failing(falls: Sequence[Fall], drawn: Drawn) -> float:
    failed = [one for fall in falls for one in _failed(fall, drawn)]
    return mean(failed) if failed else 0.0


def _split(fall: Fall, before: Drawn, after: Drawn) -> Split:
    old, new = _failed(fall, before), _failed(fall, after)
    return Split(len(old), len(new), sum(old), sum(new))


def _named(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(sorted(names)[:_NAMED]) + more
