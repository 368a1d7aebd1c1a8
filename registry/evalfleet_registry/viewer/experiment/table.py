"""The results table: from the query string to one page of rows."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Literal, NamedTuple, get_args
from urllib.parse import quote, unquote

from fastapi import Query

from evalfleet_core.analysis.breakdown import Figures
from evalfleet_core.analysis.causes import cause_id
from evalfleet_core.analysis.slices import MAX_CHARS
from evalfleet_core.base.figures import UNSAFE, preview
from evalfleet_core.model.breakdown import ErrorGroup
from evalfleet_core.model.results import Result
from evalfleet_core.model.scalars import Outcome
from evalfleet_registry.store.browse import choosing, previews
from evalfleet_registry.store.browse.choosing import ANY_ERROR, SCORE, SCORER_ERROR, Choice
from evalfleet_registry.store.browse.previews import Preview
from evalfleet_registry.store.db.database import Connection, Database
from evalfleet_registry.store.experiments import cases, results
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.viewer.forms import BadValue

ROWS = 50
MAX_SEARCH_CHARS = 200
_SCORE_COLUMNS = 6
_RESULTS_PER_READ = 500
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
    cause: str = ""
    blocked: str = ""
    sort: str = ""
    order: Literal["asc", "desc"] = "asc"
    page: Annotated[int, Query(ge=1, le=2**31)] = 1

    @property
    def filtered(self) -> bool:
        return bool(
            self.q.strip() or self.outcome or self.failing or self.slice or self.cause or self.blocked
        )

    @property
    def parameters(self) -> dict[str, str]:
        """What an address needs to ask for the same rows in the same order."""
        usual = asdict(Asked(page=self.page))
        return {name: given for name, given in asdict(self).items() if given != usual[name]}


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


def cause_of(group: ErrorGroup) -> str:
    return cause_id(group["kind"], group["scorer"], group["error"])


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


def every_row(store: Database, experiment: ExperimentRow, asked: Asked) -> Iterator[Result]:
    """Return the whole results of all the table's pages. No transaction stays open while a slow client reads."""
    choice, descending = _choice(asked, list(experiment.scores)), asked.order == "desc"

    def rows() -> Iterator[Result]:
        with store.read() as conn:
            numbers = choosing.choose(
                conn, experiment, choice, slice(None), descending=descending, deadline=math.inf
            ).numbers
        start = 0
        while next_numbers := numbers[start : start + _RESULTS_PER_READ]:
            with store.read() as conn:
                items = results.first_of(conn, experiment.key, next_numbers)
                cases.add_aliases(conn, experiment, items)
            results.add_counted(items, experiment.scores)
            start += len(items)
            yield from items

    return rows()


def options(experiment: ExperimentRow, asked: Asked, figures: Figures) -> dict[str, list[tuple[str, str]]]:
    """Return the values and labels that each filter offers. What was asked for is always among them."""
    seen = {*experiment.tally["outcomes"], asked.outcome, ANY_ERROR}
    if experiment.tally["scorer_errors"]:
        seen.add(SCORER_ERROR)
    labels = {
        f"{token(key)}={token(one['value'])}": f"{key}: {one['value']}"
        for key, values in figures.breakdown["slices"].items()
        for one in values
    }
    if asked.slice:
        labels.setdefault(asked.slice, _text(asked.slice.replace("=", ": ", 1)))
    causes = {
        cause_of(group): f"{group['scorer'] or group['kind']}: {group['error']}"
        for group in figures.breakdown["errors"]["groups"]
    }
    if asked.cause:
        causes.setdefault(asked.cause, "A rarer cause")
    stopped = guard["blocked"] if (guard := figures.summary.get("guard")) else []
    blocked = {token(group["destination"]): group["destination"] for group in stopped if group["trials"]}
    if asked.blocked:
        blocked.setdefault(asked.blocked, _text(asked.blocked))
    return {
        "cause": list(causes.items()),
        "blocked": list(blocked.items()),
        "outcome": [(name, name.replace("_", " ")) for name in _OUTCOMES if name in seen],
        "failing": [(token(name), name) for name in experiment.scores],
        "slice": list(labels.items()),
    }


def _choice(asked: Asked, scores: list[str]) -> Choice:
    if asked.outcome and asked.outcome not in _OUTCOMES:
        raise BadValue(
            "outcome", f"The outcome must be one of {', '.join(_OUTCOMES)}, not {preview(asked.outcome, 60)}."
        )
    failing, sort = _text(asked.failing), _text(asked.sort)
    if sort not in ("", "duration", "cost") and not sort.startswith(SCORE):
        raise BadValue(
            "sort", f"Results are sorted by duration, cost or {SCORE}NAME, not {preview(sort, 60)}."
        )
    for field, name in (("failing", failing), ("sort", sort.removeprefix(SCORE) * sort.startswith(SCORE))):
        if name and name not in scores:
            raise BadValue(field, f"This experiment has no score named {preview(name, 60)}.")
    key, equals, value = asked.slice.partition("=")
    if asked.slice and not (equals and 0 < len(_text(value)) <= MAX_CHARS):
        raise BadValue("slice", f"A slice is KEY=VALUE, such as tag=refunds, not {preview(asked.slice, 60)}.")
    label = (_text(key), _text(value)) if asked.slice else None
    return Choice(
        outcome=asked.outcome or None,
        failing=failing or None,
        label=label,
        text=asked.q.strip() or None,
        sort=sort or None,
        cause=asked.cause or None,
        blocked=_text(asked.blocked) or None,
    )


def _text(given: str) -> str:
    try:
        return unquote(given, errors="surrogatepass")
    except UnicodeDecodeError:
        return given
