"""Error groups, flaky cases and slices."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalfleet_cli.render.text import count, paint, safe, score, table

_SHOWN = 5
_EXAMPLES_SHOWN = 3


def error_lines(breakdown: Mapping[str, Any]) -> list[str]:
    groups, others = breakdown["errors"]["groups"], breakdown["errors"]["others"]
    rows = []
    for group in groups[:_SHOWN]:
        error = group["error"] if group["scorer"] is None else f"{group['scorer']}: {group['error']}"
        kind = "scorer error" if group["scorer"] is not None else safe(group["kind"])
        examples = ", ".join(map(_case_name, group["examples"][:_EXAMPLES_SHOWN]))
        more = ", …" if len(group["examples"]) > _EXAMPLES_SHOWN else ""
        rows.append([f"{group['trials']:,}", paint(kind, "bad"), safe(error, 400)])
        rows.append(["", "", paint(f"in {examples}{more}", "quiet")])
    lines = [paint("Errors by cause", "quiet"), *table(rows, right=[0], indent="  ")]
    if others := others + sum(group["trials"] for group in groups[_SHOWN:]):
        lines.append(f"  and {others:,} more, of other causes")
    return lines


def flaky_lines(breakdown: Mapping[str, Any]) -> list[str]:
    flaky = breakdown["flaky"]
    if not flaky["count"]:
        return []
    rows = [
        [
            _case_name(case),
            ", ".join(
                f"{safe(name, 60)} {own['passed']} of {own['trials']}" for name, own in case["scores"].items()
            ),
        ]
        for case in flaky["cases"][:_SHOWN]
    ]
    title = count(flaky["count"], "flaky case")
    if flaky["count"] > len(rows):
        title = f"First {len(rows)} of {title}"
    return [paint(f"{title}, with the trials that passed", "quiet"), *table(rows, indent="  ")]


def slice_sections(breakdown: Mapping[str, Any]) -> list[list[str]]:
    sections = [_slice_table(key, slices) for key, slices in breakdown["slices"].items()]
    notes = [f"Left out of {safe(key, 60)}: {reason}." for key, reason in breakdown["unsliced"].items()]
    return [*sections, notes]


def _slice_table(key: str, slices: Sequence[Mapping[str, Any]]) -> list[str]:
    titles = [f"By {safe(key, 60)}", "Cases", *(safe(name, 60) for name in slices[0]["scores"])]
    rows = [
        [safe(own["value"], 60), f"{own['cases']:,}", *map(_estimate, own["scores"].values())]
        for own in slices
    ]
    return list(table([[paint(title, "quiet") for title in titles], *rows], right=[1]))


def _estimate(figures: Mapping[str, Any]) -> str:
    interval = f" ({' to '.join(map(score, figures['ci95']))})" if figures["ci95"] else ""
    return paint(score(figures["value"]), "strong") + interval


def _case_name(case: Mapping[str, Any]) -> str:
    return safe(case.get("case_alias") or case["case_id"], 60)
