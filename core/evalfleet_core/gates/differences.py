"""What differs between the settings of two experiments."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from evalfleet_core.model.context import CONFIG_KEY, DIGEST_KEY

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment

_MAX_DEPTH = 4


class Difference(TypedDict):
    kind: str
    """`eval`, `config`, `manifest`, `scorer`, `dataset`, `git` or `code`."""
    name: str
    change: Literal["added", "removed", "changed"]
    baseline: Any
    candidate: Any


def between(kind: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Difference]:
    for name in {**before, **after}:
        old, new = before.get(name), after.get(name)
        if name not in before or name not in after:
            change: Literal["added", "removed"] = "added" if name in after else "removed"
            yield Difference(kind=kind, name=name, change=change, baseline=old, candidate=new)
        elif old != new or isinstance(old, bool) != isinstance(new, bool):
            yield Difference(kind=kind, name=name, change="changed", baseline=old, candidate=new)


def of_settings(baseline: "Experiment", candidate: "Experiment") -> Iterator[Difference]:
    before, after = _settings(baseline), _settings(candidate)
    for kind in before:
        yield from between(kind, before[kind], after[kind])


def files(archive: bytes) -> dict[str, str]:
    """A checksum for each file of a code snapshot. The archive's own are used, so nothing is unpacked."""
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {member.filename: f"{member.CRC:08x}-{member.file_size}" for member in opened.infolist()}


def _settings(experiment: "Experiment") -> dict[str, Mapping[str, Any]]:
    plan: Mapping[str, Any] = experiment["plan"] or {}
    config, manifest = dict(experiment["config"]), {}
    match config.get(CONFIG_KEY):
        case {"items": list(items)} if all(isinstance(item, dict) for item in items):
            del config[CONFIG_KEY]
            config.pop(DIGEST_KEY, None)
            manifest = {f"{item.get('kind')} {item.get('name')}": _version(item) for item in items}
    own = {
        "name": experiment["name"],
        "subject": experiment["subject_id"],
        "trials": plan.get("trials"),
        "selection": plan.get("selection"),
    }
    return {
        "eval": {name: value for name, value in own.items() if value},
        "config": dict(_flat(config)),
        "manifest": manifest,
        "scorer": {scorer["name"]: scorer["version"] for scorer in experiment["scorers"]},
        "git": plan.get("git") or {},
    }


def _version(item: Mapping[str, Any]) -> str:
    """With the digest, since content can change under one version."""
    version, digest = str(item.get("version")), str(item.get("digest"))[:19]
    return version if version == digest else f"{version} ({digest})"


def _flat(config: Mapping[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value and depth < _MAX_DEPTH:
            yield from _flat(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value
