"""An experiment's figures by a deadline, however large it is and whether or not it has ended."""

import time
from copy import deepcopy
from dataclasses import dataclass, field

from sqlalchemy import Connection

from evalfleet_core.analysis.breakdown import Breakdown
from evalfleet_core.analysis.slices import Label
from evalfleet_registry.store.experiments import results, tally
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import breakdown, stretches
from evalfleet_registry.store.reports import labels as breakdown_labels

TRIALS_READ_AFRESH = 5000


@dataclass
class _Progress:
    gathered: Breakdown | None = None
    starts: set[int] = field(default_factory=set)
    """Of the stretches that are in it."""


_MEMORY = stretches.Memory(16, _Progress)


def read(conn: Connection, experiment: ExperimentRow, deadline: float) -> tuple[breakdown.Figures, bool]:
    """The figures, and whether asking again would take in more of the results that are stored now.

    Those of a large running experiment leave out the stretches that still wait for a result. The summary's
    outcomes tell how many trials it covers. `deadline` is on the monotonic clock.
    """
    if experiment.summary and (document := breakdown.kept(conn, experiment)):
        return breakdown.Figures(experiment.summary, document), False
    if experiment.done <= TRIALS_READ_AFRESH:
        return breakdown.derive(conn, experiment), False
    owners = tally.owners(experiment.tally, experiment.scorers)
    with _MEMORY.of(conn, experiment, tuple(owners.items())) as progress:
        gathered = progress.gathered = progress.gathered or Breakdown(owners)
        behind = advanced = False
        for stretch in stretches.of(conn, experiment):
            if stretch.numbers.start in progress.starts or not _is_final(conn, experiment, stretch):
                continue
            if behind := advanced and time.monotonic() > deadline:
                break
            _add(conn, stretch, gathered)
            progress.starts.add(stretch.numbers.start)
            advanced = True
        documents = deepcopy(gathered.documents())
    return breakdown.completed(conn, experiment, *documents), behind


def _is_final(conn: Connection, experiment: ExperimentRow, stretch: stretches.Stretch) -> bool:
    if experiment.status != "running" or (experiment.plan and experiment.done == experiment.total):
        return True
    return stretch.stored(conn) == len(stretch.numbers)


def _add(conn: Connection, stretch: stretches.Stretch, gathered: Breakdown) -> None:
    labels: dict[str, tuple[Label, ...]] = dict(
        breakdown_labels.in_order(conn, stretch.experiment_key, stretch.of_cases)
    )
    gathered.add(
        results.measurements(conn, stretch.experiment_key, stretch.numbers),
        lambda case_id: labels.get(case_id, ()),
    )
