"""Choosing which of an eval's cases a run takes. One rule serves data files and datasets."""

import hashlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from typing import Generic, Literal, NamedTuple, TypeVar

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.experiments import Selection

Item = TypeVar("Item", str, int)

Trouble = Literal["failing", "regressed"]
"""What a case may have been in an earlier experiment, as the flag that selects it says."""

_NAMED = 5


class NothingSelected(InputError):
    """`--failing` or `--regressed` leaves an eval no case to run."""


class Candidate(NamedTuple, Generic[Item]):
    """A case that may be chosen, with the `item` that `choose` gives for it."""

    case_id: str
    alias: str
    """The id it had in its file. Sampling goes by this, so a file and its dataset give the same sample."""
    tags: Collection[str]
    item: Item


def trouble_in(selection: Selection) -> Trouble | None:
    return "failing" if "failing" in selection else "regressed" if "regressed" in selection else None


def choose(
    candidates: Iterable[Candidate[Item]], selection: Selection, among: Collection[str] | None = None
) -> Iterator[Item]:
    """Filter by tag and id, and to the troubled cases `among`, then sample, then limit, keeping the order.

    Every candidate is read, and a selection that cannot be met raises `InputError`, before the first item is
    given. The items wait in a temporary file, so that memory stays flat.
    """
    seed, sample = selection.get("seed", 0), selection.get("sample")
    matches = _matches(candidates, selection)
    if among is not None:
        matches = _troubled(matches, selection, among)
    rows = ((_rank(seed, match.alias) if sample else 0, match.item) for match in matches)
    with closing(sqlite3.connect("", check_same_thread=False)) as db:
        db.executescript("PRAGMA journal_mode = OFF; CREATE TABLE matches (rank INTEGER, item);")
        db.executemany("INSERT INTO matches VALUES (?, ?)", rows)
        drawn = f"WHERE rowid IN (SELECT rowid FROM matches ORDER BY rank LIMIT {sample:d})" if sample else ""
        query = f"SELECT item FROM matches {drawn} ORDER BY rowid LIMIT ?"
        for (item,) in db.execute(query, (selection.get("limit", -1),)):
            yield item


def _rank(seed: int, alias: str) -> int:
    """Rank a case. A sample is those that rank lowest, so any change here would make a seed name other cases."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{alias}".encode()).digest()[:7])


def _troubled(
    candidates: Iterable[Candidate[Item]], selection: Selection, among: Collection[str]
) -> Iterator[Candidate[Item]]:
    found = False
    for candidate in candidates:
        if candidate.case_id in among or candidate.alias in among:
            found = True
            yield candidate
    if not found and (trouble := trouble_in(selection)):
        where = "selected by --tag and --case" if selection.keys() & {"tags", "case_ids"} else "in the data"
        raise NothingSelected(f"No {trouble} case of {' or '.join(selection[trouble])} is {where}.")


def _matches(candidates: Iterable[Candidate[Item]], selection: Selection) -> Iterator[Candidate[Item]]:
    tags, ids = set(selection.get("tags", ())), set(selection.get("case_ids", ()))
    unseen_tags, unseen_ids = set(tags), set(ids)
    for candidate in candidates:
        unseen_tags.difference_update(candidate.tags)
        if ids and candidate.case_id not in ids and candidate.alias not in ids:
            continue
        unseen_ids -= {candidate.case_id, candidate.alias}
        if not tags or not tags.isdisjoint(candidate.tags):
            yield candidate
        elif ids:
            raise InputError(
                f"The case {candidate.alias!r} is named by --case, but has no tag that --tag names. "
                "Given together, both must hold."
            )
    for what, unseen in (("id", unseen_ids), ("tag", unseen_tags)):
        if unseen:
            named = " or ".join(map(quote, sorted(unseen)[:_NAMED]))
            more = f", or {len(unseen) - _NAMED} others" if len(unseen) > _NAMED else ""
            raise InputError(f"No case has the {what} {named}{more}. Spelling and capitals must match.")
