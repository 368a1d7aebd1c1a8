"""A verdict, for the terminal or as Markdown. Its tables are plain cells, which each makes safe in its own way."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from evalfleet_cli.render.text import Tone, command, interval, paint, table
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import command_line, count, safe, score
from evalfleet_core.gates.thresholds import describe_threshold
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.verdict import Verdict
from evalfleet_core.suites.arms import arm_label
from evalfleet_core.wording import compared, direction, metric_name

_CELL_CHARS = 160
_SENTENCE_CHARS = 600
_TONES: dict[str, Tone] = {"pass": "good", "regression": "bad", "error": "bad", "fail": "bad"}
_IF_MEANT = "If this is as intended, make it the baseline:"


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


def threshold_table(verdict: Verdict | None) -> Table:
    rows = []
    for threshold in verdict["gates"] if verdict else ():
        name, *figures = describe_threshold(threshold)
        word = "pass" if threshold["passed"] else "fail"
        rows.append([Untrusted(name) if threshold["score"] else name, *figures, word])
    return Table("Limits", ("Of", "Value", "Limit", "Verdict"), rows)


def experiment_table(experiment: Experiment) -> Table:
    summary = summary_of(experiment)
    first_try = verdict.get("first_try") if (verdict := experiment["verdict"]) else None
    rows = [
        [
            Untrusted(name + direction(stats)),
            score(stats["value"]),
            interval(stats),
            *([score(first_try.get(name))] if first_try else []),
        ]
        for name, stats in summary["stats"].items()
    ]
    trials, errors = count(experiment["progress"]["done"], "trial"), count(summary["errors"], "error")
    title = f"{trials} and {errors} in {code_span(experiment['experiment_id'])}"
    return Table(title, ("Score", "Value", "95% interval", *(["First try"] if first_try else [])), rows)


def metrics_table(experiments: Sequence[Experiment]) -> Table:
    """Return the metrics that these experiments' Inspect tasks report. Several experiments are each named."""
    rows = []
    for one in experiments:
        summary, label = summary_of(one), f"{one['name']} {arm_label(one)}".strip()
        cells = [
            [Untrusted(own["score"]), Untrusted(metric_name(own)), score(own["value"]), f"{own['samples']:,}"]
            for own in summary.get("task_metrics", ())
        ]
        if error := summary.get("task_metrics_error"):
            cells.append(["", Untrusted(f"Not computed. {error}"), "", ""])
        rows += [[Untrusted(label), *own] if len(experiments) > 1 else own for own in cells]
    header = *(["Eval"] if len(experiments) > 1 else []), "Score", "Metric", "Value", "Samples"
    return Table("The task's own metrics", header, rows)


def accept_command(verdict: Verdict | None, experiment_id: str) -> list[str]:
    """Return the arguments that make a run the baseline, if it failed against one. A sample cannot be."""
    if verdict and "of_sample" in verdict:
        return []
    return (
        ["accept", experiment_id] if verdict and verdict["baseline"] and verdict["result"] != "pass" else []
    )


def verdict_ending(verdict: Verdict | None, remedy: Sequence[str], why_none: Sequence[str] = ()) -> list[str]:
    return [*table_lines([threshold_table(verdict)]), "", *closing_lines(verdict, remedy, why_none)]


def warning_lines(verdict: Verdict | None) -> list[str]:
    return [
        f"{paint('Warning:', 'warning')} {safe(text)}" for text in (verdict["warnings"] if verdict else ())
    ]


def closing_lines(verdict: Verdict | None, remedy: Sequence[str], why_none: Sequence[str] = ()) -> list[str]:
    """Return the verdict in words. `remedy` is its `accept_command`, and `why_none` says why there is none."""
    lines = [safe(against)] if verdict and (against := compared(verdict)) else []
    if verdict and verdict["result"] == "pass":
        return [*lines, f"{paint('Passed', 'good')} every gate."]
    lines.append(paint(f"{_title(verdict)}:", "bad"))
    lines += [f"  {safe(reason)}" for reason in (verdict["reasons"] if verdict else why_none)]
    return [*lines, _IF_MEANT, f"  {command(*remedy)}"] if remedy else lines


def _title(verdict: Verdict | None) -> str:
    return "No verdict" if verdict is None else "Passed" if verdict["result"] == "pass" else "Gate failed"


def markdown_lines(
    name: str,
    verdict: Verdict | None,
    tables: Iterable[Table],
    remedy: Sequence[str],
    why_none: Sequence[str] = (),
) -> Iterator[str]:
    """Yield Markdown. All untrusted text is in code spans, where nothing is markup, a link or a mention."""
    yield f"## {_title(verdict)}: {code_span(name)}"
    points = [
        f"Warning: {code_span(text, _SENTENCE_CHARS)}" for text in (verdict["warnings"] if verdict else ())
    ]
    points += [code_span(reason, _SENTENCE_CHARS) for reason in (verdict["reasons"] if verdict else why_none)]
    if verdict and verdict["baseline"]:
        points.append(compared(verdict).replace(verdict["baseline"], code_span(verdict["baseline"])))
    if remedy:
        points.append(f"{_IF_MEANT} {code_span(command_line(*remedy))}")
    if points:
        yield from ("", *(f"- {point}" for point in points))
    for title, header, rows in tables:
        if rows:
            yield from ("", f"### {title}", "")
            for row in (header or [""] * len(rows[0]), ["---"] * len(rows[0]), *rows):
                yield f"| {' | '.join(code_span(cell) if isinstance(cell, Untrusted) else cell for cell in row)} |"


def code_span(text: str, limit: int = _CELL_CHARS) -> str:
    # A bar ends a table's cell even inside a code span, and renderers disagree on how to escape it there.
    shown = safe(text, limit).replace("|", "¦")
    if not shown.strip():
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if len(fence) > 1 else f"`{shown}`"
