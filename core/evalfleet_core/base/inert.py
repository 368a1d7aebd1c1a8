"""Users' text in forms that are harmless to a terminal and always encode."""

import functools
import json
import re

UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What could command a terminal, reorder or break a line, or fail to encode."""


def spelled(text: str, *, multiline: bool = False) -> str:
    """Write what is unsafe as Python would escape it. `multiline` keeps newlines and tabs."""
    if text.isprintable():
        return text

    def spell(match: re.Match[str]) -> str:
        kept = multiline and match[0] in "\n\t"
        return match[0] if kept else match[0].encode("unicode_escape").decode()

    return UNSAFE.sub(spell, text)


def document(value: object, indent: int | None = 2) -> str:
    """Write strict JSON that reads well in any script, and is harmless to a terminal."""
    text = _encoder(indent).encode(value)
    if text.isascii() and "\x7f" not in text:
        return text
    # json escapes every newline within a string, so those that remain are the indentation's.
    return UNSAFE.sub(lambda match: "\n" if match[0] == "\n" else f"\\u{ord(match[0]):04x}", text)


@functools.cache
def _encoder(indent: int | None) -> json.JSONEncoder:
    return json.JSONEncoder(indent=indent, ensure_ascii=False, allow_nan=False)
