"""Finding the list of cases in a JSON or YAML object, from an outline of that object."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evalfleet_core.base.checks import quote
from evalfleet_orchestrator.cases.columns import candidates, has_input
from evalfleet_orchestrator.cases.naming import Naming, folded
from evalfleet_orchestrator.cases.reading import Unreadable

Keys = tuple[str, ...]
"""The keys that lead from the outermost object to a list."""

CASES: Keys = ("cases",)
MAX_OUTLINE_DEPTH = 4
MAX_OUTLINE_KEYS = 10_000


class Listed(NamedTuple):
    """What an outline has in a list's place. Its other values are objects, outlined in turn, and None."""

    first: object
    length: int


def keys_of_cases(outline: dict[str, Any], naming: Naming) -> Keys:
    """Return the keys to the cases of a file that is one object without `cases`, or `CASES` if it is one case."""
    lists = dict(_lists(outline, ()))
    with_input = [keys for keys, listed in lists.items() if has_input(listed.first, naming)]
    if _is_by_column(outline):
        raise Unreadable(None, 'the file holds a table by columns. Save it with to_json(orient="records")')
    if has_input(whole := _filled(outline), naming):
        inputs = candidates("input", whole, naming)
        rivals = [
            keys for keys in with_input if keys[0] not in (*inputs, *candidates("metadata", whole, naming))
        ]
        if not rivals or naming.paths or candidates("expected", whole, naming):
            return CASES
        # A prompt beside a list of cases is the one that they share.
        if list(map(folded, inputs)) != ["prompt"]:
            raise Unreadable(
                None,
                f"the file could be one case, or hold its cases under {_shown(rivals[0])}. "
                "Put it in a list if it is one, or else make that key a `cases` of the outermost object",
            )
    if len(with_input) > 1:
        raise Unreadable(
            None,
            f"{' and '.join(map(_shown, with_input[:2]))} both hold cases. "
            "Make the one to read a `cases` of the outermost object, or join them",
        )
    # With no input anywhere, the refusal that follows should be about the likeliest cases.
    return with_input[0] if with_input else max(lists, key=lambda keys: lists[keys].length, default=CASES)


def _is_by_column(outline: dict[str, Any]) -> bool:
    """Tell whether this is a table as pandas saves one, unless told to save records."""
    numbered = [isinstance(value, dict) and list(value)[:2] == ["0", "1"] for value in outline.values()]
    return (len(numbered) > 1 and all(numbered)) or outline.keys() == {"columns", "index", "data"}


def _lists(outline: dict[str, Any], above: Keys) -> Iterator[tuple[Keys, Listed]]:
    for key, value in outline.items():
        if isinstance(value, dict):
            yield from _lists(value, (*above, key))
        elif isinstance(value, Listed) and isinstance(value.first, dict):
            yield (*above, key), value


def _filled(value: Any) -> Any:
    """Return an outline as plain data, in which each list repeats its first item."""
    if isinstance(value, Listed):
        return [value.first] * min(value.length, MAX_OUTLINE_KEYS)
    return {key: _filled(item) for key, item in value.items()} if isinstance(value, dict) else value


def _shown(keys: Keys) -> str:
    return quote(".".join(keys))
