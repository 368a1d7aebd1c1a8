"""What `Eval.run()` returns."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from evalfleet_core.base.figures import safe
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.scale import Scale
from evalfleet_core.model.summary import Summary
from evalfleet_core.model.verdict import Verdict

_CASES_NAMED = 8
_NAMES_CHARS = 140
"""pytest cuts the middle out of a repr of over 240 characters."""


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


@dataclass(frozen=True, repr=False)
class Report:
    """A completed experiment. `summary` is the one that `evalfleet show --json` prints."""

    experiment_id: str
    summary: Summary
    results: Results
    _experiment: Experiment = field(compare=False)

    def __repr__(self) -> str:
        """Name the failing cases, since pytest shows this when `assert report.passed` fails."""
        if self.passed:
            return f"<Report {self.experiment_id}: passed>"
        names = list(islice(self._failing(), _CASES_NAMED + 1))
        listed = ", ".join(names[:_CASES_NAMED]) + (", and more" if names[_CASES_NAMED:] else "")
        return f"<Report {self.experiment_id}: {f'failed {safe(listed, _NAMES_CHARS)}' if names else 'no scores'}>"

    @property
    def verdict(self) -> Verdict:
        """The stored verdict. Its `result` is `pass`, `regression` or `error`, and `reasons` says why."""
        verdict = self._experiment["verdict"]
        assert verdict is not None
        return verdict

    @property
    def passed(self) -> bool:
        """Whether every trial was `ok`, no scorer failed, and every score has its best value, which is usually 1.

        An abstention is no score, but a run in which nothing was scored has not passed. The baseline has no say.
        """
        scored = [
            (Scale.of(own), value)
            for own in self.summary["stats"].values()
            if (value := own["value"]) is not None
        ]
        perfect = not any(scale.falls_short(value) for scale, value in scored)
        return not self.summary["errors"] and bool(scored) and perfect

    def _failing(self) -> Iterator[str]:
        scales = {name: Scale.of(own) for name, own in self.summary["stats"].items()}
        last = None
        for result in self.results:
            short = any(
                value is not None and scales[name].falls_short(value)
                for name, value in result["scores"].items()
            )
            if (short or result["outcome"] != "ok" or result["scorer_errors"]) and result["case_id"] != last:
                last = result["case_id"]
                yield result.get("case_alias") or last

    def save(self, path: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Write the file that `evalfleet export --output` would, whole or not at all.

        `format` is `jsonl`, `json`, `csv` or `junit`. By default the suffix decides, and `.xml` is JUnit.
        """
        from evalfleet_core.exports import choose
        from evalfleet_core.exports.files import write_whole

        file = Path(path).expanduser()
        write_whole(file, choose(format, file).write(self._experiment, self.results._read()))
