"""`evalfleet explain`: the registry decides which fresh trials come next, and this drives them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from evalfleet_core.base.errors import EvalfleetError, ExperimentFailed, RegistryError
from evalfleet_core.base.figures import command_line, count
from evalfleet_core.client import explaining
from evalfleet_core.client.registry import Registry
from evalfleet_core.gates.verdict import pinned_gates
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.suites.arms import member_label
from evalfleet_orchestrator.drive.drivers import Driver
from evalfleet_orchestrator.drive.loop import Watcher, drive, take_over


def has_regressed(experiment: Experiment) -> bool:
    verdict = experiment["verdict"]
    return bool(
        verdict and verdict["baseline"] and {"step", "drift", "errors"}.intersection(verdict["failed"])
    )


def explain(
    registry: Registry, experiment: Experiment, driver: Driver, watcher: Watcher, *, within_run: bool = False
) -> Experiment:
    """Return the experiment with a new explanation. One that was interrupted goes on from its stored trials.

    With `within_run`, it has what is left of the run's own cap on cost, in place of the driver's.
    """
    experiment_id, earlier = experiment["experiment_id"], experiment["explanation"]
    number = earlier["number"] + 1 if earlier else 1
    state = explaining.step(registry, experiment_id, number, driver.identity, within_run)
    watcher.notice(
        f"Explaining {member_label(experiment)} may take up to {count(state['most_trials'], 'trial')}: "
        f"{count(state['cases'], 'regressed case')}, and {count(state['changes'], 'change')} to files and config."
    )
    driven: set[str] = set()
    while waiting := state["waiting_for"]:
        with _pausing(registry, waiting):
            _drive(registry, waiting[0], driver, watcher, experiment_id, again=waiting[0] in driven)
        driven.add(waiting[0])
        state = explaining.step(registry, experiment_id, number, driver.identity, within_run)
    return registry.experiment(experiment_id)


def as_pinned(
    registry: Registry, ran: Sequence[Experiment], open_: Callable[[int | None], Driver], watcher: Watcher
) -> None:
    """Explain those that regressed under `run --explain`. A failure or Ctrl-C here keeps nobody from the verdict."""
    try:
        for one in ran:
            if pinned_gates(one).get("explain") and has_regressed(one) and not one["explanation"]:
                try:
                    explain(registry, one, open_(one["concurrency"]), watcher, within_run=True)
                except EvalfleetError as error:
                    watcher.notice(str(error))
    except KeyboardInterrupt:
        watcher.notice("Interrupted. `evalfleet explain` goes on from here.")


def _drive(
    registry: Registry, batch_id: str, driver: Driver, watcher: Watcher, explained_id: str, *, again: bool
) -> None:
    batch, driver_id = registry.experiment(batch_id, summary=False), driver.identity["driver_id"]
    if batch["status"] != "running":
        return
    if again and batch["paused"] is not None:
        advice = f"`{command_line('explain', explained_id)}` goes on from here."
        raise ExperimentFailed(f"The fresh trials are paused. {batch['paused']} {advice}", explained_id)
    if batch["paused"] is not None or batch["driver_id"] != driver_id:
        take_over(registry, batch, driver.identity, watcher)
    assert driver.publish is not None
    drive(registry, batch_id, driver_id, driver.publish, watcher)


@contextmanager
def _pausing(registry: Registry, batch_ids: list[str]) -> Iterator[None]:
    """Pause the trials on Ctrl-C, or a standing fleet would go on paying for them."""
    try:
        yield
    except KeyboardInterrupt:
        for batch_id in batch_ids:
            with suppress(RegistryError):
                registry.pause(batch_id, "`evalfleet explain` was interrupted.")
        raise
