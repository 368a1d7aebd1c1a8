"""What the guard stopped, with the entries to paste, and the stubs that were never called."""

from collections.abc import Sequence

from evalfleet_cli.render.text import paint, paragraphs, table
from evalfleet_core.base.figures import count, safe
from evalfleet_core.model.blocks import BlockGroup, GuardSummary
from evalfleet_core.wording import block_origins, lines_to_paste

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
        origins = block_origins(group["blocks"])
        rows += [["", paint(safe(origin, _CELL_CHARS), "quiet")] for origin in origins]
    return [paint(title, "quiet"), *table(rows, right=[0], indent="  ")] if rows else []


def _entries(groups: Sequence[BlockGroup]) -> list[str]:
    lines = []
    for lead, line in lines_to_paste([block for group in groups for block in group["blocks"]]):
        lines += [paint(lead, "quiet"), paint(f"  {line}", "command")]
    return lines
