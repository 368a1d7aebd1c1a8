"""What `Eval.run()` returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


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
    summary: dict[str, Any]
    results: Results = field(repr=False)

    @property
    def passed(self) -> bool:
        """Every trial was `ok`, no scorer failed, and every score is 1.

        An abstention is no score, but a run in which nothing was scored has not passed.
        """
        values = [stats["value"] for stats in self.summary["stats"].values() if stats["value"] is not None]
        return not self.summary["errors"] and bool(values) and all(value == 1 for value in values)
