"""`run`, `resume`, `retry` and `rescore`: the commands that run trials."""

import signal
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, TextIO

import click

from evalfleet_cli.commands import options
from evalfleet_cli.output import answer, answer_json, is_terminal, reserve_stdout, tell
from evalfleet_cli.progress import ProgressWatcher
from evalfleet_cli.render.status import missing
from evalfleet_cli.render.text import command
from evalfleet_cli.report import print_report
from evalfleet_cli.suite_report import print_suite_report
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.figures import safe
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.model.experiments import Experiment, Gates, Selection, public
from evalfleet_core.model.scale import MAX_SCORE
from evalfleet_core.model.selection import trouble_in
from evalfleet_core.suites.model import Suite, is_suite, public_suite

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry
    from evalfleet_orchestrator.runs import Request

_selection = options.gathered(
    "selection",
    tags=click.option(
        "--tag", "tags", multiple=True, metavar="TAG", help="Run the cases that have this tag. Repeatable."
    ),
    case_ids=click.option(
        "--case", "case_ids", multiple=True, metavar="ID", help="Run this case. Repeatable."
    ),
    failing=options.text(
        "--failing", metavar="EXP", help="Run the cases that had an error there, or less than the best score."
    ),
    regressed=options.text(
        "--regressed", metavar="EXP", help="Run the cases that scored worse there than in its baseline."
    ),
    sample=options.number("--sample", help="Run N cases drawn at random."),
    seed=click.option(
        "--seed",
        type=click.IntRange(0, 2**53),
        metavar="S",
        help="Which sample to draw, for --sample or --stop-early.",
    ),
    limit=options.number("--limit", help="Run the first N cases."),
)
_limits = options.stacked(
    options.number("--concurrency", help="Run at most N trials at once."),
    options.max_cost(help="Pause once the agent and the scorers have spent this many US dollars in all."),
)
_detach = click.option(
    "--detach",
    is_flag=True,
    help="Leave it to the standing fleet's `evalfleet orchestrator`, and exit at once.",
)
_as_stored = click.option(
    "--as-stored",
    is_flag=True,
    help="Score values that were converted to JSON or redacted when stored, instead of giving a scorer error.",
)
_max_errors = options.error_limit(help=f"{options.TOO_MANY_ERRORS}  [default: as for EXP]")
_reporting = options.stacked(_detach, options.markdown, options.as_json)
_deriving = options.stacked(_limits, _max_errors, _as_stored, _reporting)


@click.command()
@click.argument("targets", nargs=-1, required=True, metavar="PATH...")
@_limits
@_selection
@options.number("--trials", metavar="K", help="Run each case K times.")
@click.option(
    "--set",
    "pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a config key. VALUE is read as JSON, or else as text. Repeatable.",
)
@click.option(
    "--sweep",
    "swept",
    multiple=True,
    metavar="KEY=A,B",
    help="Run each eval once with each of these values. Repeat it to run every combination.",
)
@options.text(
    "--reuse", metavar="EXP", help="Give a model request the reply that it got there, where it is the same."
)
@options.max_errors
@options.text(
    "--baseline",
    metavar="EXP|previous",
    help="Exit 1 on a regression from this experiment. `previous` is this eval's nearest run that passed.",
)
@options.gates
@click.option("--no-confirm", is_flag=True, help="Do not run cases that fell again before deciding on them.")
@click.option(
    "--explain", is_flag=True, help="After a regression, find its cause as `evalfleet explain` does."
)
@click.option(
    "--stop-early",
    type=float,
    callback=options.must_be("a drop above 0, such as 0.02", lambda drop: 0 < drop <= MAX_SCORE),
    metavar="DROP",
    help="End the run once a regression is certain, or a drop of this size is ruled out in every score.",
)
@click.option(
    "--no-early-abort", is_flag=True, help="Go on even if the first 20 trials all fail with the same error."
)
@_reporting
def run(
    targets: tuple[str, ...],
    trials: int | None,
    selection: Selection,
    pairs: tuple[str, ...],
    swept: tuple[str, ...],
    reuse: str | None,
    max_errors: str,
    baseline: str | None,
    gates: Gates,
    stop_early: float | None,
    no_confirm: bool,
    explain: bool,
    no_early_abort: bool,
    **flags: Any,
) -> None:
    """Run evals and report their scores.

    PATH is a Python file that declares evals, FILE:NAME for one of them, or a folder of files named *_eval.py.
    An Inspect AI task is inspect:FILE[@TASK] or inspect:PACKAGE/TASK, with --set model=MODEL.
    Several evals, or a --sweep, run as one suite. Ctrl-C pauses the run, and `evalfleet resume` goes on with it.
    """
    with importing():
        from evalfleet_orchestrator import runs

    for key in ("tags", "case_ids"):
        if key in selection:
            selection[key] = sorted(set(selection[key]))
    if selection.keys() >= {"failing", "regressed"}:
        raise InputError("Give --failing or --regressed, not both.")
    if trouble := trouble_in(selection):
        selection[trouble] = [str(selection[trouble])]
    if stop_early is not None:
        _check_stop_early(stop_early, baseline, gates)
        gates["stop_early"] = stop_early
        if "seed" in selection:
            gates["order_seed"] = selection["seed"] if "sample" in selection else selection.pop("seed")
    if "sample" in selection:
        selection.setdefault("seed", 0)
    elif "seed" in selection:
        raise InputError("--seed chooses a sample, so it needs --sample N or --stop-early DROP.")
    if baseline is not None:
        gates["baseline"] = baseline
    elif gates.keys() & {"tolerance", "per_case"}:
        raise InputError(
            "--tolerance and --per-case need --baseline, which takes an experiment or `previous`."
        )
    if (no_confirm or explain) and baseline is None:
        raise InputError(f"{'--explain' if explain else '--no-confirm'} needs --baseline.")
    if no_confirm:
        gates["confirm"] = False
    if explain:
        gates["explain"] = True
    request = runs.RunRequest(
        targets,
        trials=trials,
        selection=selection,
        overrides=options.parse_overrides(pairs),
        sweep=options.parse_sweeps(swept),
        max_errors=max_errors,
        early_abort=not no_early_abort,
        gates=gates,
        reuse=reuse,
    )
    _run_and_report(request, **flags)


