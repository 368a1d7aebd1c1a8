"""What a retry, a rescore or a continuation was made from."""

from collections.abc import Iterator
from itertools import pairwise

from sqlalchemy import Connection

from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments.rows import ExperimentRow


def source_of(conn: Connection, experiment: ExperimentRow) -> ExperimentRow | None:
    source = experiment.plan.get("source") if experiment.plan else None
    return next(iter(listing.remaining(conn, [source["experiment_id"]])), None) if source else None


def origin(conn: Connection, experiment: ExperimentRow) -> ExperimentRow:
    """Return the run that first drew the experiment's trials, which may be itself."""
    *_, first = line(conn, experiment)
    return first


def first_try(conn: Connection, experiment: ExperimentRow) -> ExperimentRow | None:
    """Return the earliest source in which the agent failed trials that were then run again."""
    retried = [
        source
        for made, source in pairwise(line(conn, experiment))
        if (how := made.required_plan["source"])["command"] == "retry"
        and how["calls_agent"]
        and source.tally["outcomes"].keys() - {"ok", "lost"}
    ]
    return retried[-1] if retried else None


def line(conn: Connection, experiment: ExperimentRow | None) -> Iterator[ExperimentRow]:
    """Yield the experiment, its source, and so on, as far as one that has been deleted."""
    while experiment:
        yield experiment
        experiment = source_of(conn, experiment)
