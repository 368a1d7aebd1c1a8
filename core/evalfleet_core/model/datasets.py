"""The documents that the registry's `/fleet/v1` routes for datasets take and give."""

from typing import Annotated

from annotated_types import MaxLen
from typing_extensions import TypedDict

from evalfleet_core.base.checks import name_fault, quote
from evalfleet_core.model.results import CaseBody
from evalfleet_core.model.scalars import Name, Positive, Status

ID_PREFIX = "dataset_"
DEFAULT_INPUT_KEY = "question"
MAX_INPUT_KEY_CHARS = 128


class Dataset(TypedDict):
    """A named set of records, at its latest revision."""

    dataset_id: str
    name: str
    revision: int
    record_count: int
    input_key: str
    archived: bool
    created_at: float
    updated_at: float


class Record(TypedDict):
    """One version of a record."""

    record_id: str
    alias: str
    """The id it had in a pushed file, or else `record_id`."""
    version: int
    live_from: int
    live_until: int | None
    """The first revision without this version."""
    created_at: float
    case: CaseBody | None
    """The case, or None if the record's input lacks the dataset's `input_key`."""
    cells: bool
    """Whether its `expected` was pushed from a table's cells, which have no type."""


class Use(TypedDict):
    """An experiment that pinned the dataset."""

    experiment_id: str
    name: str
    status: Status
    revision: int
    started_at: float


class NewPush(TypedDict):
    """The request that begins the push of a file."""

    push_id: Annotated[str, MaxLen(64)]
    """The client chooses the id, so that each request of a push can be repeated."""
    name: Name


class PushEnd(TypedDict):
    """The request that merges a push's staged cases into the dataset."""

    name: Name
    case_count: Positive
    input_key: Name | None
    archive_missing: bool


class Pushed(TypedDict):
    """The changes that a push made."""

    dataset_id: str
    name: str
    revision: int
    added: int
    changed: int
    unchanged: int
    missing: int
    """How many records the file lacks, whether or not they were then archived."""
    missing_ids: list[str]
    """The aliases of the first few missing records."""
    archived: int


def naming_fault(name: str, input_key: str | None = None) -> str | None:
    """Return a sentence that says why a dataset cannot have this name or input key, or None if it can."""
    if fault := name_fault(name):
        return f"The dataset's name {quote(name)} {fault}."
    if name.startswith(ID_PREFIX):
        return f"A dataset's name cannot start with {ID_PREFIX!r}, which marks an id: {name!r}."
    if input_key is not None and not 0 < len(input_key.strip()) <= MAX_INPUT_KEY_CHARS:
        return f"An input key has 1 to {MAX_INPUT_KEY_CHARS} characters, unlike {quote(input_key)}."
    return None


def lacks_input(alias: str, input_key: str) -> str:
    return (
        f"The input of record {alias!r} has no {input_key!r}, which is the dataset's input key. "
        "Edit or archive the record, or change the key."
    )
