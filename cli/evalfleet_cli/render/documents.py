"""The JSON that commands print."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from evalfleet._public import public as public
from evalfleet_cli.render.text import UNSAFE

if TYPE_CHECKING:
    from evalfleet._wire import Result

_LEADING_RESULT_FIELDS = (
    *("case_id", "trial", "outcome", "input", "expected", "output"),
    *("scores", "tool_calls", "error", "attempts", "trace_id"),
)


def document(value: object, indent: int | None = 2) -> str:
    """Strict JSON that reads well in any script, and is as harmless to a terminal as our other output."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)
    # json escapes every newline within a string, so those that remain are the indentation's.
    return UNSAFE.sub(lambda match: "\n" if match[0] == "\n" else f"\\u{ord(match[0]):04x}", text)


def result_line(result: Result) -> str:
    return document({**dict.fromkeys(_LEADING_RESULT_FIELDS), **result}, indent=None)
