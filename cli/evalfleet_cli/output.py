"""Standard output carries a command's answer; everything else goes to standard error."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable
from typing import TextIO

import click

from evalfleet_core.base.errors import EvalfleetError


def reserve_stdout() -> TextIO:
    """Give the only way to standard output. Whatever else prints, now or at exit, reaches standard error."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


def answer(lines: Iterable[str], stream: TextIO | None = None, *, is_json: bool = False) -> None:
    """Write lines, and stop quietly if their reader has left, as `head` does."""
    stream = stream or sys.stdout
    plain = not (is_json or _has_colour(stream))
    chunks = (f"{click.unstyle(line) if plain else line}\n" for line in lines)
    _write(chunks, stream, "utf-8" if is_json else None)


def answer_with_file(chunks: Iterable[str]) -> None:
    """Write a file's text as it is, in UTF-8 whatever the locale."""
    _write(chunks, sys.stdout, "utf-8")


def _write(chunks: Iterable[str], stream: TextIO, encoding: str | None) -> None:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        for chunk in chunks:
            stream.write(chunk)
        stream.flush()
    except OSError as error:
        _discard(stream)
        if not isinstance(error, BrokenPipeError):
            raise EvalfleetError(f"Cannot write the output: {error.strerror}.") from None


def tell(line: str) -> None:
    """Write to standard error. A run goes on though nobody is listening."""
    with contextlib.suppress(EvalfleetError):
        answer([line], sys.stderr)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def _discard(stream: TextIO) -> None:
    """Python flushes once more at exit, and would report that failure and change the exit code."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
