"""Pausing an experiment for a full disk, since going on would pay for results that cannot be kept."""

import errno
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection

from evalfleet_registry.refusals import NotFound
from evalfleet_registry.store.db.database import Database, DiskFull
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import lifecycle

RESERVE_MB = 16
"""Room for the pause itself, and for the results of the trials that are running."""
FULL = "The store's disk is full, so results cannot be stored. Make room on it."


def pause_if_nearly_full(conn: Connection, experiment: ExperimentRow) -> None:
    """Only SQLite's disk can be seen from here. The experiment is locked and running."""
    if conn.dialect.name != "sqlite" or experiment.paused is not None or experiment.done == experiment.total:
        return
    folder = Path(conn.engine.url.database or "").absolute().parent
    if shutil.disk_usage(folder).free < RESERVE_MB << 20:
        reason = f"The store's disk is full: {folder} has under {RESERVE_MB} MB left. Make room on it."
        lifecycle.pause(conn, experiment, reason)


def pause_as_full(database: Database, experiment_ids: Iterable[str]) -> None:
    """For when their results found no room. A pause rewrites one row, which often still fits."""
    for experiment_id in experiment_ids:
        with suppress(DiskFull, NotFound), database.write() as conn:
            experiment = experiments.get(conn, experiment_id, lock=True)
            if experiment.status == "running" and experiment.paused != FULL:
                lifecycle.pause(conn, experiment, FULL)


def is_lack_of_room(load_error: str) -> bool:
    """Whether a worker failed to unpack a snapshot or start a runner because its own disk is full."""
    last_line = load_error.rstrip().rpartition("\n")[2]
    return any(f"[Errno {number}]" in last_line for number in (errno.ENOSPC, errno.EDQUOT))
