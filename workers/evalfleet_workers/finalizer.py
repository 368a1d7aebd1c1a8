"""Reading every trace back before an experiment is believed."""

import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import TypedDict

from evalfleet_core.base.batches import batched
from evalfleet_core.base.errors import EvalfleetError, RegistryError
from evalfleet_core.base.values import describe_error
from evalfleet_core.client.registry import Registry
from evalfleet_core.gates.stopping.order import Order
from evalfleet_core.model.experiments import Failure
from evalfleet_core.model.results import Span
from evalfleet_core.model.working import MAX_ERROR_CHARS, Receipt
from evalfleet_core.traces.verify import Fault, find_fault
from evalfleet_workers import metrics

_RECEIPTS_PER_PAGE = 1000
_BYTES_PER_READ = 4_000_000
_TRACES_PER_READ = 300
_FAULT_PATIENCE_S = 3
_MAX_NAMED_CASES = 100
_MAX_AWAITED = 10_000
"""With this many traces missing, a shard waits for them before it reads on."""


class ShardFaults(TypedDict):
    """A shard's faulty trials: how many, and the case id and reason of the first few."""

    count: int
    faults: list[tuple[str, str]]


def verify_shard(registry: Registry, experiment_id: str, start: int, stop: int) -> ShardFaults:
    """Check the trials numbered from `start` up to `stop`. The first shard counts the try, to bound them."""
    with _trying(registry, experiment_id) as registry:
        if start == 0:
            registry.note_finalizer(experiment_id)
        return _verify(registry, experiment_id, start, stop)


def _verify(registry: Registry, experiment_id: str, start: int, stop: int) -> ShardFaults:
    experiment = registry.experiment(experiment_id, summary=False)
    found: ShardFaults = {"count": 0, "faults": []}
    if experiment["status"] != "running" or experiment["plan"] is None:
        return found
    versions = {scorer["scorer_id"]: scorer["version"] for scorer in experiment["scorers"]}

    def check(receipts: Sequence[Receipt], final: bool) -> list[Receipt]:
        """Note the faults, and give the receipts that are worth another look."""
        awaited = []
        for receipt, spans in _read(registry, experiment_id, receipts):
            if (fault := _fault(receipt, spans, versions)) is None:
                continue
            if fault.may_arrive and not final:
                awaited.append(receipt)
            else:
                _note(found, receipt["case_id"], fault.reason)
        return awaited

    done, total = experiment["progress"]["done"], experiment["progress"]["total"]
    expected: Container[int] = range(start, stop)
    if done < total and "stop_early" in experiment["plan"].get("gates", {}):
        expected = Order.of(experiment["plan"], total).among_first(done, range(start, stop))
    awaited: list[Receipt] = []
    for first in range(start, stop, _RECEIPTS_PER_PAGE):
        numbers = range(first, min(first + _RECEIPTS_PER_PAGE, stop))
        receipts = registry.receipts(experiment_id, numbers.start, numbers.stop)
        for number in sorted(set(numbers) - {receipt["number"] for receipt in receipts}):
            if number in expected:
                _note(found, f"trial number {number}", "its result is missing")
        awaited += check(receipts, final=bool(found["count"]))
        if len(awaited) >= _MAX_AWAITED or numbers.stop == stop:
            deadline = time.monotonic() + experiment["plan"]["verify_timeout_s"]
            while awaited:
                time.sleep(max(0, min(1, deadline - time.monotonic())))
                awaited = check(awaited, final=time.monotonic() >= deadline)
    return found


def conclude(
    registry: Registry, experiment_id: str, shards: Sequence[ShardFaults], compute: metrics.Compute
) -> None:
    """End the experiment as `completed`, or as `failed` with the cases whose evidence is wanting."""
    failure: Failure | None = None
    if count := sum(found["count"] for found in shards):
        faults = [fault for found in shards for fault in found["faults"]][:_MAX_NAMED_CASES]
        examples = "; ".join(f"{case_id}: {reason}" for case_id, reason in faults[:3])
        failure = {
            "reason": f"The evidence of {count} trial{'s' * (count > 1)} could not be read back ({examples}).",
            "case_ids": list(dict.fromkeys(case_id for case_id, _ in faults)),
        }
    with _trying(registry, experiment_id) as registry:
        own = None if failure else metrics.of_experiment(registry, experiment_id, compute)
        registry.end(experiment_id, failure, own)


@contextmanager
def _trying(registry: Registry, experiment_id: str) -> Iterator[Registry]:
    """Yield a client that waits out an outage, but not a fault of the registry's own. Tell it what ended the try."""

    def retry(error: RegistryError, failing_s: float) -> bool:
        is_fault = error.code == "internal_error" and failing_s > _FAULT_PATIENCE_S
        return not is_fault and registry.retry(error, failing_s)

    try:
        yield registry.using(retry=retry)
    except Exception as error:
        with suppress(EvalfleetError):
            registry.using(patience_s=0).note_finalizer(
                experiment_id, describe_error(error)[:MAX_ERROR_CHARS]
            )
        raise


def _fault(receipt: Receipt, spans: Sequence[Span], versions: Mapping[str, int]) -> Fault | None:
    try:
        return find_fault(receipt, spans, versions)
    except (LookupError, TypeError):
        return Fault("its trace is damaged", may_arrive=False)


def _note(found: ShardFaults, case_id: str, reason: str) -> None:
    found["count"] += 1
    if len(found["faults"]) < _MAX_NAMED_CASES:
        found["faults"].append((case_id, reason))


def _read(
    registry: Registry, experiment_id: str, receipts: Sequence[Receipt]
) -> Iterator[tuple[Receipt, list[Span]]]:
    for batch in batched(receipts, itemgetter("trace_bytes"), _BYTES_PER_READ, _TRACES_PER_READ):
        traces = registry.traces(experiment_id, [receipt["trace_id"] for receipt in batch], whole=False)
        yield from ((receipt, traces.get(receipt["trace_id"], [])) for receipt in batch)
