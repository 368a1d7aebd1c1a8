"""The results table: from the query string to one page of rows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, get_args
from urllib.parse import quote, unquote

from fastapi import Query

from evalfleet_core.analysis.slices import MAX_CHARS
from evalfleet_core.base.figures import UNSAFE, preview
from evalfleet_core.model.breakdown import Slice
from evalfleet_core.model.scalars import Outcome
from evalfleet_registry.refusals import InvalidQuery
from evalfleet_registry.store.browse import choosing, previews
from evalfleet_registry.store.browse.choosing import ANY_ERROR, SCORE, SCORER_ERROR, Choice
from evalfleet_registry.store.browse.previews import Preview
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments.rows import ExperimentRow

ROWS = 50
MAX_SEARCH_CHARS = 200
_SCORE_COLUMNS = 6
_OUTCOMES = (*get_args(Outcome), ANY_ERROR, SCORER_ERROR)
_LOST_IN_A_FORM = re.compile(f"[%=]|{UNSAFE.pattern}")


@dataclass
class Asked:
    """The table's form. An empty field asks for nothing, and the user's names and values come as `token`s."""

    q: Annotated[str, Query(max_length=MAX_SEARCH_CHARS)] = ""
    outcome: str = ""
    failing: str = ""
    slice: str = ""
    """`KEY=VALUE`, where the key of a tag is `tag`."""
    sort: str = ""
    order: Literal["asc", "desc"] = "asc"
    page: Annotated[int, Query(ge=1, le=2**31)] = 1

    @property
    def filtered(self) -> bool:
        return bool(self.q.strip() or self.outcome or self.failing or self.slice)


class Table(NamedTuple):
    """One page of the matching results, with the scores that have a column."""

    rows: list[Preview]
    first: int
    """The place of the first row among the matches, from 1."""
    matches: int
    pages: int
    unread: int
    scores: list[str]


def token(text: str) -> str:
    """Escape text so that it can be part of a parameter, and come back from a browser's form unchanged."""
    return _LOST_IN_A_FORM.sub(lambda match: quote(match[0], errors="surrogatepass"), text)


def read(conn: Connection, experiment: ExperimentRow, asked: Asked, deadline: float) -> Table:
    scores = list(experiment.scores)
    choice = _choice(asked, scores)
    start = (asked.page - 1) * ROWS
    chosen = choosing.choose(
        conn,
        experiment,
        choice,
        slice(start, start + ROWS),
        descending=asked.order == "desc",
        deadline=deadline,
    )
    columns = [
        name
        for index, name in enumerate(scores)
        if index < _SCORE_COLUMNS or name == choice.failing or SCORE + name == choice.sort
    ]
    rows = previews.read(conn, experiment, chosen.numbers)
    return Table(rows, start + 1, chosen.matches, -(-chosen.matches // ROWS), chosen.unread, columns)


def options(
    experiment: ExperimentRow, asked: Asked, slices: Mapping[str, list[Slice]]
) -> dict[str, list[tuple[str, str]]]:
    """Return the values and labels that each filter offers. What was asked for is always among them."""
    seen = {*experiment.tally["outcomes"], asked.outcome, ANY_ERROR}
    if experiment.tally["scorer_errors"]:
        seen.add(SCORER_ERROR)
    labels = {
        f"{token(key)}={token(one['value'])}": f"{key}: {one['value']}"
        for key, values in slices.items()
        for one in values
    }
    if asked.slice:
        labels.setdefault(asked.slice, _text(asked.slice.replace("=", ": ", 1)))
    return {
        "outcome": [(name, name.replace("_", " ")) for name in _OUTCOMES if name in seen],
        "failing": [(token(name), name) for name in experiment.scores],
        "slice": list(labels.items()),
    }


def _choice(asked: Asked, scores: list[str]) -> Choice:
    if asked.outcome and asked.outcome not in _OUTCOMES:
        raise InvalidQuery(
            f"The outcome must be one of {', '.join(_OUTCOMES)}, not {preview(asked.outcome, 60)}."
        )
    failing, sort = _text(asked.failing), _text(asked.sort)
    if sort not in ("", "duration", "cost") and not sort.startswith(SCORE):
        raise InvalidQuery(f"Results are sorted by duration, cost or {SCORE}NAME, not {preview(sort, 60)}.")
    for name in (failing, sort.removeprefix(SCORE) if sort.startswith(SCORE) else ""):
        if name and name not in scores:
            raise InvalidQuery(f"This experiment has no score named {preview(name, 60)}.")
    key, equals, value = asked.slice.partition("=")
    if asked.slice and not (equals and 0 < len(_text(value)) <= MAX_CHARS):
        raise InvalidQuery(f"A slice is KEY=VALUE, such as tag=refunds, not {preview(asked.slice, 60)}.")
    label = (_text(key), _text(value)) if asked.slice else None
    return Choice(asked.outcome or None, failing or None, label, asked.q.strip() or None, sort or None)


def _text(given: str) -> str:
    try:
        return unquote(given, errors="surrogatepass")
    except UnicodeDecodeError:
        return given
