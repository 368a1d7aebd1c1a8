"""The `better` and `range` of a scorer's dict."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.scale import MAX_SCORE, Scale


def check_scale(entry: Mapping[str, Any]) -> Scale:
    better, bounds = entry.get("better", "higher"), entry.get("range", (0, 1))
    if not (isinstance(better, str) and better in ("higher", "lower")):
        raise InputError(f'A scorer\'s "better" is "higher" or "lower", not {quote(better)}.')
    if isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(_is_bound, bounds)):
        scale = Scale.of({"better": entry.get("better", "higher"), "range": list(bounds)})
        if scale.low < scale.high:
            return scale
    raise InputError(
        f'A scorer\'s "range" is its lowest value and then its highest, with None for an open end, '
        f"as in (1, 5) or (0, None), not {quote(bounds)}."
    )


def _is_bound(bound: object) -> bool:
    if not isinstance(bound, Real) or isinstance(bound, bool):
        return bound is None
    size: Any = abs(bound)
    return bool(size <= MAX_SCORE or size == float("inf"))
