"""The lines in which two versions of a text, or of a file in a code snapshot, differ."""

import difflib
from collections.abc import Callable, Iterable, Sequence

from evalfleet_core.snapshots import File, decompress

_CONTEXT = 3
_MAX_MATCHED = 2000
"""Matching lines takes quadratic time at worst."""


def text_of(file: File, frames: Callable[[Sequence[str]], Iterable[bytes]]) -> str | None:
    """Return a file's text, or None if it is large or is not text. `frames` reads its pieces."""
    if len(file.pieces) > 1:
        return None
    data = b"".join(map(decompress, frames(file.pieces))) if file.pieces else b""
    return None if b"\0" in data else data.decode(errors="replace")


def hunks(before: str | None, after: str | None) -> list[str]:
    """Return a unified diff without its two heading lines, or else one sentence that says why there is none."""
    if before is None or after is None:
        return ["It is large, or is not text."]
    old, new = before.splitlines(), after.splitlines()
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    if start == len(old) == len(new):
        return ["Its lines are the same, but not its line endings, its mode or whether it exists."]
    if max(len(old), len(new)) - start - end > _MAX_MATCHED:
        gone, added = old[start : len(old) - end], new[start : len(new) - end]
        return [_heading(start, len(gone), start, len(added)), *_marked("-", gone), *_marked("+", added)]
    start, end = max(0, start - _CONTEXT), max(0, end - _CONTEXT)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    lines = []
    for group in difflib.SequenceMatcher(a=old, b=new).get_grouped_opcodes(_CONTEXT):
        (_, old_from, _, new_from, _), (_, _, old_to, _, new_to) = group[0], group[-1]
        lines.append(_heading(start + old_from, old_to - old_from, start + new_from, new_to - new_from))
        for kind, old_from, old_to, new_from, new_to in group:
            lines += _marked(" " if kind == "equal" else "-", old[old_from:old_to])
            lines += [] if kind == "equal" else _marked("+", new[new_from:new_to])
    return lines


def _shared(old: Sequence[str], new: Sequence[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(old), len(new)))


def _marked(sign: str, lines: Iterable[str]) -> list[str]:
    return [sign + line for line in lines]


def _heading(old_from: int, old_lines: int, new_from: int, new_lines: int) -> str:
    return f"@@ -{_span(old_from, old_lines)} +{_span(new_from, new_lines)} @@"


def _span(start: int, lines: int) -> str:
    return str(start + 1) if lines == 1 else f"{start + bool(lines)},{lines}"
