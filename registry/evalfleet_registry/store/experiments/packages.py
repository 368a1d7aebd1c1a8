"""The package lists that an experiment's results name by digest."""

from sqlalchemy import Connection, literal, select

from evalfleet_core.model.packages import Packages, differing, packages_digest
from evalfleet_core.model.summary import Summary
from evalfleet_registry.store.db.database import upsert
from evalfleet_registry.store.schema import package_lists

_LISTS = package_lists.c


def add(conn: Connection, experiment_key: int, packages: Packages) -> None:
    row = {"experiment_key": experiment_key, "digest": packages_digest(packages), "packages": packages}
    conn.execute(upsert(conn, package_lists).on_conflict_do_nothing(), row)


def copy(conn: Connection, source_key: int, experiment_key: int) -> None:
    rows = select(literal(experiment_key), _LISTS.digest, _LISTS.packages).filter_by(
        experiment_key=source_key
    )
    conn.execute(upsert(conn, package_lists).from_select(list(_LISTS), rows).on_conflict_do_nothing())


def read(conn: Connection, experiment_key: int) -> dict[str, Packages]:
    """Return the lists by digest."""
    query = select(_LISTS.digest, _LISTS.packages).filter_by(experiment_key=experiment_key)
    return dict(conn.execute(query.order_by(_LISTS.digest)).all())


def used(conn: Connection, experiment_key: int, summary: Summary | None) -> dict[str, Packages]:
    """Return the lists that ran a trial. A worker may have sent one and then run none."""
    digests = {own["digest"] for own in summary.get("packages", ())} if summary else set()
    return {digest: own for digest, own in read(conn, experiment_key).items() if digest in digests}


def add_differences(conn: Connection, experiment_key: int, summary: Summary) -> None:
    """Have the summary of an experiment that mixed package lists say how they differ."""
    if len(summary.get("packages", ())) > 1:
        lists = used(conn, experiment_key, summary)
        names = differing(lists.values())
        for own in summary["packages"]:
            own["differing"] = {name: lists.get(own["digest"], {}).get(name) for name in names}
