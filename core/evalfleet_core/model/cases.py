"""A case as it is stored: its `CaseBody` as JSON text, with a mark at the end if `expected` came from a table's cells.

Only scorers need the mark. Whatever shows, exports or compares a case reads it with `case_body`.
"""

import json
from typing import cast

from typing_extensions import TypedDict

from evalfleet_core.model.results import CaseBody

CELLS_MARK = ',"cells":true}'
"""What takes the place of the closing brace."""
CELLS_KEY = "expected_from_cells"
"""The key that stands for the mark in a line of `dataset export`."""


class PinnedCase(TypedDict):
    """One of an experiment's cases."""

    case_id: str
    alias: str
    """The id that it has in its file, which for a dataset's record is not `case_id`."""
    body: str


def marked(text: str) -> str:
    return text[:-1] + CELLS_MARK


def unmarked(text: str) -> str:
    return text.removesuffix(CELLS_MARK) + "}" if has_cells(text) else text


def has_cells(text: str) -> bool:
    return text.endswith(CELLS_MARK)


def case_body(text: str) -> CaseBody:
    return cast(CaseBody, json.loads(unmarked(text)))
