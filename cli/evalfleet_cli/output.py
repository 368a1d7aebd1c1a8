"""What a command gives back: its answer on standard output, all else on standard error, and an exit code."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable
from enum import IntEnum
from typing import TextIO

import click

from evalfleet_core.base.errors import EvalfleetError
from evalfleet_core.base.figures import document
from evalfleet_core.model.verdict import Verdict


class Exit(IntEnum):
    PASSED = 0
    GATE_FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3


def exit_for_verdict(verdict: Verdict | None) -> Exit:
    if verdict is None:
        return Exit.NO_VERDICT
    if "unknown_score" in verdict["failed"]:
        return Exit.BAD_INPUT
    return Exit.PASSED if verdict["result"] == "pass" else Exit.GATE_FAILED


def reserve_stdout() -> TextIO:
    """Return the only way to standard output. Whatever else prints, now or at exit, reaches standard error."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


def answer(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Write lines, and stop quietly if their reader has left, as `head` does."""
    stream = stream or sys.stdout
    plain = not is_terminal(stream) or os.environ.get("NO_COLOR")
    answer_with_file((f"{click.unstyle(line) if plain else line}\n" for line in lines), stream, encoding=None)


def answer_json(value: object, stream: TextIO | None = None) -> None:
    answer_with_file([f"{document(value)}\n"], stream)


def answer_with_file(
    chunks: Iterable[str], stream: TextIO | None = None, encoding: str | None = "utf-8"
) -> None:
    """Write text as it is, by default in UTF-8 whatever the locale. None keeps the stream's encoding."""
    stream = stream or sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        for chunk in chunks:
            stream.write(chunk)
        stream.flush()
    except OSError as error:
        # Python flushes once more at exit, and would report that failure and change the exit code.
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise EvalfleetError(f"Cannot write the output: {error.strerror}.") from None


def tell(line: str) -> None:
    """Write to standard error. A run goes on though nobody is listening."""
    with contextlib.suppress(EvalfleetError):
        answer([line], sys.stderr)


def confirmed(question: str) -> bool:
    """Ask on standard error. No answer, as from a script, is a no."""
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        tell("")
        return False


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
