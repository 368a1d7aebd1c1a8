"""What fresh trials run on: the baseline's code and config, the candidate's, or a mixture of the two."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Connection

from evalfleet_core.fresh.explaining import changed_keys, mixed_config
from evalfleet_core.fresh.trials import Batch, CannotRun, Change, Fall, falls_of, worst_first
from evalfleet_core.gates.differences import split_manifest
from evalfleet_core.model.experiments import Code, PinnedScorer
from evalfleet_core.snapshots import File, compress, digest_of, listing_pieces, snapshot_digest
from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import listing, snapshots
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import pairing
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import lineage


class Pinned(NamedTuple):
    """What one batch runs, and the experiments that it is from."""

    code: Code
    config: dict[str, Any]
    scorers: list[PinnedScorer]
    sources: list[str]


class Pair:
    """A baseline and a candidate whose agents can both be run again. Otherwise making one raises `CannotRun`."""

    def __init__(self, database: Database, sides: Sides) -> None:
        self._database = database
        with database.read() as conn:
            self.baseline = _ran_the_agent(conn, sides.baseline, "The baseline")
            self.candidate = _ran_the_agent(conn, sides.candidate, "This run")

    def require_alike(self, scores: Sequence[str]) -> None:
        """Refuse scores that the baseline's code would give by another scorer, as it does if it was rescored."""
        old, new = self.baseline.scores, self.candidate.scores
        if unlike := [
            name for name in scores if not (name in old and name in new and old[name].is_like(new[name]))
        ]:
            raise CannotRun(f"The baseline's code has another version of the scorer of {', '.join(unlike)}.")

    @cached_property
    def _files(self) -> list[dict[str, File]]:
        with self._database.read() as conn:
            return [
                {file.path: file for file in snapshots.files(conn, _code(side)["digest"])}
                for side in (self.baseline, self.candidate)
            ]

    def changes(self) -> list[Change]:
        """Return what differs. Files are in the order of their paths, so that a folder's tend to stay together."""
        old, new = self._files
        configs = (split_manifest(side.config)[0] for side in (self.baseline, self.candidate))
        return [
            *(Change(False, path) for path in changed_keys(*configs)),
            *(Change(True, (path,)) for path in sorted({*old, *new}) if old.get(path) != new.get(path)),
        ]

    def pinned(self, batch: Batch) -> Pinned:
        """Return what the batch runs. A mixture's snapshot is stored by this."""
        if batch.side != "mixture":
            side = self.baseline if batch.side == "baseline" else self.candidate
            return Pinned(_code(side), side.config, side.scorers, [side.id])
        paths = {change.name for change in batch.swapped if change.is_file}
        old, new = self._files
        files = {path: file for path, file in old.items() if path not in paths}
        files |= {path: new[path] for path in paths if path in new}
        before, after = _code(self.baseline), _code(self.candidate)
        declaring = self.candidate if after["eval_file"] in paths else self.baseline
        code: Code = {
            **_code(declaring),
            "digest": self._store([files[path] for path in sorted(files)]),
            "left_out": [path for path in _code(declaring)["left_out"] if path not in files],
            "place": max(
                before.get("place", "."), after.get("place", "."), key=lambda place: len(place.strip("."))
            ),
            "imports": list(dict(before.get("imports", []) + after.get("imports", [])).items()),
        }
        config = mixed_config(self.baseline.config, self.candidate.config, batch.swapped)
        return Pinned(code, config, declaring.scorers, [self.baseline.id, self.candidate.id])

    def _store(self, files: Sequence[File]) -> str:
        """Store a snapshot of files whose pieces are all there already."""
        pieces = list(listing_pieces(files))
        digests = list(map(digest_of, pieces))
        if snapshots.offer(self._database, digest := snapshot_digest(digests), digests):
            snapshots.add_pieces(self._database, map(compress, pieces))
        return digest


def falls(
    conn: Connection, sides: Sides, anchor: Sequence[str], case_ids: Sequence[str], scores: Sequence[str]
) -> list[Fall]:
    """Return the falls of these cases in these scores, the largest first."""
    specs = {name: sides.candidate.scores[name] for name in scores}
    earlier = [
        run
        for run in listing.remaining(conn, anchor)
        if run.id != sides.baseline.id
        and all(name in run.scores and specs[name].is_like(run.scores[name]) for name in specs)
    ]
    before, after, *others = (
        pairing.measurements_of_same(conn, run, sides.candidate, case_ids) for run in (*sides, *earlier)
    )
    is_same = [_agent(run) == _agent(sides.baseline) for run in earlier]
    scales, found = {name: spec.scale for name, spec in specs.items()}, []
    for at, case_id in enumerate(case_ids):
        same, other = (
            [trial for own, flag in zip(others, is_same, strict=True) if flag == wanted for trial in own[at]]
            for wanted in (True, False)
        )
        found += falls_of(case_id, scales, before[at], after[at], same, other)
    return worst_first(found)


def _agent(run: ExperimentRow) -> object:
    return run.plan and run.plan["code"] and run.plan["code"]["digest"], run.config


def _ran_the_agent(conn: Connection, run: ExperimentRow, who: str) -> ExperimentRow:
    """Return the experiment that has the code of this one's agent. A rescore has only that of its scorers."""
    for one in lineage.line(conn, run):
        if one.plan is None:
            raise CannotRun(f"{who} was run by an outside harness, so its code is not stored.")
        if "source" in one.plan and not one.plan["source"]["calls_agent"]:
            continue
        if (code := one.plan["code"]) is None:
            raise CannotRun(f"{who} was started by Eval.run(), so its code is not stored.")
        if listing.unmasked_config(conn, one) != one.config:
            raise CannotRun(f"{who} has a secret in its config, which is not stored again.")
        try:
            snapshots.listing(conn, code["digest"])
        except NotFound:
            break
        return one
    raise CannotRun(f"{who}'s code is no longer stored.")


def _code(run: ExperimentRow) -> Code:
    code = run.required_plan["code"]
    assert code is not None
    return code
