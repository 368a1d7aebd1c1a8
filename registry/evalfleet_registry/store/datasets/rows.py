"""Finding and creating datasets. Each change to one or to its records makes a revision, which stays readable."""

from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, insert, select

from evalfleet_core.model import datasets as wire
from evalfleet_registry.refusals import Conflict, Invalid, NotFound
from evalfleet_registry.store import artifacts
from evalfleet_registry.store.artifacts import ArtifactRow, Object, Page, Window
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import dataset_versions, datasets

KIND = "dataset"

_V = dataset_versions.c


@dataclass(slots=True)
class DatasetRow(ArtifactRow):
    """A dataset as the store holds it. `schema` says what each column is."""

    input_key: str
    extra: Object | None
    version: int
    revision: int
    record_count: int


def get(conn: Connection, workspace_id: str, dataset_id: str, *, lock: bool = False) -> DatasetRow:
    """Return a dataset, archived or not. Whoever makes a revision takes the `lock` first."""
    return _required(conn, workspace_id, "id", dataset_id, lock)


def named(conn: Connection, workspace_id: str, name: str) -> DatasetRow | None:
    row = artifacts.find(conn, datasets, workspace_id, name=name)
    return DatasetRow.of(row) if row else None


def find(conn: Connection, workspace_id: str, reference: str) -> DatasetRow:
    """Find a dataset by id or exact name. Neither is ambiguous: names are unique, and none looks like an id."""
    return _required(conn, workspace_id, "id" if reference.startswith(wire.ID_PREFIX) else "name", reference)


def page(conn: Connection, workspace_id: str, before: int | None, limit: int) -> list[DatasetRow]:
    """Return the datasets before a key, newest first."""
    query = artifacts.visible(datasets, workspace_id).order_by(datasets.c.key.desc()).limit(limit)
    rows = conn.execute(query if before is None else query.where(datasets.c.key < before))
    return list(map(DatasetRow.of, rows))


def offset_page(conn: Connection, workspace_id: str, window: Window, text: str = "") -> Page[DatasetRow]:
    """Return the datasets that mention every word of `text`, oldest first unless the window sorts."""
    query, keep = artifacts.visible(datasets, workspace_id), artifacts.mentions(text) if text else None
    found = artifacts.page(conn, query, window, artifacts.sortable(datasets), datasets.c.key, keep)
    return found.map(DatasetRow.of)


def uses(
    conn: Connection, dataset: DatasetRow, before: int | None, limit: int, revision: int | None = None
) -> list[ExperimentRow]:
    """Return the experiments that pinned the dataset, at that revision or at any, newest first."""
    wanted = listing.Filter(dataset_id=dataset.id, dataset_revision=revision)
    return listing.cursor_page(conn, dataset.workspace_id, wanted, before, limit)


def version_at(conn: Connection, dataset: DatasetRow, revision: int) -> DatasetRow:
    """Return the version of the dataset that was live at a revision, as `versions` gives it."""
    if revision > dataset.revision:
        raise NotFound(f"{dataset.name!r} has no revision {revision}. Its latest is {dataset.revision}.")
    return versions(conn, dataset, Window(limit=1), _V.live_from <= revision)[0]


def versions(
    conn: Connection, dataset: DatasetRow, window: Window, *where: ColumnElement[bool]
) -> list[DatasetRow]:
    """Return the dataset with the `version`, `input_key`, `extra` and `updated_at` of each version, newest first."""
    query = select(*_V["version", "input_key", "extra"], _V.created_at.label("updated_at"))
    query = query.where(_V.dataset_key == dataset.key, *where).order_by(_V.version.desc())
    rows = conn.execute(query.offset(window.offset).limit(window.limit))
    return [replace(dataset, **row._asdict()) for row in rows]


def create(
    conn: Connection, workspace_id: str, name: str, input_key: str | None, **columns: Any
) -> DatasetRow:
    """Create an empty dataset. `columns` may give its `id`, `extra` and `envelope`."""
    check_naming(name, input_key)
    columns |= {"input_key": input_key_of(input_key), "version": 1, "revision": 0, "record_count": 0}
    dataset = DatasetRow.of(artifacts.create(conn, datasets, KIND, workspace_id, name, **columns))
    keep_version(conn, dataset)
    return dataset


def revise(conn: Connection, dataset: DatasetRow, grown_by: int = 0, **values: Any) -> DatasetRow:
    """Go to the next revision. The caller holds the dataset's lock."""
    values = {"revision": dataset.revision + 1, "record_count": dataset.record_count + grown_by} | values
    return DatasetRow.of(artifacts.change(conn, datasets, dataset.id, **values))


def input_key_of(given: str | None) -> str:
    return wire.DEFAULT_INPUT_KEY if given is None else given.strip()


def check_naming(name: str, input_key: str | None = None) -> None:
    if fault := wire.naming_fault(name, input_key):
        raise Invalid(fault)


def keep_version(conn: Connection, dataset: DatasetRow) -> None:
    kept = {"version": dataset.version, "input_key": dataset.input_key, "extra": dataset.extra}
    since = {"live_from": dataset.revision, "created_at": dataset.updated_at}
    conn.execute(insert(dataset_versions).values(dataset_key=dataset.key, **kept, **since))


def require_active(dataset: DatasetRow) -> None:
    if dataset.archived:
        raise Conflict(f"The dataset {dataset.name!r} is archived, so it can be read but not run or changed.")


def view(dataset: DatasetRow) -> wire.Dataset:
    return {
        "dataset_id": dataset.id,
        "name": dataset.name,
        "revision": dataset.revision,
        "record_count": dataset.record_count,
        "input_key": dataset.input_key,
        "archived": dataset.archived,
        "created_at": dataset.created_at,
        "updated_at": dataset.updated_at,
    }


def use_view(experiment: ExperimentRow) -> wire.Use:
    return {
        "experiment_id": experiment.id,
        "name": experiment.title,
        "status": experiment.status,
        "revision": experiment.dataset_revision or 0,
        "started_at": experiment.created_at,
    }


def _required(conn: Connection, workspace_id: str, column: str, value: str, lock: bool = False) -> DatasetRow:
    if row := artifacts.find(conn, datasets, workspace_id, lock=lock, **{column: value}):
        return DatasetRow.of(row)
    raise NotFound(f"There is no dataset {value!r} in {workspace_id}. `evalfleet dataset list` shows them.")
