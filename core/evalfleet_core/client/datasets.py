"""The client of the registry's dataset routes."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.ids import new_id
from evalfleet_core.model.datasets import Dataset, NewPush, Pushed, PushEnd, Record, Use
from evalfleet_core.model.experiments import CaseBatch, Experiment, NewExperiment

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_WHOLE_DATASET_TIMEOUT_S = 3600.0


class Datasets:
    """The dataset routes of one registry."""

    def __init__(self, registry: "Registry") -> None:
        self._registry = registry

    def find(self, reference: str) -> Dataset:
        """Find a dataset by id or exact name, archived or not."""
        return cast(Dataset, self._registry.call("GET", "dataset", ref=reference))

    def all(self) -> Iterator[Dataset]:
        """List the datasets that are not archived, newest first."""
        return self._registry.pages("datasets")

    def records(self, dataset_id: str, revision: int, page_size: int = 1000) -> Iterator[Record]:
        return self._registry.pages(f"datasets/{dataset_id}/records", revision=revision, limit=page_size)

    def history(self, dataset_id: str, record: str) -> Iterator[Record]:
        """List a record's versions, newest first. `record` is its id or its alias."""
        return self._registry.pages(f"datasets/{dataset_id}/history", record=record)

    def uses(self, dataset_id: str) -> Iterator[Use]:
        """List the experiments that pinned the dataset, newest first."""
        return self._registry.pages(f"datasets/{dataset_id}/experiments")

    def push(
        self,
        name: str,
        batches: Iterable[CaseBatch],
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

    def start(self, reference: str, new: NewExperiment) -> Experiment:
        """Create a sealed experiment on the dataset as it stands, with the cases that its plan selects."""
        try:
            dataset = self.find(reference)
            path = f"datasets/{dataset['dataset_id']}/experiments"
            return cast(Experiment, self._slow_post(path, new, revision=dataset["revision"]))
        except RegistryError as error:
            raise InputError(str(error)) if error.status in (404, 409, 422) else error from None

    def _slow_post(self, path: str, body: object, **params: Any) -> Any:
        return self._registry.call("POST", path, body, timeout_s=_WHOLE_DATASET_TIMEOUT_S, **params)
