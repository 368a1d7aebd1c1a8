"""A verdict's tables, as plain cells that the terminal and Markdown each make safe in their own way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from evalfleet_cli.render.text import Tone, paint, safe, table
from evalfleet_core.gates.thresholds import describe_threshold

if TYPE_CHECKING:
    from evalfleet_core.model.comparison import Threshold

CELL_CHARS = 160


class Theirs(str):
    """Text that came from a user, an agent or a model."""


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


_TONES: dict[str, Tone] = {"pass": "good", "regression": "bad", "error": "bad", "fail": "bad"}


def table_lines(tables: Iterable[Table]) -> Iterator[str]:
    for title, header, rows in tables:
        if rows:
            head = [[paint(cell, "quiet") for cell in header]] if header else []
            yield ""
            yield paint(title, "strong")
            yield from table([*head, *([_cell(cell) for cell in row] for row in rows)], indent="  ")


def _cell(cell: str) -> str:
    if isinstance(cell, Theirs):
        return safe(cell, CELL_CHARS)
    return paint(cell, _TONES[cell]) if cell in _TONES else cell


def limits_table(limits: Sequence[Threshold]) -> Table:
    rows = [[*_described(limit), "pass" if limit["passed"] else "fail"] for limit in limits]
    return Table("Limits", ("Of", "Value", "Threshold", "Verdict"), rows)


def limit_reasons(limits: Sequence[Threshold]) -> list[str]:
    return ["{} is {}, and must be {}.".format(*_described(limit)) for limit in limits if not limit["passed"]]


def _described(limit: Threshold) -> tuple[str, str, str]:
    name, shown, wanted = describe_threshold(limit)
    return Theirs(name) if limit["score"] else name, shown, wanted


def closing_lines(passed: bool | None, reasons: Sequence[str], warnings: Sequence[str]) -> list[str]:
    """`passed` is None when there is no verdict."""
    lines = [f"{paint('Warning:', 'warning')} {safe(warning)}" for warning in warnings]
    if passed:
        return [*lines, f"{paint('Passed', 'good')} every gate."]
    opening = paint("No verdict:" if passed is None else "Gate failed:", "bad")
    return [*lines, opening, *(f"  {safe(reason)}" for reason in reasons)]
