"""`run` and `resume`."""

from __future__ import annotations

from typing import TYPE_CHECKING, TextIO

import click

from evalfleet._settings import Settings
from evalfleet_cli.commands import options
from evalfleet_cli.commands.reading import print_experiment
from evalfleet_cli.exits import Exit, allowed_errors, exit_for_experiment
from evalfleet_cli.output import reserve_stdout, tell
from evalfleet_cli.render.report import verdict_lines
from evalfleet_cli.watching import watch

if TYPE_CHECKING:
    from evalfleet._client import Registry
    from evalfleet._wire import Experiment


@click.command()
@click.argument("target", metavar="FILE[:NAME]")
@options.concurrency
@click.option("--trials", type=int, callback=options.whole_number, metavar="K", help="Run each case K times.")
@click.option("--limit", type=int, callback=options.whole_number, metavar="N", help="Run the first N cases.")
@click.option(
    "--set",
    "pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a config key. VALUE is read as JSON, or else as text. Repeatable.",
)
@click.option(
    "--max-errors",
    default="0",
    show_default=True,
    metavar="N|P%",
    help="Exit 1 if more trials than this have a failed outcome or a scorer error.",
)
@options.as_json
@click.pass_context
def run(
    ctx: click.Context,
    target: str,
    concurrency: int | None,
    trials: int | None,
    limit: int | None,
    pairs: tuple[str, ...],
    max_errors: str,
    as_json: bool,
) -> None:
    """Run an eval and report its scores.

    FILE is a Python file that declares an Eval. If it declares several, NAME picks one, by its name or its
    variable. Ctrl-C pauses the experiment, and `evalfleet resume` goes on with it.
    """
    from evalfleet_orchestrator import runs

    allowed_errors(max_errors, total=0)  # A bad limit is refused now, and not after the run.
    request = runs.RunRequest(
        target,
        concurrency=concurrency,
        trials=trials,
        limit=limit,
        overrides=options.parse_overrides(pairs),
        max_errors=max_errors,
    )
    stdout = reserve_stdout()
    with watch() as watcher, runs.run(Settings.from_env(), request, watcher) as (registry, experiment):
        watcher.close()
        code = _conclude(registry, experiment, as_json, stdout)
    ctx.exit(code)


@click.command()
@options.experiment
@options.concurrency
@options.as_json
@click.pass_context
def resume(ctx: click.Context, reference: str, concurrency: int | None, as_json: bool) -> None:
    """Go on with a paused or interrupted experiment.

    Only trials without a result are run, with the code, cases, config and --max-errors that the experiment
    started with. One that has ended is reported again.
    """
    from evalfleet_orchestrator import runs

    settings, stdout = Settings.from_env(), reserve_stdout()
    with (
        watch(resuming=True) as watcher,
        runs.resume(settings, reference, concurrency, watcher) as (registry, experiment),
    ):
        watcher.close()
        code = _conclude(registry, experiment, as_json, stdout)
    ctx.exit(code)


def _conclude(registry: Registry, experiment: Experiment, as_json: bool, stdout: TextIO) -> Exit:
    print_experiment(registry, experiment, as_json, stdout)
    code = exit_for_experiment(experiment)
    if as_json and code != Exit.PASSED:
        tell("\n".join(verdict_lines(experiment)))
    return code


COMMANDS = [run, resume]
