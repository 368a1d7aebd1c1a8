"""Choosing among a workspace's experiments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Text, and_, func, or_, select, type_coerce

from evalfleet_core.base.values import to_json
from evalfleet_core.model.verdict import VerdictResult
from evalfleet_core.secrets.config import masked
from evalfleet_registry.refusals import InvalidQuery
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.artifacts import Page, Window
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import datasets, experiments

_MAX_CHOICES = 500

Judged = Literal[VerdictResult, "red", "none"]
"""A verdict's result. `red` is any run that ended without passing, and `none` any that has no verdict."""


@dataclass(frozen=True)
class Filter:
    """A filter keeps the experiments that match everything that it gives."""

    name: str | None = None
    """The eval's name."""
    subject_kind: str | None = None
    subject_id: str | None = None
    dataset_id: str | None = None
    dataset_revision: int | None = None
    baseline_experiment_id: str | None = None
    status: str | None = None
    verdict: Literal[Judged, "owed"] | None = None
    """`owed` finds the runs that the first release completed, and that have yet to be given one."""
    text: str | None = None
    """Words to find in the names or the description."""
    config: Mapping[str, str] = field(default_factory=dict)
    """Compared as text. A key `a.b` reaches into a nested object."""


class Choices(NamedTuple):
    """The values that a `Filter` can usefully have."""

    names: list[str]
    subjects: list[str]
    datasets: list[tuple[str, str]]
    """Each one's id and name."""


def parse_config(text: str | None) -> dict[str, str]:
    """Parse the Atlan protocol's `key:value,key:value`."""
    pairs = [pair.partition(":") for pair in text.split(",")] if text else []
    if not all(key.strip() and colon for key, colon, _ in pairs):
        raise InvalidQuery(f"The config filter {text!r} is not of the form key:value,key:value.")
    return {key.strip(): value.strip() for key, _, value in pairs}


def offset_page(conn: Connection, workspace_id: str, wanted: Filter, window: Window) -> Page[ExperimentRow]:
    """Return a page of experiments, newest first unless the window sorts."""
    c = experiments.c
    sorts = artifacts.sortable(experiments) | {"display_name": c.title, "experiment_status": c.status}
    query, newest_first = _query(workspace_id, wanted), c.key.desc()
    return artifacts.page(conn, query, window, sorts, newest_first, _keep(wanted)).map(ExperimentRow.of)


def cursor_page(
    conn: Connection, workspace_id: str, wanted: Filter, before: int | None, limit: int
) -> list[ExperimentRow]:
    """Return the experiments before the key `before`, newest first."""
    query = _query(workspace_id, wanted).order_by(experiments.c.key.desc())
    if before is not None:
        query = query.where(experiments.c.key < before)
    if (keep := _keep(wanted)) is None:
        return list(map(ExperimentRow.of, conn.execute(query.limit(limit))))
    with conn.execute(query.execution_options(yield_per=500)) as rows:
        return list(map(ExperimentRow.of, islice(filter(keep, rows), limit)))


def choices(conn: Connection, workspace_id: str, wanted: Filter) -> Choices:
    """Return the filter values that were used last, and always the ones that are wanted."""

    def recent(column: ColumnElement[str], chosen: str | None) -> list[str]:
        query = _distinct(_query(workspace_id, Filter()), column).where(column.is_not(None))
        return sorted({*conn.scalars(query.limit(_MAX_CHOICES)), *([chosen] if chosen else [])})

    c = experiments.c
    used = datasets.c.id.in_(recent(c.dataset_id, wanted.dataset_id))
    named = conn.execute(select(datasets.c.id, datasets.c.name).where(used).order_by(datasets.c.name))
    names, subjects = recent(c.title, wanted.name), recent(c.subject_id, wanted.subject_id)
    return Choices(names, subjects, [(row.id, row.name) for row in named])


def remaining(conn: Connection, experiment_ids: Iterable[str | None]) -> list[ExperimentRow]:
    """Return, in the given order, those of these experiments that have not been deleted."""
    if not (wanted := list(filter(None, experiment_ids))):
        return []
    found = {row.id: row for row in conn.execute(select(experiments).where(experiments.c.id.in_(wanted)))}
    return [ExperimentRow.of(found[one]) for one in wanted if one in found]


def unmasked_config(conn: Connection, experiment: ExperimentRow) -> Any:
    return conn.scalar(select(experiments.c.config).where(experiments.c.key == experiment.key))


def _distinct(query: Select[Any], column: ColumnElement[str]) -> Select[Any]:
    return query.with_only_columns(column).group_by(column).order_by(func.max(experiments.c.key).desc())


def _query(workspace_id: str, wanted: Filter) -> Select[Any]:
    c = experiments.c
    equal = {
        c.title: wanted.name,
        c.subject_kind: wanted.subject_kind,
        c.subject_id: wanted.subject_id,
        c.dataset_id: wanted.dataset_id,
        c.dataset_revision: wanted.dataset_revision,
        c.baseline_experiment_id: wanted.baseline_experiment_id,
        c.status: wanted.status,
    }
    given = [column == value for column, value in equal.items() if value is not None]
    given += [_is_judged(wanted.verdict)] if wanted.verdict else []
    return artifacts.visible(experiments, workspace_id).where(*given)


def _is_judged(wanted: Literal[Judged, "owed"]) -> ColumnElement[bool]:
    c = experiments.c
    verdict: ColumnElement[str] = type_coerce(c.verdict, Text)

    def has(result: VerdictResult) -> ColumnElement[bool]:
        # The result is a verdict's first key. PostgreSQL's JSON functions would refuse a NUL in any other.
        return verdict.startswith(to_json({"result": result}).removesuffix("}"))

    if wanted == "red":
        return or_(c.status == "failed", ~has("pass"))
    if wanted == "none":
        return verdict.is_(None)
    if wanted == "owed":
        return and_(verdict.is_(None), c.status == "completed", c.done > 0)
    return has(wanted)


def _keep(wanted: Filter) -> artifacts.Keep | None:
    if not (wanted.config or wanted.text):
        return None
    mentioned, config = artifacts.mentions(wanted.text or ""), wanted.config.items()
    return lambda row: (
        mentioned(row) and all(_text(masked(row.config), key) == value for key, value in config)
    )


def _text(config: Any, key: str) -> str | None:
    if not isinstance(config, dict):
        return None
    if key in config:
        return config[key] if isinstance(config[key], str) else to_json(config[key])
    outer, dot, inner = key.partition(".")
    return _text(config.get(outer), inner) if dot else None
