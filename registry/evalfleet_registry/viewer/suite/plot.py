"""An eval's arms as score against cost, laid out for a chart whose sides are 100 units long."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from evalfleet_core.base.figures import as_text, safe
from evalfleet_core.model.scale import Scale
from evalfleet_core.suites.leaderboard import ArmScore, LeaderboardRow
from evalfleet_registry.viewer.axes import Axis, score_axis

_LOG_FROM_RATIO = 8
_LABEL_CHARS = 22
_CHAR_WIDTH, _LINE_HEIGHT, _GAP = 2.2, 7, 3
"""On the narrowest screen."""


class Dot(NamedTuple):
    """One arm, and where it and the ends of its interval lie."""

    row: LeaderboardRow
    score: ArmScore
    x: float
    y: float
    top: float
    bottom: float
    label: str = ""
    """Empty where there is no room for it."""
    is_label_left: bool = False


class Plot(NamedTuple):
    """The arms that have both a rank and a known cost, best first."""

    scores: Axis
    costs: Axis
    cost_ticks: list[float]
    dots: list[Dot]

    @property
    def frontier(self) -> str:
        return " ".join(
            f"{x},{y}" for x, y in sorted((dot.x, dot.y) for dot in self.dots if dot.score["frontier"])
        )


def draw(arms: Sequence[tuple[LeaderboardRow, ArmScore]]) -> Plot | None:
    """Lay out the arms, which are given best first. It takes two."""
    known = [
        (row, own, cost_usd, value, own["ci95"] or [value, value])
        for row, own in arms
        if own["rank"]
        and (cost_usd := row["cost_per_trial_usd"]) is not None
        and (value := own["value"]) is not None
    ]
    if len(known) < 2 or (scores := score_axis([one[4] for one in known], Scale.of(known[0][1]))) is None:
        return None
    costs, ticks = _cost_axis([one[2] for one in known])
    dots = [
        Dot(row, own, costs.place(cost_usd), scores.depth(value), scores.depth(high), scores.depth(low))
        for row, own, cost_usd, value, (low, high) in known
    ]
    return Plot(scores, costs, ticks, _labelled(dots))


def _cost_axis(costs: Sequence[float]) -> tuple[Axis, list[float]]:
    low, high = min(costs), max(costs)
    if not high:
        return Axis(0, 0), [0]
    powers = range(math.floor(math.log10(low or high)) - 1, math.ceil(math.log10(high)) + 1)
    rounds = [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]
    if low and high / low >= _LOG_FROM_RATIO:
        axis = Axis(low / 1.4, high * 1.4, is_log=True)
        ticks = [tick for tick in rounds if axis.low <= tick <= axis.high]
        return axis, ticks[:: -(-len(ticks) // 5)]
    step = next(step for step in rounds if 4 * step >= high * 1.05)
    ticks = [step * number for number in range(math.ceil(high * 1.05 / step) + 1)]
    return Axis(0, ticks[-1]), ticks


def _labelled(dots: Sequence[Dot]) -> list[Dot]:
    """Name each dot on a side where that covers no other name, those on the frontier first."""
    taken: list[tuple[float, float, float]] = []
    found = list(dots)
    for index, dot in sorted(enumerate(dots), key=lambda pair: not pair[1].score["frontier"]):
        label = safe(", ".join(map(as_text, dot.row["arm"].values())), _LABEL_CHARS)
        width = _GAP + len(label) * _CHAR_WIDTH
        for left in (dot.x, dot.x - width):
            right = left + width
            covers = any(
                abs(y - dot.y) < _LINE_HEIGHT and start < right and left < end for start, end, y in taken
            )
            if left >= 0 and right <= 100 and not covers:
                taken.append((left, right, dot.y))
                found[index] = dot._replace(label=label, is_label_left=left < dot.x)
                break
    return found
