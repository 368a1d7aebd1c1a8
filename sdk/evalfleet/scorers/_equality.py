"""The default scorer. It has a file of its own, since every start reads this one to work out its version."""

import enum
import numbers
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from evalfleet._declare.cells import is_cell
from evalfleet._declare.scorer import Score, inline, reads
from evalfleet.scorers._declaring import Noted
from evalfleet.scorers._reading.outputs import unwrapped

_NUMBER = r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,4})?"


@inline
@reads(None)
def exact_match(output: Any, expected: Any) -> bool | Score | None:
    """Whether `output == expected`, as Python sees it, with Unicode in one form.

    So `1` equals `1.0` but not `"1"`, a tuple equals no list, and case and spaces count. A scalar matches any
    item of an expected list, and a table's cell equals the number or boolean that it spells. A framework's
    message counts as its text. Abstains on a case without `expected`.
    """
    if expected is None:
        return None
    if _matches(output, expected):
        return True
    if (inner := unwrapped(output)) is not output and _matches(inner, expected):
        return True
    if inner is None:
        return Noted(
            False, comment="The output has no readable answer: it is None, or a message without text."
        )
    if isinstance(inner, str) != isinstance(expected, str) and not isinstance(expected, list):
        kinds = ["text" if isinstance(value, str) else type(value).__name__ for value in (inner, expected)]
        return Noted(False, comment=f"The output is {kinds[0]}, and expected is {kinds[1]}.")
    return False


def _matches(output: Any, expected: Any) -> bool:
    if getattr(output, "shape", None) == ():
        output = output.item()
    if isinstance(expected, list) and isinstance(output, str | numbers.Number | enum.Enum):
        return any(_equal(output, item) for item in expected)
    return _equal(output, expected)


def _equal(output: Any, expected: Any) -> bool:
    if output == expected:
        return True
    if isinstance(expected, str):
        if isinstance(output, str):
            return unicodedata.normalize("NFC", output) == unicodedata.normalize("NFC", expected)
        return is_cell(expected) and _spells(expected.strip(), output)
    if isinstance(output, list) and isinstance(expected, list):
        return len(output) == len(expected) and all(map(_equal, output, expected))
    if isinstance(output, Mapping) and isinstance(expected, Mapping):
        own, wanted = _by_normal_key(output), _by_normal_key(expected)
        return own.keys() == wanted.keys() and all(_equal(own[key], wanted[key]) for key in wanted)
    return False


def _by_normal_key(items: Mapping[Any, Any]) -> dict[Any, Any]:
    return {unicodedata.normalize("NFC", key) if isinstance(key, str) else key: items[key] for key in items}


def _spells(cell: str, output: Any) -> bool:
    if getattr(output, "shape", None) == ():
        output = output.item()
    if isinstance(output, bool):
        return cell.lower() == str(output).lower()
    if not (isinstance(output, numbers.Number) and re.fullmatch(_NUMBER, cell)):
        return False
    value = Decimal(cell.replace(",", ""))
    return bool(output == (float(value) if isinstance(output, float) else value))
