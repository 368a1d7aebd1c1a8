"""Giving a source's cases the `expected` that the eval has for them now, where the id and the input are the same."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.base.figures import count
from evalfleet_core.base.values import to_json
from evalfleet_core.client.datasets import Datasets
from evalfleet_core.model.cases import PinnedCase, case_body, has_cells, marked
from evalfleet_orchestrator.cases import spool
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start.submission import Submission, add_case_secrets

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


@dataclass
class _Counts:
    """What became of the source's cases."""

    changed: int = 0
    rewritten: int = 0
    """Also those that only turn out to be a table's cells."""
    unmatched: int = 0


def relabel(registry: Registry, derived: Submission, loaded: Submission, watcher: Watcher) -> None:
    """Spool the source's cases for the derived experiment if any changes, and note that in its plan."""
    assert loaded.folder is not None
    source, folder, counts = derived.plan["source"], Path(loaded.folder), _Counts()
    source["changed_expected"] = 0
    with closing(sqlite3.connect("")) as present:
        present.execute("CREATE TABLE cases (id TEXT PRIMARY KEY, body TEXT) WITHOUT ROWID")
        present.executemany("INSERT INTO cases VALUES (?, ?)", _present(registry, loaded, watcher))
        present.execute("CREATE INDEX bodies ON cases (body)")
        # Data that has no `expected` at all was not written to take the source's away.
        bodies = (body for (body,) in present.execute("SELECT body FROM cases"))
        if all(case_body(body)["expected"] is None for body in bodies):
            return
        (own := folder / source["experiment_id"]).mkdir()
        pinned = registry.cases(source["experiment_id"])
        digest, total = spool.write(
            own, ((c["case_id"], _relabelled(c, present, counts)) for c in pinned), {}
        )
    source["changed_expected"], source["own_cases"] = counts.changed, bool(counts.rewritten)
    if counts.changed:
        derived.plan["cases_digest"] = digest
        add_case_secrets(derived.plan, loaded.plan.get("case_secrets", ()))
        watcher.notice(
            f"`expected` has changed in {counts.changed:,} of {count(total, 'case')}. The new value counts."
        )
    if counts.unmatched and source["command"] == "rescore":
        watcher.notice(
            f"The eval's data has no case with the id and the input of {counts.unmatched:,} of "
            f"{count(total, 'case')}, where the stored `expected` counts."
        )


def _present(registry: Registry, loaded: Submission, watcher: Watcher) -> Iterator[tuple[str, str]]:
    """Yield each of the eval's cases by the id that it has in its file."""
    unread = loaded.unread
    if loaded.dataset:
        datasets = Datasets(registry)
        try:
            dataset = datasets.find(loaded.dataset)
        except RegistryError as error:
            if error.status != 404:
                raise
            unread = str(error)
        else:
            for record in datasets.records(dataset["dataset_id"], dataset["revision"]):
                if text := record["case"] and to_json(record["case"]):
                    yield record["alias"], marked(text) if record["cells"] else text
    elif unread is None:
        for batch in spool.batches(Path(loaded.folder or "")):
            yield from batch["cases"]
    if unread:
        watcher.notice(f"The eval's cases are not to be had, so the stored `expected` counts. {unread}")


def _relabelled(case: PinnedCase, present: sqlite3.Connection, counts: _Counts) -> str:
    stored = case["body"]
    (now,) = present.execute("SELECT max(body) FROM cases WHERE id = ?", (case["alias"],)).fetchone()
    if now == stored:
        return stored
    before, after = case_body(stored), now and case_body(now)
    if not after and present.execute("SELECT 1 FROM cases WHERE body = ?", (marked(stored),)).fetchone():
        now, after = marked(stored), before  # The same cells under another id, as a repeated input's may be.
    if not after or not alike(before["input"], after["input"]):
        counts.unmatched += 1
        return stored
    changed = not alike(before["expected"], after["expected"])
    if not changed and (has_cells(stored) or not has_cells(now)):
        return stored
    counts.changed += changed
    counts.rewritten += 1
    text = to_json({**before, "expected": after["expected"] if changed else before["expected"]})
    return marked(text) if has_cells(now) else text


def alike(one: object, other: object) -> bool:
    """Compare as JSON does, in which 1 is not `true`."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
