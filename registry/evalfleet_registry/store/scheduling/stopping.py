"""Taking the looks of a run that may stop early. Its row's `looks` is all their state."""

from sqlalchemy import Connection

from evalfleet_core.gates.stopping import looks
from evalfleet_core.gates.stopping.looks import Looks
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import results
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.reports import findings
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.scheduling import lifecycle
from evalfleet_registry.store.verdicts import judging


def look(database: Database, experiment: ExperimentRow) -> bool:
    """Take the look that the experiment awaits, and say whether it could be taken.

    It reads every result, so it holds no lock. None can be added meanwhile, so two drivers would find the same.
    """
    with database.read() as conn:
        if lifecycle.awaited_baseline(conn, experiment):
            return False
        after = _taken(conn, experiment)
    with database.write() as conn:
        locked = experiments.get(conn, experiment.id, lock=True)
        if locked.status == "running" and locked.looks == experiment.looks:
            experiments.change(conn, locked, looks=after)
            lifecycle.hold_to_max_cost(conn, locked._replace(looks=after))
    return True


def _taken(conn: Connection, experiment: ExperimentRow) -> Looks:
    assert experiment.looks is not None
    sample = experiment._replace(summary=experiments.derive_summary(conn, experiment))
    against = None
    if baseline := judging.pinned_baseline(conn, experiment):
        sides, anchor = Sides(baseline, sample), experiment.required_plan["gates"].get("anchor", ())
        against = judging.against(conn, sides, findings.so_far(conn, sides, anchor))
    trials = (trial for _, trial in results.measurements(conn, experiment.key))
    return looks.take(experiment.looks, experiments.view(sample), against, trials)
