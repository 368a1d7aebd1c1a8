"""Why a running experiment is getting nowhere, though it is not paused. A stall ends by itself, once it is mended."""

from collections.abc import Sequence

from evalfleet_core.model.experiments import Stall
from evalfleet_core.wording import provider_wait
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.health import exclusions
from evalfleet_registry.store.scheduling import providers
from evalfleet_registry.store.scheduling.policy import Worker

_LEASES_WHILE_PUBLISHING = 3
"""A driver that waits for a silent broker asks what is due less often."""


def find(experiment: ExperimentRow, serving: Sequence[Worker], moment: float, lease_s: float) -> Stall | None:
    """Return the first thing that the experiment lacks."""
    if experiment.status != "running" or experiment.paused is not None or not experiment.sealed:
        return None
    if serving and (wait := providers.wait_of(experiment, moment)):
        return Stall(kind="provider", message=provider_wait(wait), provider=wait)
    if experiment.driver != "fleet":
        gone = f"The command that ran it is gone. `evalfleet resume {experiment.id}` goes on with it."
        return None if serving or experiment.driver == "outside" else Stall(kind="no_driver", message=gone)
    if not serving:
        return Stall(kind="no_workers", message="No workers are running. Start one with `evalfleet worker`.")
    if experiment.trials_left and exclusions.covers(experiment.health, [one.id for one in serving]):
        return Stall(kind="no_able_worker", message="No worker can run it. Mend one, or start another.")
    if all(worker.broker_error for worker in serving):
        return Stall(kind="no_broker", message=f"No worker can reach Redis: {serving[0].broker_error}")
    silent_s = moment - max(experiment.driven_at, experiment.created_at)
    if silent_s > lease_s * (_LEASES_WHILE_PUBLISHING if experiment.broker_error else 1):
        message = "No orchestrator is driving it. Start one with `evalfleet orchestrator`."
        return Stall(kind="no_driver", message=message)
    if experiment.broker_error:
        return Stall(
            kind="no_broker", message=f"Its trials cannot be sent to Redis: {experiment.broker_error}"
        )
    return None
