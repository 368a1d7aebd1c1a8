"""CSV for a spreadsheet: a row for each result, with each score as it was given and as it counts, or a leaderboard."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import document, spelled
from evalfleet_core.exports.members import Member
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Result
from evalfleet_core.suites.arms import arm_of
from evalfleet_core.suites.leaderboard import LeaderboardRow, score_names

CELL_UNITS = 32_000
"""Excel holds 32,767 UTF-16 units in a cell, and spills the rest of a longer one into other cells."""

_KEYS = ("case_id", "trial", "outcome")
_VALUES = ("input", "expected", "output", "error", "duration_s", "attempts")
_USAGE = ("input_tokens", "output_tokens", "llm_calls", "cost_usd")
_LISTS = ("scorer_errors", "tool_calls", "tags", "metadata")
_IDS = ("trace_id", "dataset_record_id", "case_alias")
_WHOSE = ("experiment_id", "name")
_ARM_FIGURES = ("trials", "errors", "cost_per_trial_usd", "latency_p50_s", "latency_p90_s")
_PLACE = ("rank", "tied_with_best", "adjusted_p_value", "frontier")
# Spreadsheets in East Asian locales take the full-width signs too.
_FORMULA = re.compile(r"[\s\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def write(experiment: Experiment, results: Iterable[Result]) -> Iterator[str]:
    return _results([Member(experiment, results)], (), ())


def write_suite(suite: Mapping[str, Any], members: Sequence[Member]) -> Iterator[str]:
    keys = dict.fromkeys(key for experiment, _ in members for key in arm_of(experiment))
    return _results(members, _WHOSE, list(keys))


def write_leaderboard(rows: Sequence[LeaderboardRow]) -> Iterator[str]:
    """Yield a row for each experiment, with each score's columns side by side."""
    keys, names = dict.fromkeys(key for row in rows for key in row["arm"]), score_names(rows)
    columns = ("score", "stderr", "ci95_low", "ci95_high", *_PLACE)
    header = [*_WHOSE, *(f"arm:{key}" for key in keys), "status", "verdict", *_ARM_FIGURES]
    yield _header([*header, *(f"{column}:{name}" for name in names for column in columns)])
    for row in rows:
        fields: Mapping[str, Any] = row
        cells = [*map(fields.get, _WHOSE), *map(row["arm"].get, keys), row["status"], row["verdict"]]
        cells += map(fields.get, _ARM_FIGURES)
        for name in names:
            own = fields["scores"].get(name, {})
            cells += [
                own.get("value"),
                own.get("stderr"),
                *(own.get("ci95") or (None, None)),
                *map(own.get, _PLACE),
            ]
        yield _row(cells)


def _results(members: Sequence[Member], whose: Sequence[str], keys: Sequence[str]) -> Iterator[str]:
    """Yield the rows. Each starts with these fields of its experiment, and these keys of its arm."""
    experiments = [member.experiment for member in members]
    names = dict.fromkeys(
        name for one in experiments for name in (*one["tally"]["scores"], *summary_of(one)["stats"])
    )
    # A score may first appear after the header has gone out.
    running = any(one["status"] == "running" for one in experiments)
    header = [*whose, *(f"arm:{key}" for key in keys), *_KEYS, *(f"score:{name}" for name in names)]
    header += [*_VALUES, *_USAGE, "comments", *_LISTS, *_IDS, *(f"counted:{name}" for name in names)]
    has_roles = any("role_usage" in summary_of(one) for one in experiments)
    header += ["role_usage"] * has_roles
    yield _header([*header, "other_scores"] if running else header)
    for experiment, results in members:
        about: Mapping[str, Any] = experiment
        leading = [*map(about.get, whose), *map(arm_of(experiment).get, keys)]
        for result in results:
            row = leading + _result_cells(result, names) + [result.get("role_usage")] * has_roles
            if running:
                row.append(
                    {name: value for name, value in result["scores"].items() if name not in names} or None
                )
            yield _row(row)


def _result_cells(result: Result, names: Collection[str]) -> list[Any]:
    fields: Mapping[str, Any] = result
    details = result.get("score_details") or {}
    return [
        *map(fields.get, _KEYS),
        *map(result["scores"].get, names),
        *map(fields.get, _VALUES),
        *map(fields["usage"].get, _USAGE),
        {name: detail["comment"] for name, detail in details.items() if detail.get("comment")} or None,
        *(fields.get(name) or None for name in _LISTS),
        *map(fields.get, _IDS),
        *map(result.get("counted", {}).get, names),
    ]


def _header(titles: Iterable[str]) -> str:
    # Without the byte-order mark, Excel reads the file in the machine's legacy encoding.
    return "\ufeff" + _row(titles)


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
