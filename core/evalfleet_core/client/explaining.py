"""The client of the route that explains an experiment, and the diff of what an explanation names."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.base.values import to_json
from evalfleet_core.fresh.model import Explaining
from evalfleet_core.model.experiments import Experiment, Takeover

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_TIMEOUT_S = 600.0
_DIFF_LINES = 200


def step(
    registry: "Registry", experiment_id: str, number: int, driver: Takeover, within_run: bool
) -> Explaining:
    path = f"experiments/{quote(experiment_id, safe='')}/explanation"
    return cast(
        Explaining, registry.call("POST", path, driver, _TIMEOUT_S, number=number, within_run=within_run)
    )


def fetch_diff(registry: "Registry", experiment: Experiment) -> list[str]:
    """Return the lines of a diff of the changes that the experiment's explanation names.

    It is not stored, since a key that can only read may not see code, and a deleted baseline must leave none.
    """
    found = experiment["explanation"]
    if not (found and (found["files"] or found["keys"])):
        return []
    from evalfleet_core.gates import text_diff

    lines: list[str] = []
    try:
        sides = [registry.experiment(one, summary=False) for one in (found["baseline"], found["candidate"])]
        for path in found["keys"]:
            before, after = (_value(side["config"], path) for side in sides)
            lines += [
                f"@@ config {'.'.join(path)} @@",
                *(f"-{one}" for one in before),
                *(f"+{one}" for one in after),
            ]
        if found["files"]:
            old, new = (_texts(registry, side, found["files"][:_DIFF_LINES]) for side in sides)
            for name in found["files"][:_DIFF_LINES]:
                lines += f"--- baseline/{name}", f"+++ candidate/{name}"
                lines += text_diff.hunks(old.get(name, ""), new.get(name, ""))
    except RegistryError as error:
        if error.status not in (403, 404):
            raise
    more = len(lines) - _DIFF_LINES
    return lines[:_DIFF_LINES] + [f"... and {more:,} more lines"] * (more > 0)


def _value(config: Mapping[str, Any], path: Sequence[str]) -> list[str]:
    *outer, key = path
    for part in outer:
        config = config[part]
    return [to_json(config[key])] if key in config else []


def _texts(registry: "Registry", experiment: Experiment, paths: Collection[str]) -> dict[str, str | None]:
    """Return those of the files that the experiment's code has. One that is large, or is not text, is None."""
    from evalfleet_core.client.snapshots import Snapshots
    from evalfleet_core.gates.text_diff import text_of
    from evalfleet_core.snapshots import decompress, listed

    assert experiment["plan"] and experiment["plan"]["code"]
    source, texts = Snapshots(registry), dict[str, str | None]()
    for piece in source.listing(experiment["plan"]["code"]["digest"]):
        for file in listed(decompress(*source.frames([piece]))):
            if file.path in paths:
                texts[file.path] = text_of(file, source.frames)
    return texts
