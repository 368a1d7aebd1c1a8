"""How figures, values and commands are written, with users' text made harmless to a terminal and sure to encode."""

import functools
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What could command a terminal, reorder or break a line, or fail to encode."""
_UNSAFE_IN_LINES = re.compile(f"{UNSAFE.pattern}(?<![\n\t])")


def spelled(text: str, *, multiline: bool = False) -> str:
    """Write what is unsafe as Python would escape it. `multiline` keeps newlines and tabs."""
    if text.isprintable():
        return text
    unsafe = _UNSAFE_IN_LINES if multiline else UNSAFE
    return unsafe.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def safe(text: str, limit: int | None = None, *, multiline: bool = False) -> str:
    """Make text inert, by spelling out what is unsafe, and cut it to `limit` characters."""
    if limit is None:
        return spelled(text, multiline=multiline)
    shown = spelled(text[: limit + 1], multiline=multiline)
    return shown if len(shown) <= limit else f"{shown[: limit - 1]}…"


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


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: object, indent_up_to: int = 0) -> str:
    """Show text as it is, and anything else as JSON. Indenting is slow, so only short JSON gets it."""
    if isinstance(value, str):
        return value
    text = as_json(value)
    return json.dumps(value, ensure_ascii=False, indent=2) if len(text) <= indent_up_to else text


def preview(value: object, limit: int) -> str:
    """Show a stored value on one line, as JSON, so that `"1"` and `1` look different."""
    return safe(as_json(value), limit)


def command_line(*arguments: str) -> str:
    """Write an `evalfleet` command that can be pasted into a shell."""
    return " ".join(["evalfleet", *map(_quoted, arguments)])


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
    """Show a score to three decimals, never rounding a near miss to a perfect 1 or a rare success to 0."""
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


def revisions(live_from: int, live_until: int | None) -> str:
    """Say when a record's version was live."""
    if live_until is None:
        return f"since revision {live_from}"
    last = live_until - 1
    return f"in revision {last}" if last == live_from else f"in revisions {live_from} to {last}"


def cost(usage: Mapping[str, Any], unknown: str = "unknown") -> str:
    if usage["cost_usd"] is not None:
        return usd(usage["cost_usd"])
    return f"at least {usd(usage['known_cost_usd'])}" if usage.get("known_cost_usd") else unknown


def usd(amount: float) -> str:
    """Show dollars, never rounding a small cost to nothing."""
    return f"${amount:,.4f}" if amount >= 0.001 or not amount else f"${max(amount, 1e-6):.6f}"


def usd_or_unknown(amount: float | None) -> str:
    return "unknown" if amount is None else usd(amount)


def duration_or_unknown(amount: float | None) -> str:
    return "unknown" if amount is None else duration(amount)
