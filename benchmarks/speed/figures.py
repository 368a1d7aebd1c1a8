"""What a benchmark measures, and the table of several runs."""

from collections import defaultdict
from statistics import median
from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None


def table(figures):
    """Markdown, with a row for each name: the median of its runs, their range, and its target."""
    runs = defaultdict(list)
    for figure in figures:
        runs[figure.name].append(figure)
    yield "| Measure | Median | Range | Runs | Target |"
    yield "|---|--:|--:|--:|---|"
    for name, own in runs.items():
        values = [figure.value for figure in own]
        middle, spread = median(values), f"{number(min(values))} to {number(max(values))}"
        yield f"| {name} | {number(middle)} | {spread * (len(own) > 1)} | {len(own)} | {_target(own[0], middle)} |"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _target(figure, value):
    if figure.at_most is not None:
        return f"At most {number(figure.at_most)}: {'met' if value <= figure.at_most else 'missed'}"
    if figure.at_least is not None:
        return f"At least {number(figure.at_least)}: {'met' if value >= figure.at_least else 'missed'}"
    return ""
