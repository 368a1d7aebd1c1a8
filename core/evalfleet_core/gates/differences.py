"""What differs between the settings of two experiments, and between the tool calls of two trials."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, Literal

from evalfleet_core.model.comparison import Difference, Divergence, DivergenceKind
from evalfleet_core.model.experiments import CONFIG_KEY, DIGEST_KEY, Experiment
from evalfleet_core.model.packages import Packages

_MAX_DEPTH = 4


def same(one: object, other: object) -> bool:
    """Say whether two values are equal as JSON, in which `true` is not 1, though 1.0 is."""
    if one != other:
        return False
    pending = [(one, other)]
    while pending:
        left, right = pending.pop()
        if isinstance(left, dict) and isinstance(right, dict):
            pending += ((value, right[key]) for key, value in left.items())
        elif isinstance(left, list) and isinstance(right, list):
            pending += zip(left, right, strict=True)
        elif isinstance(left, bool) != isinstance(right, bool):
            return False
    return True


def between(kind: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Difference]:
    for name in {**before, **after}:
        old, new = before.get(name), after.get(name)
        if name not in before or name not in after:
            change: Literal["added", "removed"] = "added" if name in after else "removed"
            yield Difference(kind=kind, name=name, change=change, baseline=old, candidate=new)
        elif not same(old, new):
            yield Difference(kind=kind, name=name, change="changed", baseline=old, candidate=new)


def of_settings(baseline: Experiment, candidate: Experiment) -> Iterator[Difference]:
    before, after = _settings(baseline), _settings(candidate)
    for kind in before:
        yield from between(kind, before[kind], after[kind])


def of_packages(baseline: Collection[Packages], candidate: Collection[Packages]) -> list[Difference]:
    """Compare two experiments' package lists, unless one has none. Python comes first, and then changed versions."""
    if not (baseline and candidate):
        return []
    before, after = (
        {name: " or ".join(sorted({own.get(name, "none") for own in lists})) for name in set().union(*lists)}
        for lists in (baseline, candidate)
    )
    found = between("package", before, after)
    return sorted(found, key=lambda row: (row["name"] != "python", row["change"] != "changed", row["name"]))


def divergence(baseline: Sequence[Any], candidate: Sequence[Any]) -> Divergence | None:
    """Return the first tool call that differs, or None if both made the same calls and got the same answers.

    A changed answer alone ranks below any changed call, since answers often hold a time or a fresh id.
    The candidate's parallel calls should be in their `matched_order`.
    """
    answered: int | None = None

    def at(index: int, kind: DivergenceKind) -> Divergence:
        return {
            "index": index,
            "kind": kind,
            "baseline": baseline[index] if index < len(baseline) else None,
            "candidate": candidate[index] if index < len(candidate) else None,
            "first_changed_result": answered,
        }

    for index, (before, after) in enumerate(zip_longest(baseline, candidate)):
        if before is None or after is None:
            return at(index, "extra" if before is None else "missing")
        if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
            break  # The mark of a list that was cut short. What followed is unknown.
        if before.get("name") != after.get("name"):
            return at(index, "tool")
        if not same(before.get("args"), after.get("args")):
            return at(index, "arguments")
        if answered is None and not all(same(before.get(key), after.get(key)) for key in ("result", "error")):
            answered = index
    return None if answered is None else at(answered, "result")


def split_manifest(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[dict[str, Any]] | None]:
    """Return the config without its context manifest, and the manifest's items if it has one.

    An outside harness may keep anything under the manifest's key, which then counts as config.
    """
    match config.get(CONFIG_KEY):
        case {"items": list(items)} if all(isinstance(item, dict) for item in items):
            return {key: value for key, value in config.items() if key not in (CONFIG_KEY, DIGEST_KEY)}, items
    return config, None


def _settings(experiment: Experiment) -> dict[str, Mapping[str, Any]]:
    plan: Mapping[str, Any] = experiment["plan"] or {}
    config, items = split_manifest(experiment["config"])
    own = {
        "name": experiment["name"],
        "subject": experiment["subject_id"],
        "trials": plan.get("trials"),
        "selection": plan.get("selection"),
    }
    return {
        "eval": {name: value for name, value in own.items() if value},
        "config": dict(_flat(config)),
        "manifest": {f"{item.get('kind')} {item.get('name')}": _version(item) for item in items or ()},
        "scorer": {scorer["name"]: scorer["version"] for scorer in experiment["scorers"]},
        "git": plan.get("git") or {},
    }


def _version(item: Mapping[str, Any]) -> str:
    """Return the item's version with its digest, since content can change under one version."""
    version, digest = str(item.get("version")), str(item.get("digest"))[:19]
    return version if version == digest else f"{version} ({digest})"


def _flat(config: Mapping[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value and depth < _MAX_DEPTH:
            yield from _flat(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value
