"""The small pieces that every report is made of."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import click

from evalfleet_core.base.figures import command_line, count, duration, preview, safe, score

__all__ = ["Tone", "command", "count", "duration", "paint", "preview", "safe", "score", "table"]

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


def _width(cell: str) -> int:
    plain = click.unstyle(cell)
    if plain.isascii():
        return len(plain)
    from rich.cells import cell_len

    return cell_len(plain)
