"""How a comparison is put into words, in the terminal and in the viewer alike."""

from collections.abc import Iterator

from evalfleet_core.base.figures import duration_or_unknown, usd_or_unknown
from evalfleet_core.gates.regression import MIN_PAIRS
from evalfleet_core.model.breakdown import ErrorGroup, Errors
from evalfleet_core.model.comparison import ROLES, Role, ScoreDecision, Side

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


def rule(row: ScoreDecision) -> str:
    """Name the rule that judged a score which could be compared."""
    if row["rule"] == "small_sample" or row["test"] is None:
        return f"mean alone (fewer than {MIN_PAIRS} pairs)"
    return f"{_TESTS[row['test']]} test"


def detectable_drop(row: ScoreDecision) -> str:
    return f"{row['detectable_drop']:.3f}" if row["detectable_drop"] else "any"


def costs(before: Side, after: Side) -> Iterator[list[str]]:
    """Yield a row for the cost and for each latency: a label, each side's figure, and the change."""
    for label, old, new, show in (
        ("Total cost", before["cost_usd"], after["cost_usd"], usd_or_unknown),
        ("Latency p50", before["latency_p50_s"], after["latency_p50_s"], duration_or_unknown),
        ("Latency p90", before["latency_p90_s"], after["latency_p90_s"], duration_or_unknown),
    ):
        if old is not None or new is not None:
            yield [label, show(old), show(new), f"{new / old - 1:+.0%}" if old and new is not None else ""]


def causes(errors: dict[Role, Errors]) -> Iterator[tuple[int, int, ErrorGroup]]:
    """Yield each cause of error, the candidate's first, as its trials on each side and its group."""
    before, after = (
        {(group["scorer"], group["cause"]): group for group in errors[side]["groups"]} for side in ROLES
    )
    for key in {**after, **before}:
        old, new = (side[key]["trials"] if key in side else 0 for side in (before, after))
        yield old, new, after.get(key) or before[key]
