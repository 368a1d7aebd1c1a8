"""`status`, `pause` and `cancel`, which act on experiments that another process is running."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from evalfleet_cli.commands import options
from evalfleet_cli.commands.reading import connect, has_store
from evalfleet_cli.output import answer
from evalfleet_cli.render import report
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.inert import document
from evalfleet_core.model.public import public

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment
    from evalfleet_core.model.status import FleetStatus


@click.command()
@options.as_json
def status(as_json: bool) -> None:
    """Show what the fleet is doing.

    Gives its workers and queue, each running experiment's pace and time left, and the slowest running trials.
    """
    from evalfleet_cli.render.status import status_lines

    found = _fleet_status()
    answer([document(found)] if as_json else status_lines(found), is_json=as_json)


@click.command()
@options.experiment
@options.as_json
def pause(reference: str, as_json: bool) -> None:
    """Start no more of an experiment's trials.

    Trials that are running finish, and their results are kept. `evalfleet resume` goes on with the rest.
    """
    with connect() as registry:
        experiment = registry.experiment(reference, summary=False)
        experiment_id = experiment["experiment_id"]
        if experiment["paused"] is None:  # An earlier reason, such as a full disk, says more than ours.
            experiment = registry.pause(experiment_id, "Stopped with `evalfleet pause`.")
        _print(registry.experiment(experiment_id) if as_json else experiment, as_json)


@click.command()
@options.experiment
@options.as_json
def cancel(reference: str, as_json: bool) -> None:
    """End an experiment for good, as failed.

    Trials that are running are stopped. The results so far are kept, but it cannot be resumed.
    """
    with connect() as registry:
        experiment_id = registry.experiment(reference, summary=False)["experiment_id"]
        experiment = registry.end(
            experiment_id, {"reason": "Cancelled with `evalfleet cancel`.", "case_ids": []}
        )
    if experiment["status"] == "completed":
        raise InputError(f"{experiment_id} has already completed, so there is nothing to cancel.")
    _print(experiment, as_json)


def _print(experiment: Experiment, as_json: bool) -> None:
    if as_json:
        answer([document(public(experiment))], is_json=True)
    else:
        answer([*report.heading(experiment), *report.verdict_lines(experiment)])


def _fleet_status() -> FleetStatus:
    if has_store():
        with connect() as registry:
            return registry.status()
    return {
        "orchestrators": 0,
        "workers": [],
        "slots": 0,
        "slots_in_use": 0,
        "queued": 0,
        "waiting": 0,
        "trials_per_s": 0.0,
        "experiments": [],
        "slowest": [],
    }


COMMANDS = [status, pause, cancel]
