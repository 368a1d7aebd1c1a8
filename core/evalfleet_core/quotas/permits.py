"""A rate limit, and when each of its permits falls due."""

from typing import NamedTuple

MIN_RATE = 1e-5
MAX_RATE = MAX_BURST = 1_000_000
MAX_COUNT = 1000
SLACK = 0.05
"""A permit is good for this share of a second. Spacing is wider by as much, so no second holds one too many."""


class RateLimit(NamedTuple):
    """A pace of requests that all who use its name share."""

    name: str
    requests_per_s: float
    burst: int


def schedule(limit: RateLimit, count: int, now: float, booked_until: float) -> tuple[list[float], float]:
    """Return the next permits' times, and how far the limit is then booked, by the generic cell rate algorithm."""
    spacing_s = (1 + SLACK) / limit.requests_per_s
    start = max(now, booked_until)
    times = [max(now, start + (index + 1 - limit.burst) * spacing_s) for index in range(count)]
    return times, start + count * spacing_s
