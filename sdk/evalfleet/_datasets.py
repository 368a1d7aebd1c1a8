"""The registry's `/fleet/v1` routes for datasets: what they take and give, and their client."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, cast

from annotated_types import MaxLen
from typing_extensions import TypedDict

from evalfleet import _wire as wire
from evalfleet._checks import name_fault, quote
from evalfleet._ids import new_id
from evalfleet.errors import InputError, RegistryError

if TYPE_CHECKING:
    from evalfleet._client import Registry

ID_PREFIX = "dataset_"
DEFAULT_INPUT_KEY = "question"
MAX_INPUT_KEY_CHARS = 128

_WHOLE_DATASET_TIMEOUT_S = 3600.0


class Dataset(TypedDict):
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
    case: wire.CaseBody | None
    """None if the record's input lacks the dataset's `input_key`."""


class Use(TypedDict):
    """An experiment that pinned the dataset."""

    experiment_id: str
    name: str
    status: wire.Status
    revision: int
    started_at: float


class NewPush(TypedDict):
    push_id: Annotated[str, MaxLen(64)]
    """Chosen by the client, so that each request of a push can be repeated."""
    name: wire.Name


class PushEnd(TypedDict):
    name: wire.Name
    case_count: wire.Positive
    input_key: wire.Name | None
    archive_missing: bool


class Pushed(TypedDict):
    dataset_id: str
    name: str
    revision: int
    added: int
    changed: int
    unchanged: int
    missing: int
    """Records that the file does not have, whether or not they were then archived."""
    missing_ids: list[str]
    """The first few of them."""
    archived: int


def naming_fault(name: str, input_key: str | None = None) -> str | None:
    """Why a dataset cannot have this name or input key, as a sentence; None if it can."""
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


class Datasets:
    def __init__(self, registry: "Registry") -> None:
        self._registry = registry

    def find(self, reference: str) -> Dataset:
        """By id or exact name, archived or not."""
        return cast(Dataset, self._registry.call("GET", "dataset", ref=reference))

    def all(self) -> Iterator[Dataset]:
        """Those that are not archived, newest first."""
        return self._registry.pages("datasets")

    def records(self, dataset_id: str, revision: int, page_size: int = 1000) -> Iterator[Record]:
        return self._registry.pages(f"datasets/{dataset_id}/records", revision=revision, limit=page_size)

    def history(self, dataset_id: str, record: str) -> Iterator[Record]:
        """A record's versions, newest first. `record` is its id or its alias."""
        return self._registry.pages(f"datasets/{dataset_id}/history", record=record)

    def uses(self, dataset_id: str) -> Iterator[Use]:
        """Newest first."""
        return self._registry.pages(f"datasets/{dataset_id}/experiments")

    def push(
        self,
        name: str,
        batches: Iterable[wire.CaseBatch],
        *,
        input_key: str | None = None,
        archive_missing: bool = False,
    ) -> Pushed:
        """Upload the cases, which then enter the dataset all at once."""
        push_id, count = new_id("push"), 0
        self._registry.call("POST", "pushes", NewPush(push_id=push_id, name=name))
        for batch in batches:
            self._registry.call("POST", f"pushes/{push_id}/cases", batch)
            count += len(batch["cases"])
        end = PushEnd(name=name, case_count=count, input_key=input_key, archive_missing=archive_missing)
        return cast(Pushed, self._slow_post(f"pushes/{push_id}/end", end))

    def start(self, reference: str, new: wire.NewExperiment) -> wire.Experiment:
        """Create a sealed experiment on the dataset as it stands, with the cases that its plan selects."""
        try:
            dataset = self.find(reference)
            path = f"datasets/{dataset['dataset_id']}/experiments"
            return cast(wire.Experiment, self._slow_post(path, new, revision=dataset["revision"]))
        except RegistryError as error:
            raise InputError(str(error)) if error.status in (404, 409, 422) else error from None

    def _slow_post(self, path: str, body: object, **params: Any) -> Any:
        return self._registry.call("POST", path, body, timeout_s=_WHOLE_DATASET_TIMEOUT_S, **params)
