"""The settings that `--set` and `--sweep` give: the arms that they make, and the keys that look misspelt."""

import difflib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from evalfleet_core.base.errors import InputError

MAX_EXPERIMENTS = 1000
_ALIKE = 0.8

Sweep = Mapping[str, Sequence[Any]]
"""Each swept key's values."""


def arms(overrides: Mapping[str, Any], sweep: Sweep) -> list[dict[str, Any]]:
    """Return the overrides of each combination, the last key changing fastest. No sweep gives one."""
    if both := sorted(overrides.keys() & sweep.keys()):
        raise InputError(f"{both[0]!r} is given by both --set and --sweep. Keep one.")
    check_size(math.prod(map(len, sweep.values())))
    return [
        {**overrides, **dict(zip(sweep, values, strict=True))}
        for values in itertools.product(*sweep.values())
    ]


def check_size(experiments: int) -> None:
    if experiments > MAX_EXPERIMENTS:
        raise InputError(
            f"A suite has at most {MAX_EXPERIMENTS:,} experiments, and this one would have {experiments:,}."
        )


def check_keys(flag: str, given: Iterable[str], declared: Collection[str]) -> None:
    """Refuse a key that no eval declares, if it is nearly one that is declared."""
    folded = {key.casefold(): key for key in declared}
    for key in given:
        if key not in declared and (near := difflib.get_close_matches(key.casefold(), folded, 1, _ALIKE)):
            raise InputError(
                f"{flag} {key}: no eval's config has that key. Did you mean {folded[near[0]]!r}? "
                f"If {key!r} is meant, declare it in Eval(config=...)."
            )
