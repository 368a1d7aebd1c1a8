"""An experiment's or a suite's results as a file. Each format is a generator of text, to be encoded as UTF-8."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalfleet_core.base.errors import InputError
from evalfleet_core.exports import csv_text, json_text, junit_text
from evalfleet_core.exports.members import Member
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Result


class Format(NamedTuple):
    """One format of export, and the functions that write it."""

    suffix: str
    media_type: str
    write: Callable[[Experiment, Iterable[Result]], Iterator[str]]
    """It reads the results once, in flat memory."""
    write_suite: Callable[[Mapping[str, Any], Sequence[Member]], Iterator[str]]
    """The same for a suite, given first as users read it."""
    needs_summary: bool = False


FORMATS = {
    "jsonl": Format(".jsonl", "application/x-ndjson", json_text.write_lines, json_text.write_suite_lines),
    "json": Format(
        ".json",
        "application/json",
        json_text.write_document,
        json_text.write_suite_document,
        needs_summary=True,
    ),
    "csv": Format(".csv", "text/csv", csv_text.write, csv_text.write_suite),
    "junit": Format(".xml", "application/xml", junit_text.write, junit_text.write_suite, needs_summary=True),
}


def choose(name: str | None, path: Path | None) -> Format:
    """Return the format that is named, or else the one of the file's suffix, or else JSON Lines."""
    if name is not None:
        if name not in FORMATS:
            raise InputError(f"The format must be one of {', '.join(FORMATS)}, not {name!r}.")
        return FORMATS[name]
    if path is None:
        return FORMATS["jsonl"]
    by_suffix = {known.suffix: known for known in FORMATS.values()}
    if path.suffix.lower() not in by_suffix:
        raise InputError(
            f"Cannot tell a format from the name {path.name!r}. "
            f"End it with one of {', '.join(by_suffix)}, or give the format."
        )
    return by_suffix[path.suffix.lower()]
