"""CSV for a spreadsheet: a row for each result, with each score as it was given and as it counts."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import document, spelled
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Result

CELL_UNITS = 32_000
"""Excel holds 32,767 UTF-16 units in a cell, and spills the rest of a longer one into other cells."""

_KEYS = ("case_id", "trial", "outcome")
_VALUES = ("input", "expected", "output", "error", "duration_s", "attempts")
_USAGE = ("input_tokens", "output_tokens", "llm_calls", "cost_usd")
_LISTS = ("scorer_errors", "tool_calls", "tags", "metadata")
_IDS = ("trace_id", "dataset_record_id", "case_alias")
# Spreadsheets in East Asian locales take the full-width signs too.
_FORMULA = re.compile(r"[\s\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def write(experiment: Experiment, results: Iterable[Result]) -> Iterator[str]:
    names = dict.fromkeys([*experiment["tally"]["scores"], *summary_of(experiment)["stats"]])
    # A score may first appear after the header has gone out.
    running = experiment["status"] == "running"
    header = [*_KEYS, *(f"score:{name}" for name in names), *_VALUES, *_USAGE, "comments", *_LISTS, *_IDS]
    header += [f"counted:{name}" for name in names]
    # Without the byte-order mark, Excel reads the file in the machine's legacy encoding.
    yield "\ufeff" + _row([*header, "other_scores"] if running else header)
    for result in results:
        fields: Mapping[str, Any] = result
        scores, details = result["scores"], result.get("score_details") or {}
        row = [
            *map(fields.get, _KEYS),
            *map(scores.get, names),
            *map(fields.get, _VALUES),
            *map(fields["usage"].get, _USAGE),
            {name: detail["comment"] for name, detail in details.items() if detail.get("comment")} or None,
            *(fields.get(name) or None for name in _LISTS),
            *map(fields.get, _IDS),
            *map(result.get("counted", {}).get, names),
        ]
        if running:
            row.append({name: value for name, value in scores.items() if name not in names} or None)
        yield _row(row)


def _row(values: Iterable[object]) -> str:
    return ",".join(map(_cell, values)) + "\r\n"


def _cell(value: object) -> str:
    if value is None:
        return ""
    if type(value) in (int, float):
        return repr(value)
    if isinstance(value, str):
        text = spelled(value.replace("\r\n", "\n"), multiline=True)
    else:
        text = document(value, indent=None)
    if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    if len(text) > CELL_UNITS // 2:
        kept = text[:CELL_UNITS].encode("utf-16-le")[: CELL_UNITS * 2].decode("utf-16-le", "ignore")
        if kept != text:
            text = f"{kept}… [{len(text) - len(kept):,} more characters in the JSON export]"
    return '"' + text.replace('"', '""') + '"'
