"""`run` and `resume`."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

import click

from evalfleet_cli.commands import gating, options, selecting
from evalfleet_cli.output import answer, reserve_stdout, tell
from evalfleet_cli.render.text import command, safe
from evalfleet_cli.watching import watch
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.inert import document
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.gates.thresholds import allowed_errors
from evalfleet_core.model.public import public

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry
    from evalfleet_core.model.experiments import Experiment, Gates, Selection
    from evalfleet_orchestrator.runs import Driving, Request


@click.command()
@click.argument("target", metavar="FILE[:NAME]")
@options.concurrency
@options.max_cost
@selecting.selection
@click.option("--trials", type=int, callback=options.whole_number, metavar="K", help="Run each case K times.")
@click.option(
    "--set",
    "pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a config key. VALUE is read as JSON, or else as text. Repeatable.",
)
@options.max_errors
@click.option(
    "--baseline",
    metavar="EXP|previous",
    callback=options.valid_text,
    help="Exit 1 on a regression from this experiment. `previous` is this eval's last completed run.",
)
@gating.gates
@click.option(
    "--no-early-abort", is_flag=True, help="Go on even if the first 20 trials all fail with the same error."
)
@options.detach
@options.markdown
@options.as_json
def run(
    target: str,
    concurrency: int | None,
    max_cost: float | None,
    trials: int | None,
    selection: Selection,
    pairs: tuple[str, ...],
    max_errors: str,
    baseline: str | None,
    gates: Gates,
    no_early_abort: bool,
    detach: bool,
    markdown: bool,
    as_json: bool,
) -> None:
    """Run an eval and report its scores.

    FILE is a Python file that declares an Eval. If it declares several, NAME picks one, by its name or its
    variable. Ctrl-C pauses the experiment, and `evalfleet resume` goes on with it.
    """
    with importing():
        from evalfleet_orchestrator import runs

    allowed_errors(max_errors, total=0)  # A bad limit is refused now, and not after the run.
    if baseline is not None:
        gates["baseline"] = baseline
    elif gates.keys() & {"tolerance", "per_case"}:
        raise InputError(
            "--tolerance and --per-case need --baseline, which takes an experiment or `previous`."
        )
    request = runs.RunRequest(
        target,
        trials=trials,
        selection=selection,
        overrides=options.parse_overrides(pairs),
        max_errors=max_errors,
        early_abort=not no_early_abort,
        gates=gates,
    )
    run_and_report(request, runs.Driving(concurrency, max_cost, detach), as_json, markdown)


@click.command()
@options.experiment
@options.concurrency
@options.max_cost
@options.detach
@options.markdown
@options.as_json
def resume(
    reference: str,
    concurrency: int | None,
    max_cost: float | None,
    detach: bool,
    markdown: bool,
    as_json: bool,
) -> None:
    """Go on with a paused or interrupted experiment.

    Only trials without a result are run, with the code, cases, config and gates that the experiment
    started with. One that has ended is reported again.
    """
    with importing():
        from evalfleet_orchestrator import runs

    run_and_report(
        runs.ResumeRequest(reference), runs.Driving(concurrency, max_cost, detach), as_json, markdown
    )


def run_and_report(request: Request, driving: Driving, as_json: bool, markdown: bool) -> None:
    """Start and drive an experiment, report it against the gates in its plan, and exit with the verdict."""
    from evalfleet_orchestrator import runs

    options.one_format(as_json, markdown)
    stdout = reserve_stdout()
    with (
        watch(resuming=isinstance(request, runs.ResumeRequest), detached=driving.detach) as watcher,
        runs.run(Settings.from_env(), request, driving, watcher) as (registry, experiment),
    ):
        watcher.close()
        if driving.detach and experiment["status"] == "running" and experiment["paused"] is None:
            _leave(registry, experiment, as_json, stdout)
            return
        judgement = gating.Judgement(registry, experiment)
        judgement.print(as_json, markdown, stdout)
        if as_json or markdown:
            judgement.explain()
    click.get_current_context().exit(judgement.code)


def _leave(registry: Registry, experiment: Experiment, as_json: bool, stdout: TextIO) -> None:
    """Standard output is the bare id, for a script to keep."""
    from evalfleet_cli.render.status import missing

    experiment_id = experiment["experiment_id"]
    if as_json:
        answer([document(public(experiment))], stdout, is_json=True)
    else:
        answer([safe(experiment_id)], stdout)
    tell(
        f"Watch it with {command('status')}, or wait for its verdict with {command('resume', experiment_id)}"
    )
    with suppress(RegistryError):  # It is submitted, and a failure here would have a script submit it again.
        for line in missing(registry.status()):
            tell(line)


COMMANDS = [run, resume]
