"""The spool holds checked cases on disk until they are uploaded, so that nothing of refused data is stored."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import cast

from evalfleet_core.base.batches import batched
from evalfleet_core.model.cases import CELLS_MARK
from evalfleet_core.model.experiments import CaseBatch, Selection
from evalfleet_core.model.selection import Candidate, choose, trouble_in

_CASES_FILE = "cases.tsv"
_FILTERS = ("tags", "case_ids")
_BATCH_BYTES = 1_000_000


def write(folder: Path, cases: Iterable[tuple[str, str]], selection: Selection) -> tuple[str, int]:
    """Spool the selected cases, and return their digest and their number.

    Where `narrow` is to follow, the sample and the limit are left to it.
    """
    if trouble_in(selection):
        selection = cast(Selection, {key: value for key, value in selection.items() if key in _FILTERS})
    return _write(folder, _selected_lines(cases, selection))


def _write(folder: Path, lines: Iterable[str]) -> tuple[str, int]:
    digest, count, mark = hashlib.sha256(), 0, f"{CELLS_MARK}\n".encode()
    with (folder / _CASES_FILE).open("wb") as spool:
        for line in map(str.encode, lines):
            spool.write(line)
            # Without its mark, a table's case has the digest that it has in any other format.
            digest.update(line[: -len(mark)] + b"}\n" if line.endswith(mark) else line)
            count += 1
    return digest.hexdigest(), count


def narrow(folder: Path, selection: Selection, among: Collection[str]) -> tuple[str, int]:
    """Finish a selection that had to wait for the troubled cases `among`, and return what `write` does."""
    whole = (folder / _CASES_FILE).rename(folder / f"whole-{_CASES_FILE}")
    try:
        with whole.open("rb") as lines:
            rest = cast(Selection, {key: value for key, value in selection.items() if key not in _FILTERS})
            return _write(folder, _selected_lines(map(_case_of, lines), rest, among))
    finally:
        whole.unlink()


def _case_of(line: bytes) -> tuple[str, str]:
    return line[:-1].decode().partition("\t")[::2]


def batches(folder: Path) -> Iterator[CaseBatch]:
    start = 0
    with (folder / _CASES_FILE).open("rb") as spool:
        for lines in batched(spool, len, _BATCH_BYTES):
            cases = list(map(_case_of, lines))
            yield {"start": start, "cases": cases}
            start += len(cases)


def _selected_lines(
    cases: Iterable[tuple[str, str]], selection: Selection, among: Collection[str] | None = None
) -> Iterator[str]:
    # An id holds no control character, and JSON text no raw tab or newline.
    lines = ((case_id, body, f"{case_id}\t{body}\n") for case_id, body in cases)
    if selection.keys() <= {"limit"}:  # The rest of the data, which may be endless, is then never read.
        return islice((line for _, _, line in lines), selection.get("limit"))
    candidates = (
        Candidate(case_id, case_id, json.loads(body)["tags"] if "tags" in selection else (), line)
        for case_id, body, line in lines
    )
    return choose(candidates, selection, among)
