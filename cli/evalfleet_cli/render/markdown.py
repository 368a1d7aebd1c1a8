"""A verdict for a pull request or a CI summary.

Every piece of users' text is put in a code span, where nothing is markup, a link or a mention.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from evalfleet_cli.render.gates import CELL_CHARS, Table, Theirs
from evalfleet_cli.render.text import count, safe, score

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment

_SENTENCE_CHARS = 600


def markdown_lines(
    name: str, passed: bool | None, reasons: Sequence[str], warnings: Sequence[str], tables: Iterable[Table]
) -> Iterator[str]:
    word = {True: "Passed", False: "Gate failed", None: "No verdict"}[passed]
    yield f"## {word}: {code(name)}"
    if reasons or warnings:
        yield ""
    yield from (f"- {code(reason, _SENTENCE_CHARS)}" for reason in reasons)
    yield from (f"- Warning: {code(warning, _SENTENCE_CHARS)}" for warning in warnings)
    for title, header, rows in tables:
        if rows:
            yield from ("", f"### {title}", "")
            for row in (header or [""] * len(rows[0]), ["---"] * len(rows[0]), *rows):
                yield f"| {' | '.join(code(cell) if isinstance(cell, Theirs) else cell for cell in row)} |"


def experiment_table(experiment: Experiment) -> Table:
    summary = experiment["summary"] or {}
    rows = [
        [Theirs(name), score(stats["value"]), " to ".join(map(score, stats["ci95"] or ()))]
        for name, stats in summary.get("stats", {}).items()
    ]
    trials, errors = count(experiment["progress"]["done"], "trial"), count(summary.get("errors", 0), "error")
    title = f"{trials} and {errors} in {code(experiment['experiment_id'])}"
    return Table(title, ("Score", "Value", "95% interval"), rows)


def code(text: str, limit: int = CELL_CHARS) -> str:
    # A bar ends a table's cell even inside a code span, and renderers disagree on how to escape it there.
    shown = safe(text, limit).replace("|", "¦")
    if not shown.strip():
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if len(fence) > 1 else f"`{shown}`"
