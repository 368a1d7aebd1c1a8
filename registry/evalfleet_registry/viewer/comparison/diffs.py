"""The text diffs of the files and prompts that differ between two experiments."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise, zip_longest

from evalfleet_core.gates.text_diff import hunks, text_of
from evalfleet_core.model.comparison import Difference
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import snapshots
from evalfleet_registry.store.reports.pairing import Sides

_SHOWN = 5
_PROMPT_CHARS = 120

Lines = list[tuple[str, str | None]]
"""Each line of a diff, with its other version if it was edited in place."""
Diffs = dict[tuple[str, str], Lines]
"""By the difference's kind and name."""


def of_prompts(differences: Sequence[Difference]) -> Diffs:
    """Return the diffs of the config's texts that are too long for a cell. Any key may read a config."""
    found: Diffs = {}
    for row in differences:
        texts = [row["baseline"] or "", row["candidate"] or ""]
        is_text = row["kind"] == "config" and all(isinstance(text, str) for text in texts)
        if is_text and any("\n" in text or len(text) > _PROMPT_CHARS for text in texts):
            found["config", row["name"]] = _lines(*texts)
        if len(found) == _SHOWN:
            break
    return found


def of_files(conn: Connection, sides: Sides, differences: Sequence[Difference], asked: str | None) -> Diffs:
    """Return the diffs of the first changed files, of those that `explain` blamed, and of the one asked for."""
    blamed = sides.candidate.explanation["files"][:_SHOWN] if sides.candidate.explanation else []
    changed = [row["name"] for row in differences if row["kind"] == "code"]
    names = [name for index, name in enumerate(changed) if index < _SHOWN or name in (asked, *blamed)]
    digests = [side.plan["code"]["digest"] for side in sides if side.plan and side.plan["code"]]
    with suppress(NotFound):  # A snapshot that is gone has left only its digest to compare.
        if names:
            old, new = (_texts(conn, digest, names) for digest in digests)
            return {("code", name): _lines(old.get(name, ""), new.get(name, "")) for name in names}
    return {}


def _lines(before: str | None, after: str | None) -> Lines:
    blocks = [list(block) for _, block in groupby(hunks(before, after), key=lambda line: line[:1])]
    others: dict[int, list[str]] = {}
    for index, (gone, added) in enumerate(pairwise(blocks)):
        if (gone[0][:1], added[0][:1], len(gone)) == ("-", "+", len(added)):
            others[index], others[index + 1] = added, gone
    return [pair for index, block in enumerate(blocks) for pair in zip_longest(block, others.get(index, ()))]


def _texts(conn: Connection, digest: str, names: Sequence[str]) -> dict[str, str | None]:
    files = [file for file in snapshots.files(conn, digest) if file.path in names]
    return {file.path: text_of(file, partial(snapshots.frames, conn)) for file in files}
