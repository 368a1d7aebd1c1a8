"""The small pieces that every report is made of."""

import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import click

from evalfleet._inert import UNSAFE, spelled

Tone = Literal["good", "bad", "warning", "strong", "quiet", "command"]
_STYLES: dict[Tone, dict[str, Any]] = {
    "good": {"fg": "green"},
    "bad": {"fg": "red"},
    "warning": {"fg": "yellow"},
    "strong": {"bold": True},
    "quiet": {"dim": True},
    "command": {"fg": "cyan"},
}


def safe(text: str, limit: int | None = None, *, multiline: bool = False) -> str:
    """Make text inert in a terminal, by spelling out what is unsafe, and cut it to `limit` characters.

    Square brackets need nothing, because no text is ever given to rich as markup.
    """
    if limit is None:
        return spelled(text, multiline=multiline)
    shown = spelled(text[: limit + 1], multiline=multiline)
    return shown if len(shown) <= limit else f"{shown[: limit - 1]}…"


def preview(value: object, limit: int) -> str:
    """A stored value on one line, as JSON, so that `"1"` and `1` look different."""
    return safe(json.dumps(value, ensure_ascii=False), limit)


def paint(text: str, tone: Tone) -> str:
    return click.style(text, **_STYLES[tone]) if text else ""


def command(*arguments: str) -> str:
    """An `evalfleet` command that can be pasted into a shell."""
    return paint(" ".join(["evalfleet", *map(_quoted, arguments)]), "command")


def _quoted(argument: str) -> str:
    if not UNSAFE.search(argument):
        return shlex.quote(argument)
    escaped = UNSAFE.sub(
        lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="surrogatepass")),
        argument.replace("\\", "\\\\").replace("'", "\\'"),
    )
    return f"$'{escaped}'"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def score(value: float | None) -> str:
    """Three decimals, which never round a near miss to a perfect 1 or a rare success to 0."""
    if value is None:
        return "n/a"
    return f"{min(max(value, 0.001), 0.999) if 1e-9 < value < 1 - 1e-9 else value:.3f}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.{1 if seconds < 0.01 else 0}f}ms"
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h {minutes % 60:02}m"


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