@click.command()
@options.experiment_or_suite
@_limits
@_reporting
def resume(reference: str, **flags: Any) -> None:
    """Go on with a paused or interrupted experiment or suite.

    Only trials without a result are run, with the code, cases, config and gates that the experiment
    started with. One that has ended is reported again. Where an upgrade has changed a built-in scorer that it
    pinned, a new experiment rescores its outputs and runs the rest.
    """
    with importing():
        from evalfleet_orchestrator import runs

    _run_and_report(runs.ResumeRequest(reference), **flags)


@click.command()
@options.experiment
@_deriving
def retry(**arguments: Any) -> None:
    """Run an experiment's failed trials again, as a new experiment.

    Trials that failed or have no result run on the pinned code, and the others are carried over with their
    traces. Where only a scorer failed, only that scorer runs. EXP stays as it is.
    """
    _derive(**arguments)


@click.command()
@options.experiment
@click.argument("target", metavar="FILE[:NAME]")
@_deriving
def rescore(**arguments: Any) -> None:
    """Score an experiment's stored outputs again, as a new experiment.

    The scorers are those of the eval in FILE, and so is the expected value of a case with the same id and
    input. Its agent is not called. EXP stays as it is.
    """
    _derive(**arguments)


def _check_stop_early(drop: float, baseline: str | None, gates: Gates) -> None:
    if baseline is None:
        raise InputError("--stop-early needs --baseline, which takes an experiment or `previous`.")
    if drop <= (tolerance := gates.get("tolerance", 0)):
        raise InputError(
            f"--stop-early {drop:g} must be above --tolerance {tolerance:g}, which already accepts such a drop."
        )


def _derive(
    reference: str, max_errors: str | None, as_stored: bool, target: str | None = None, **flags: Any
) -> None:
    with importing():
        from evalfleet_orchestrator.start.deriving import DeriveRequest

    _run_and_report(DeriveRequest(reference, target, max_errors=max_errors, as_stored=as_stored), **flags)


def _run_and_report(
    request: "Request",
    concurrency: int | None,
    max_cost: float | None,
    detach: bool,
    as_json: bool,
    markdown: bool,
) -> None:
    """Start and drive an experiment or a suite, report it against the gates in its plan, and exit with the verdict."""
    from evalfleet_orchestrator import runs

    options.one_format(as_json, markdown)
    stdout, driving = reserve_stdout(), runs.Driving(concurrency, max_cost, detach)
    watcher = ProgressWatcher(isinstance(request, runs.ResumeRequest), is_terminal(sys.stderr) and not detach)
    settings = Settings.from_env()
    if not settings.broker_url:  # A standing fleet can go on without this process.
        signal.signal(signal.SIGTERM, _interrupt)
    with closing(watcher), runs.run(settings, request, driving, watcher) as (registry, ran):
        watcher.close()
        members = ran["experiments"] if is_suite(ran) else [ran]
        if detach and any(map(_is_going, members)):
            _print_submitted(registry, ran, as_json, stdout)
            return
        if is_suite(ran):
            code = print_suite_report(registry, ran, as_json, markdown, stdout, explain=True)
        else:
            code = print_report(registry, ran, as_json, markdown, stdout, explain=True)
    click.get_current_context().exit(code)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt("SIGTERM")


def _is_going(experiment: Experiment) -> bool:
    return experiment["status"] == "running" and experiment["paused"] is None


def _print_submitted(registry: "Registry", ran: Experiment | Suite, as_json: bool, stdout: TextIO) -> None:
    """Print a detached run's bare id, for a script to keep, and tell a person what comes next."""
    if is_suite(ran):
        run_id, document = ran["suite_id"], public_suite(ran)
    else:
        run_id, document = ran["experiment_id"], dict(public(ran))
    if as_json:
        answer_json(document, stdout)
    else:
        answer([safe(run_id)], stdout)
    tell(f"Watch it with {command('status')}, or wait for its verdict with {command('resume', run_id)}")
    with suppress(RegistryError):  # It is submitted, and a failure here would have a script submit it again.
        for line in missing(registry.status()):
            tell(line)
