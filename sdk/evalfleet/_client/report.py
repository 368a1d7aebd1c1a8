"""What `Eval.run()` returns."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.summary import Summary


@dataclass(frozen=True)
class Results:
    """An experiment's results in case order, each as `evalfleet export` writes it.

    Each pass over them reads the registry a page at a time.
    """

    _read: Callable[[], Iterator[Any]] = field(repr=False)
    _count: int

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._read()

    def __len__(self) -> int:
        return self._count


@dataclass(frozen=True)
class Report:
    """A completed experiment. `summary` is the one that `evalfleet show --json` prints."""

    experiment_id: str
    summary: Summary
    results: Results = field(repr=False)
    _experiment: Experiment = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        """Whether every trial was `ok`, no scorer failed, and every score is 1.

        An abstention is no score, but a run in which nothing was scored has not passed.
        """
        values = [stats["value"] for stats in self.summary["stats"].values() if stats["value"] is not None]
        return not self.summary["errors"] and bool(values) and all(value == 1 for value in values)

    def save(self, path: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Write the file that `evalfleet export --output` would, whole or not at all.

        `format` is `jsonl`, `json`, `csv` or `junit`. By default the suffix decides, and `.xml` is JUnit.
        """
        from evalfleet_core.exports import choose
        from evalfleet_core.exports.files import write_whole

        file = Path(path).expanduser()
        write_whole(file, choose(format, file).write(self._experiment, self.results._read()))
