"""Slices: the cases that share a tag, or a value of one metadata key."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

TAG = "tag"
"""The key of the slices by tag. A metadata key of that name adds to them."""
MAX_KEYS = 50
MAX_VALUES = 100
MAX_VALUES_OF_ONE_KEY = 1000
MAX_CHARS = 200
_FEWEST_TO_LOOK_UNIQUE = 10

Label = tuple[str, str | None]
"""A slice's key and value. The value is None where it could name no slice: long text, or an object."""

T = TypeVar("T")


def labels(case: Mapping[str, Any]) -> tuple[Label, ...]:
    """Return the slices that a case is in, each once. A list gives one for each of its items."""
    found: dict[Label, None] = {}
    for key, value in ((TAG, case.get("tags")), *(case.get("metadata") or {}).items()):
        for item in value if type(value) is list else (value,):
            if item is not None and item != "":
                found[key[:MAX_CHARS], _name(item)] = None
    return tuple(found)


def _name(value: object) -> str | None:
    if isinstance(value, str):
        return value if len(value) <= MAX_CHARS else None
    if isinstance(value, dict | list):
        return None
    return str(value).lower()[:MAX_CHARS]


class Slices(Generic[T]):
    """An accumulator for each slice, of which there is a bounded number.

    A slice is either complete or absent. With `only`, that key is kept even if it is nearly unique.
    """

    def __init__(self, new: Callable[[], T], only: str | None = None) -> None:
        self._new, self._only = new, only
        self._max_values = MAX_VALUES if only is None else MAX_VALUES_OF_ONE_KEY
        self._keys: dict[str, dict[str, T]] = {TAG: {}}
        self._uses: dict[str, int] = {TAG: 0}
        self._dropped: dict[str, str] = {}
        self._notes: dict[str, str] = {}

    def of(self, case_labels: Iterable[Label]) -> list[T]:
        """Return the accumulators to which one case belongs. Call it once for each case."""
        found = []
        for key, value in case_labels:
            if key in self._dropped or self._only not in (None, key):
                continue
            values = self._keys.get(key)
            if values is None or value not in values:
                values = self._admit(key, value)
            if values is not None and value is not None:
                self._uses[key] += 1
                found.append(values[value])
        return found

    def kept(self) -> dict[str, dict[str, T]]:
        """Return the slices to report, by key and then by value."""
        return {key: values for key, values in self._keys.items() if values and not self._nearly_unique(key)}

    def left_out(self) -> dict[str, str]:
        """Return, by key, why some or all of its slices are missing."""
        unique = {
            key: "nearly every case has a value of its own" for key in self._keys if self._nearly_unique(key)
        }
        return self._dropped | self._notes | unique

    def _admit(self, key: str, value: str | None) -> dict[str, T] | None:
        if key not in self._keys:
            if len(self._uses) > MAX_KEYS:
                return None
            self._keys[key], self._uses[key] = {}, 0
        values = self._keys[key]
        if value is not None and len(values) < self._max_values:
            values[value] = self._new()
            return values
        if key == TAG or self._only is not None:
            self._notes[key] = f"only the first {self._max_values:,} short values have a slice"
        else:
            too_many = f"it has over {MAX_VALUES} values"
            self._dropped[key] = "its values are objects or long text" if value is None else too_many
            del self._keys[key]
        return None

    def _nearly_unique(self, key: str) -> bool:
        if key == TAG or self._only is not None:
            return False
        return self._uses[key] >= _FEWEST_TO_LOOK_UNIQUE and len(self._keys[key]) > 0.8 * self._uses[key]
