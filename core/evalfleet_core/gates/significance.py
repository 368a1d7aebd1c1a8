"""The tests behind the gate. Every p-value is two-sided."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import count


def sign_test(better: int, worse: int) -> float:
    """Return the chance that fair coins split this unevenly. On pass-or-fail pairs it is exact McNemar."""
    fewer, more = sorted((better, worse))
    if more - fewer <= 1:
        return 1.0
    return 2 * _incomplete_beta(more, fewer + 1, 0.5, 0.5)


def t_test(t: float, degrees: int) -> float:
    """Return the chance that Student's t lies at least this far from 0."""
    total = degrees + t * t
    return _incomplete_beta(degrees / 2, 0.5, degrees / total, t * t / total)


@lru_cache(maxsize=64)
def t_critical(alpha: float, degrees: int) -> float:
    """Return the t whose p-value is `alpha`."""
    low, high = 0.0, 1 / alpha  # beyond the answer even for one degree of freedom
    while high - low > 1e-12 * high:
        middle = (low + high) / 2
        low, high = (middle, high) if t_test(middle, degrees) > alpha else (low, middle)
    return high


def holm(p_values: Mapping[str, float], untested: int = 0) -> dict[str, float]:
    """Adjust p-values by Holm's step-down method, which holds however the scores are correlated.

    The family may have `untested` members too, which count as if their p-value were 1.
    """
    adjusted = {}
    highest = 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) + untested - rank) * p_values[name])
        adjusted[name] = min(1.0, highest)
    return adjusted


def _incomplete_beta(a: float, b: float, x: float, rest: float) -> float:
    """Return the regularized I_x(a, b). `rest` is 1 - x, which the caller knows without cancellation.

    SciPy has this, but is too heavy to install beside every agent. It is the tests' oracle.
    """
    if x == 0 or rest == 0:
        return x
    if x * (a + b + 2) > a + 1:
        return 1 - _beta_fraction(b, a, rest, x)
    return _beta_fraction(a, b, x, rest)


def _beta_fraction(a: float, b: float, x: float, rest: float) -> float:
    """Return I_x(a, b) by Lentz's method on its continued fraction, which converges fast left of the mean."""
    fraction, upper, lower = 1.0, 1.0, 0.0
    for step in count(1):
        m = step // 2
        factors = -(a + m) * (a + b + m) if step % 2 else m * (b - m)
        term = factors * x / ((a + step - 1) * (a + step))
        upper, lower = 1 + term / upper, 1 / (1 + term * lower)
        fraction *= upper * lower
        if step % 2 and abs(upper * lower - 1) < 1e-14:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log(rest) - log_beta) / (a * fraction)
