"""A verdict, for the terminal or as Markdown. Its tables are plain cells, which each makes safe in its own way."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from evalfleet_cli.render.text import Tone, interval, paint, table
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import count, safe, score
from evalfleet_core.gates.thresholds import describe_threshold
from evalfleet_core.gates.verdict import Verdict
from evalfleet_core.model.experiments import Experiment

_CELL_CHARS = 160
_SENTENCE_CHARS = 600
_TONES: dict[str, Tone] = {"pass": "good", "regression": "bad", "error": "bad", "fail": "bad"}
_WORDS = {True: "Passed", False: "Gate failed", None: "No verdict"}


class Untrusted(str):
    """Text that came from a user, an agent or a model."""


class Table(NamedTuple):
    """A titled table, which is left out if it has no rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def table_lines(tables: Iterable[Table]) -> Iterator[str]:
    for title, header, rows in tables:
        if rows:
            head = [[paint(cell, "quiet") for cell in header]] if header else []
            yield ""
            yield paint(title, "strong")
            yield from table([*head, *([_cell(cell) for cell in row] for row in rows)], indent="  ")


def _cell(cell: str) -> str:
    if isinstance(cell, Untrusted):
        return safe(cell, _CELL_CHARS)
    return paint(cell, _TONES[cell]) if cell in _TONES else cell


def threshold_table(verdict: Verdict) -> Table:
    rows = []
    for threshold in verdict.thresholds:
        name, *figures = describe_threshold(threshold)
        word = "pass" if threshold["passed"] else "fail"
        rows.append([Untrusted(name) if threshold["score"] else name, *figures, word])
    return Table("Limits", ("Of", "Value", "Limit", "Verdict"), rows)


def experiment_table(experiment: Experiment) -> Table:
    summary = summary_of(experiment)
    rows = [
        [Untrusted(name), score(stats["value"]), interval(stats)] for name, stats in summary["stats"].items()
    ]
    trials, errors = count(experiment["progress"]["done"], "trial"), count(summary["errors"], "error")
    title = f"{trials} and {errors} in {_code(experiment['experiment_id'])}"
    return Table(title, ("Score", "Value", "95% interval"), rows)


def verdict_ending(verdict: Verdict) -> list[str]:
    return [*table_lines([threshold_table(verdict)]), "", *closing_lines(verdict)]


def closing_lines(verdict: Verdict) -> list[str]:
    lines = [f"{paint('Warning:', 'warning')} {safe(warning)}" for warning in verdict.warnings]
    if verdict.passed:
        return [*lines, f"{paint('Passed', 'good')} every gate."]
    reasons = [f"  {safe(reason)}" for reason in verdict.reasons]
    return [*lines, paint(f"{_WORDS[verdict.passed]}:", "bad"), *reasons]


def markdown_lines(name: str, verdict: Verdict, tables: Iterable[Table]) -> Iterator[str]:
    """Yield Markdown. All untrusted text is in code spans, where nothing is markup, a link or a mention."""
    yield f"## {_WORDS[verdict.passed]}: {_code(name)}"
    if verdict.reasons or verdict.warnings:
        yield ""
    yield from (f"- {_code(reason, _SENTENCE_CHARS)}" for reason in verdict.reasons)
    yield from (f"- Warning: {_code(warning, _SENTENCE_CHARS)}" for warning in verdict.warnings)
    for title, header, rows in tables:
        if rows:
            yield from ("", f"### {title}", "")
            for row in (header or [""] * len(rows[0]), ["---"] * len(rows[0]), *rows):
                yield f"| {' | '.join(_code(cell) if isinstance(cell, Untrusted) else cell for cell in row)} |"


def _code(text: str, limit: int = _CELL_CHARS) -> str:
    # A bar ends a table's cell even inside a code span, and renderers disagree on how to escape it there.
    shown = safe(text, limit).replace("|", "¦")
    if not shown.strip():
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if len(fence) > 1 else f"`{shown}`"
