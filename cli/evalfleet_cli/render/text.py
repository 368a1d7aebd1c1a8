"""The small pieces that every report is made of."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import click

from evalfleet_core.base.figures import command_line, score
from evalfleet_core.model.summary import Estimate

Tone = Literal["good", "bad", "warning", "strong", "quiet", "command"]
_STYLES: dict[Tone, dict[str, Any]] = {
    "good": {"fg": "green"},
    "bad": {"fg": "red"},
    "warning": {"fg": "yellow"},
    "strong": {"bold": True},
    "quiet": {"dim": True},
    "command": {"fg": "cyan"},
}


def paint(text: str, tone: Tone) -> str:
    return click.style(text, **_STYLES[tone]) if text else ""


def command(*arguments: str) -> str:
    return paint(command_line(*arguments), "command")


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "") -> Iterator[str]:
    """Align cells that are already safe. Rows are never wrapped, so that each stays one line for grep."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _width(cell))
            if width:
                cells.append(padding + cell if index in right else cell + padding)
        yield (indent + "  ".join(cells)).rstrip()


def titled(titles: Iterable[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Return a table under a row of titles, or no lines if it has no rows."""
    body = list(rows)
    return list(table([[paint(title, "quiet") for title in titles], *body], right)) if body else []


def facts(by_label: Mapping[str, str], indent: str = "") -> list[str]:
    """Return a line for each fact that is not empty, after its label."""
    return list(
        table([[paint(label, "quiet"), fact] for label, fact in by_label.items() if fact], indent=indent)
    )


def paragraphs(*sections: Sequence[str]) -> list[str]:
    """Join the sections that have lines, each after a blank one."""
    return [line for section in sections if section for line in ("", *section)]


def interval(estimate: Estimate) -> str:
    return " to ".join(map(score, estimate["ci95"] or ()))


def when(timestamp_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp_s))


def _width(cell: str) -> int:
    plain = click.unstyle(cell)
    if plain.isascii():
        return len(plain)
    from rich.cells import cell_len

    return cell_len(plain)
