"""How a comparison is put into words, in the terminal and in the viewer alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from evalfleet_core.base.figures import duration_or_unknown, usd_or_unknown
from evalfleet_core.gates.regression import MIN_PAIRS

Document = Mapping[str, Any]

PARTINGS = {
    "tool": "another tool is called",
    "arguments": "the arguments differ",
    "missing": "the candidate stops calling tools",
    "extra": "the candidate goes on calling tools",
    "result": "the same call is answered differently",
}
UNPAIRED = {"missing": "Only in the baseline", "added": "Only in the candidate", "changed": "Other content"}
CALLS_CUT = "The calls were too large to store whole, and are compared as stored."

_TESTS = {"mcnemar": "exact McNemar", "paired_t": "paired t", "sign": "sign"}


def signed(change: float | None) -> str:
    if change is None:
        return "n/a"
    return f"{change:+.1g}" if 0 < abs(change) < 0.0005 else f"{change:+.3f}"


def rule(row: Document) -> str:
    """What judged a score that has a rule."""
    if row["rule"] == "small_sample":
        return f"mean alone (fewer than {MIN_PAIRS} pairs)"
    return f"{_TESTS[row['test']]} test"


def detectable_drop(row: Document) -> str:
    return f"{row['detectable_drop']:.3f}" if row["detectable_drop"] else "any"


def costs(before: Document, after: Document) -> Iterator[list[str]]:
    """For cost and for latency: a label, each side's figure, and the change."""
    for label, key, show in (
        ("Total cost", "cost_usd", usd_or_unknown),
        ("Latency p50", "latency_p50_s", duration_or_unknown),
        ("Latency p90", "latency_p90_s", duration_or_unknown),
    ):
        old, new = before[key], after[key]
        if old is not None or new is not None:
            yield [label, show(old), show(new), f"{new / old - 1:+.0%}" if old and new is not None else ""]


def causes(errors: Document) -> Iterator[tuple[int, int, Document]]:
    """For each cause of error, the candidate's first: its trials on each side, and its group."""
    before, after = (
        {(group["scorer"], group["cause"]): group for group in errors[side]["groups"]}
        for side in ("baseline", "candidate")
    )
    for key in {**after, **before}:
        old, new = (side[key]["trials"] if key in side else 0 for side in (before, after))
        yield old, new, after.get(key) or before[key]
