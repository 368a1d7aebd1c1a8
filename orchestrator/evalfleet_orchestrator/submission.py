"""What an experiment is started from. Every case is checked and spooled to disk before anything is stored."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from evalfleet import Eval
from evalfleet import _wire as wire
from evalfleet._data import read_cases
from evalfleet._git import git_state
from evalfleet._ids import new_id
from evalfleet._tool import check_stubs

if TYPE_CHECKING:
    from evalfleet._client import Registry

SNAPSHOT_FILE = "snapshot.zip"
_CASES_FILE = "cases.tsv"
_BATCH_BYTES = 1_000_000


class Submission(TypedDict):
    name: str
    config: dict[str, Any]
    plan: wire.Plan
    scorers: list[wire.ScorerSpec]
    subject_kind: Literal["agent", "harness", "skill"] | None
    subject_id: str | None
    case_count: int


def on_the_fleet(concurrency: int | None) -> wire.Takeover:
    return {
        "driver": "fleet",
        "driver_id": wire.FLEET_DRIVER_ID,
        "concurrency": concurrency,
        "dead_driver_id": None,
    }


def prepare(ev: Eval, folder: Path, limit: int | None = None) -> Submission:
    """Check the eval, and spool its cases into the folder."""
    check_stubs(ev.stubs)
    scorers = [scorer.spec() for scorer in ev.scorers]
    digest, count = hashlib.sha256(), 0
    with (folder / _CASES_FILE).open("wb") as spool:
        for case_id, body in islice(read_cases(ev), limit):
            # An id holds no control character, and JSON text no raw tab or newline.
            line = f"{case_id}\t{body}\n".encode()
            spool.write(line)
            digest.update(line)
            count += 1
    return {
        "name": ev.name,
        "config": json.loads(json.dumps(ev.config)),
        "plan": {
            "trials": ev.trials,
            "verify_timeout_s": ev.verify_timeout_s,
            "cases_digest": digest.hexdigest(),
            "code": None,
            "git": git_state(ev.folder),
        },
        "scorers": scorers,
        "subject_kind": ev.subject_kind,
        "subject_id": ev.subject_id,
        "case_count": count,
    }


def submit(
    registry: "Registry", submission: Submission, folder: Path, driver: wire.Takeover
) -> wire.Experiment:
    """Store the experiment. It cannot be dispatched until the last step, when all its cases are there."""
    experiment_id = new_id("experiment")
    if code := submission["plan"]["code"]:
        registry.put_snapshot(code["digest"], (folder / SNAPSHOT_FILE).read_bytes())
    registry.create_experiment(
        {
            "experiment_id": experiment_id,
            "name": submission["name"],
            "config": submission["config"],
            "plan": submission["plan"],
            "scorers": submission["scorers"],
            "subject_kind": submission["subject_kind"],
            "subject_id": submission["subject_id"],
            "driver": driver["driver"],
            "driver_id": driver["driver_id"],
            "concurrency": driver["concurrency"],
        }
    )
    for batch in _batches(folder):
        registry.add_cases(experiment_id, batch)
    return registry.seal(experiment_id, submission["case_count"])


def _batches(folder: Path) -> Iterator[wire.CaseBatch]:
    start = 0
    with (folder / _CASES_FILE).open("rb") as spool:
        while lines := spool.readlines(_BATCH_BYTES):
            cases = [line[:-1].decode().partition("\t")[::2] for line in lines]
            yield {"start": start, "cases": cases}
            start += len(cases)
