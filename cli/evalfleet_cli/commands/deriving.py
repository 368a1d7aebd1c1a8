"""`retry` and `rescore`."""

from collections.abc import Callable
from typing import Any

import click

from evalfleet_cli.commands import options, running
from evalfleet_core.gates.thresholds import allowed_errors

_max_errors = click.option(
    "--max-errors",
    metavar="N|P%",
    help="Exit 1 if more trials than this have a failed outcome or a scorer error.  [default: as for EXP]",
)
_as_stored = click.option(
    "--as-stored",
    is_flag=True,
    help="Score values that were converted to JSON or redacted when stored, instead of giving a scorer error.",
)


def _flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in (
        options.as_json,
        options.markdown,
        options.detach,
        _as_stored,
        _max_errors,
        options.max_cost,
        options.concurrency,
    ):
        command = flag(command)
    return command


@click.command()
@options.experiment
@_flags
def retry(**arguments: Any) -> None:
    """Run an experiment's failed trials again, as a new experiment.

    Trials that failed or have no result run on the pinned code, and the others are carried over with their
    traces. Where only a scorer failed, only that scorer runs. EXP stays as it is.
    """
    _derive(**arguments)


@click.command()
@options.experiment
@click.argument("target", metavar="FILE[:NAME]")
@_flags
def rescore(**arguments: Any) -> None:
    """Score an experiment's stored outputs again, as a new experiment.

    The scorers are those of the eval in FILE. Its agent is not called and its data is not read. EXP stays as it is.
    """
    _derive(**arguments)


def _derive(
    as_json: bool,
    markdown: bool,
    concurrency: int | None,
    max_cost: float | None,
    detach: bool,
    **arguments: Any,
) -> None:
    from evalfleet_orchestrator.runs import Driving
    from evalfleet_orchestrator.start.deriving import DeriveRequest

    request = DeriveRequest(**arguments)
    if request.max_errors is not None:
        allowed_errors(request.max_errors, total=0)  # A bad limit is refused now, and not after the run.
    running.run_and_report(request, Driving(concurrency, max_cost, detach), as_json, markdown)


COMMANDS = [retry, rescore]
