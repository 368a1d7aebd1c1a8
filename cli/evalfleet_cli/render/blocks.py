"""What the guard stopped, with the entries to paste, and the stubs that were never called."""

import json
from collections.abc import Iterable, Sequence

from evalfleet_cli.render.text import paint, paragraphs, table
from evalfleet_core.base.figures import count, safe
from evalfleet_core.model.blocks import Block, BlockGroup, GuardSummary

_CELL_CHARS = 400


def guard_lines(found: GuardSummary | None) -> list[str]:
    """Return the guard's paragraphs of a report, or no lines."""
    if found is None:
        return []
    in_trials = [group for group in found["blocked"] if group["trials"]]
    strays = [group for group in found["blocked"] if not group["trials"]]
    never_called = ", ".join(safe(name, _CELL_CHARS) for name in found["stubs_never_called"])
    return paragraphs(
        _groups("Blocked, so nothing was sent", in_trials),
        _entries(in_trials),
        _groups("Blocked outside any trial, which failed none", strays),
        [f"{paint('Stubs never called:', 'warning')} {never_called}"] if never_called else [],
    )[1:]


def _groups(title: str, groups: Sequence[BlockGroup]) -> list[str]:
    rows = []
    for group in groups:
        trials = count(group["trials"], "trial") if group["trials"] else ""
        rows.append([trials, paint(safe(group["destination"], _CELL_CHARS), "bad" if trials else "warning")])
        origins = dict.fromkeys(filter(None, map(_origin, group["blocks"])))
        rows += [["", paint(safe(origin, _CELL_CHARS), "quiet")] for origin in origins]
    return [paint(title, "quiet"), *table(rows, right=[0], indent="  ")] if rows else []


def _origin(block: Block) -> str:
    parts = (block["tool"] and f"in {block['tool']}", block["line"] and f"at {block['line']}")
    return ", ".join(filter(None, parts))


def _entries(groups: Sequence[BlockGroup]) -> list[str]:
    blocks = [block for group in groups for block in group["blocks"]]
    lines = []
    if stubs := ", ".join(f'{key}: "ok"' for key in _literals(block["stub"] for block in blocks)):
        lines.append(paint("To answer with a value or a function of your own, add to the Eval", "quiet"))
        lines.append(paint(f"  stubs={{{stubs}}}", "command"))
    if allow := ", ".join(_literals(block["allow"] for block in blocks)):
        lines.append(paint("To let it happen for real, add to the Eval", "quiet"))
        lines.append(paint(f"  allow=[{allow}]", "command"))
    return lines


def _literals(entries: Iterable[str | None]) -> list[str]:
    """Return each distinct entry as Python text that is safe to print."""
    return [
        json.dumps(entry, ensure_ascii=not entry.isprintable()) for entry in dict.fromkeys(entries) if entry
    ]
