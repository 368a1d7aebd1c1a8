"""The spool holds checked cases on disk until they are uploaded, so that nothing of refused data is stored."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from evalfleet_core.base.batches import batched
from evalfleet_core.model.cases import CELLS_MARK
from evalfleet_core.model.experiments import CaseBatch, Selection
from evalfleet_core.model.selection import Candidate, choose

_CASES_FILE = "cases.tsv"
_BATCH_BYTES = 1_000_000


def write(folder: Path, cases: Iterable[tuple[str, str]], selection: Selection) -> tuple[str, int]:
    """Spool the selected cases, and return their digest and their number."""
    digest, count, mark = hashlib.sha256(), 0, f"{CELLS_MARK}\n".encode()
    with (folder / _CASES_FILE).open("wb") as spool:
        for line in map(str.encode, _selected_lines(cases, selection)):
            spool.write(line)
            # Without its mark, a table's case has the digest that it has in any other format.
            digest.update(line[: -len(mark)] + b"}\n" if line.endswith(mark) else line)
            count += 1
    return digest.hexdigest(), count


def batches(folder: Path) -> Iterator[CaseBatch]:
    start = 0
    with (folder / _CASES_FILE).open("rb") as spool:
        for lines in batched(spool, len, _BATCH_BYTES):
            cases = [line[:-1].decode().partition("\t")[::2] for line in lines]
            yield {"start": start, "cases": cases}
            start += len(cases)


def _selected_lines(cases: Iterable[tuple[str, str]], selection: Selection) -> Iterator[str]:
    # An id holds no control character, and JSON text no raw tab or newline.
    lines = ((case_id, body, f"{case_id}\t{body}\n") for case_id, body in cases)
    if selection.keys() <= {"limit"}:  # The rest of the data, which may be endless, is then never read.
        return islice((line for _, _, line in lines), selection.get("limit"))
    candidates = (
        Candidate(case_id, case_id, json.loads(body)["tags"] if "tags" in selection else (), line)
        for case_id, body, line in lines
    )
    return choose(candidates, selection)
