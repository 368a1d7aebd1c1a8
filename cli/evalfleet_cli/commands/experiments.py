"""The commands for stored experiments. `list`, `show`, `trace` and `export` exit 0 whatever the verdict."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from evalfleet._declare.manifest import SUBJECT_KINDS
from evalfleet_cli.commands import options
from evalfleet_cli.output import answer, answer_json, answer_with_file, exit_for_verdict, tell
from evalfleet_cli.render.comparison import case_lines, comparison_lines, comparison_tables, verdict_in
from evalfleet_cli.render.listing import listing_lines
from evalfleet_cli.render.report import heading, incomplete_note, verdict_lines
from evalfleet_cli.render.trace import trace_lines
from evalfleet_cli.render.verdict import (
    accept_command,
    closing_lines,
    markdown_lines,
    threshold_table,
    verdict_ending,
    warning_lines,
)
from evalfleet_cli.report import print_report, regressed_in_detail
from evalfleet_cli.suite_report import print_suite_report, suite_export
from evalfleet_core import exports
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import count, safe
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.client import comparisons, suites
from evalfleet_core.exports.files import write_whole
from evalfleet_core.model.experiments import Experiment, Gates, public
from evalfleet_core.suites.arms import member_label
from evalfleet_core.suites.model import Suite, public_suite
from evalfleet_core.wording import stall_of

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_TRIALS_PER_PAGE = 20
_PAUSED = "Stopped with `evalfleet pause`."
_CANCELLED = "Cancelled with `evalfleet cancel`."


@click.command("list")
@options.text("--name", metavar="NAME", help="Only those of this eval.")
@click.option("--status", type=click.Choice(["running", "completed", "failed"]), help="Only those in it.")
@options.text("--subject", "subject_id", metavar="ID", help="Only this subject's.")
@click.option("--subject-kind", type=click.Choice(SUBJECT_KINDS), help="Only those of such a subject.")
@options.text("--dataset", metavar="DATASET", help="Only those on it: id or name.")
@click.option(
    "--config", multiple=True, metavar="KEY=VALUE", help="Only those with this setting. Repeatable."
)
@options.as_json
def list_experiments(as_json: bool, config: tuple[str, ...], **filters: str | None) -> None:
    """List experiments, newest first."""
    for pair in config:
        if "=" not in pair[1:]:
            raise InputError(f"--config takes KEY=VALUE, such as model=candidate, not {pair!r}.")
    experiments, stalled = [], set()
    if has_store():
        with connect() as registry:
            experiments = list(registry.experiments(config=list(config), **filters))
            if not as_json and any(one["status"] == "running" for one in experiments):
                stalled = {one["experiment_id"] for one in registry.status()["experiments"] if stall_of(one)}
    if as_json:
        answer_json([public(found) for found in experiments])
    elif not experiments and (config or any(filters.values())):
        answer(["No experiment matches."])
    else:
        answer(listing_lines(experiments, stalled))


@click.command()
@options.experiment_or_suite
@options.text("--by", metavar="tag|KEY", help="Slice the scores by tag or a metadata key.")
@click.option("--breakdown", "slices", is_flag=True, help="Slice them by tag and by every metadata key.")
@options.as_json
@options.markdown
def show(reference: str, by: str | None, slices: bool, as_json: bool, markdown: bool) -> None:
    """Show an experiment's scores, outcomes and failures, and how it met its gates, or a suite's report."""
    options.one_format(as_json, markdown)
    with connect() as registry:
        if suite := suites.named(registry, reference):
            if slices or by is not None:
                raise InputError(
                    f"--by and --breakdown take one experiment, and {suite['suite_id']} is a suite."
                )
            print_suite_report(registry, suite, as_json, markdown)
            return
        experiment = registry.experiment(reference)
        print_report(registry, experiment, as_json, markdown, by=by, slices=slices or by is not None)


@click.command()
@options.experiment
@click.argument("case_id", callback=options.valid_text)
@options.trial(default=0, help="Which trial, counting from 0.")
@options.as_json
def trace(reference: str, case_id: str, trial: int, as_json: bool) -> None:
    """Show what happened in one trial, as a tree of spans.

    Long values are shortened; --json and `evalfleet export` give them whole.
    """
    with connect() as registry:
        experiment_id = registry.experiment(reference, summary=False)["experiment_id"]
        if as_json:
            return answer_json(registry.trace(experiment_id, case_id, trial))
        found = registry.pooled_trace(experiment_id, case_id, trial)
        results = registry.results(experiment_id, case_id=case_id, page_size=_TRIALS_PER_PAGE)
        result = next((result for result in results if result["trial"] == trial), None)
        answer(trace_lines(found, result, shutil.get_terminal_size((160, 24)).columns))


@click.command()
@options.experiment
@click.option(
    "--format",
    type=click.Choice(list(exports.FORMATS)),
    help="Default: by the suffix of --output (.xml is junit), or else jsonl.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True),
    metavar="FILE",
    help="Write this file, whole or not at all, instead of standard output.",
)
@click.option(
    "--leaderboard", is_flag=True, help="Write a suite's leaderboard as CSV, in place of its results."
)
def export(reference: str, format: str | None, output: str | None, leaderboard: bool) -> None:
    """Write an experiment's or a suite's results as JSON Lines, JSON, CSV or JUnit XML."""
    path = None if output is None or output == "-" else Path(output)
    chosen = exports.choose("csv" if leaderboard and not (format or path) else format, path)
    with connect() as registry:
        if suite := suites.named(registry, reference, summary=chosen.needs_summary):
            chunks = suite_export(registry, suite, chosen, leaderboard=leaderboard)
        elif leaderboard:
            raise InputError("--leaderboard needs a suite. `evalfleet list` shows each experiment's.")
        else:
            experiment = registry.experiment(reference, summary=chosen.needs_summary)
            if experiment["status"] != "completed":
                tell(incomplete_note(experiment))
            chunks = chosen.write(experiment, registry.results(experiment["experiment_id"]))
        if path:
            write_whole(path, chunks)
        else:
            answer_with_file(chunks)


@click.command()
@click.argument("baseline", callback=options.valid_text)
@click.argument("candidate", callback=options.valid_text)
@options.gates
@options.max_errors
@options.text(
    "--case",
    "case_id",
    metavar="ID",
    help="Show one case: both outputs, and where the tool calls part. It gates nothing.",
)
@options.trial(help="With --case: this trial of each, and not the two whose scores are furthest apart.")
@options.markdown
@options.as_json
def compare(
    baseline: str,
    candidate: str,
    gates: Gates,
    max_errors: str,
    case_id: str | None,
    trial: int | None,
    markdown: bool,
    as_json: bool,
) -> None:
    """Say whether CANDIDATE is worse than BASELINE, and where.

    Each is an experiment. BASELINE may also be `previous`: the nearest run of the candidate's eval
    that passed before it.
    """
    options.one_format(as_json, markdown)
    if case_id is not None:
        if gates or markdown or max_errors != "0":
            raise InputError(
                "--case shows one case and gives no verdict, so it takes no gate and no --markdown."
            )
        with connect() as registry:
            case = comparisons.fetch_case(registry, baseline, candidate, case_id, trial)
        return answer_json(case) if as_json else answer(case_lines(case))
    if trial is not None:
        raise InputError("--trial needs --case.")
    with connect() as registry:
        found = comparisons.fetch_comparison(registry, baseline, candidate, gates, max_errors)
        closer = [] if as_json else regressed_in_detail(registry, found)
    verdict, side = verdict_in(found), found["candidate"]
    remedy = accept_command(verdict, side["experiment_id"])
    if as_json:
        answer_json(found)
    elif markdown:
        tables = [threshold_table(verdict), *comparison_tables(found, closer)]
        answer(markdown_lines(side["name"], verdict, tables, remedy, found["reasons"]))
    else:
        ending = verdict_ending(verdict, remedy, found["reasons"])
        lines = [*warning_lines(verdict), *comparison_lines(found, closer), *ending]
        answer(lines if lines[0] else lines[1:])
    if (as_json or markdown) and found["verdict"] != "pass":
        tell("\n".join([*warning_lines(verdict), *closing_lines(verdict, remedy, found["reasons"])]))
    click.get_current_context().exit(exit_for_verdict(verdict))


@click.command()
@options.experiment_or_suite
@options.as_json
def accept(reference: str, as_json: bool) -> None:
    """Make a completed run the baseline, whatever its verdict.

    Later runs with `--baseline previous` are held against it, and drift is measured from it afresh. Its own
    verdict stays as it is. Of a suite, each completed experiment is accepted.
    """
    with connect() as registry:
        if suite := suites.named(registry, reference, summary=False):
            return _accept_suite(registry, suite, as_json)
        experiment_id = registry.experiment(reference, summary=False)["experiment_id"]
        experiment = comparisons.accept(registry, experiment_id)
    if as_json:
        return answer_json(public(experiment))
    trials = count(experiment["progress"]["done"], "trial")
    answer([f"Accepted {safe(experiment_id)}, with {trials}, as the baseline of {safe(experiment['name'])}."])


def _accept_suite(registry: "Registry", suite: Suite, as_json: bool) -> None:
    suite_id = suite["suite_id"]
    if suite["status"] == "running":
        raise InputError(f"{suite_id} has not ended. Finish it with `evalfleet resume {suite_id}`.")
    if not any(member["status"] == "completed" for member in suite["experiments"]):
        raise InputError(
            f"No experiment of {suite_id} completed, and only a completed run can be a baseline."
        )
    for member in suite["experiments"]:
        experiment_id, label = member["experiment_id"], safe(member_label(member))
        if member["status"] != "completed":
            tell(f"{label} failed, so it keeps the baseline that it had.")
            continue
        if "of_sample" in (member["verdict"] or {}):
            tell(
                f"{label} stopped early, so it keeps its baseline. `evalfleet retry {experiment_id}` runs the rest."
            )
            continue
        comparisons.accept(registry, experiment_id)
        if not as_json:
            answer([f"Accepted {safe(experiment_id)} as the baseline of {label}."])
    if as_json:
        answer_json(public_suite(suites.fetch(registry, suite_id)))


@click.command()
@options.experiment_or_suite
@options.as_json
def pause(reference: str, as_json: bool) -> None:
    """Start no more of an experiment's or a suite's trials.

    Trials that are running finish, and their results are kept. `evalfleet resume` goes on with the rest.
    """
    with connect() as registry:
        if suite := suites.named(registry, reference, summary=False):
            if suite["status"] != "running":
                raise InputError(f"{suite['suite_id']} has ended, so there is nothing to pause.")
            suites.pause(registry, suite["suite_id"], _PAUSED)
            print_suite_report(registry, suites.fetch(registry, suite["suite_id"]), as_json, markdown=False)
            return
        experiment = registry.experiment(reference, summary=False)
        experiment_id = experiment["experiment_id"]
        if experiment["paused"] is None:  # An earlier reason, such as a full disk, says more than ours.
            experiment = registry.pause(experiment_id, _PAUSED)
        _print(registry.experiment(experiment_id) if as_json else experiment, as_json)


@click.command()
@options.experiment_or_suite
@options.as_json
def cancel(reference: str, as_json: bool) -> None:
    """End an experiment or a suite for good, as failed.

    Trials that are running are stopped. The results so far are kept, but it cannot be resumed.
    """
    with connect() as registry:
        if suite := suites.named(registry, reference, summary=False):
            suite = suites.cancel(registry, suite["suite_id"], _CANCELLED)
            if suite["experiments"] and suite["status"] == "completed":
                raise InputError(f"{suite['suite_id']} has already completed, so there is nothing to cancel.")
            print_suite_report(registry, suite, as_json, markdown=False)
            return
        experiment_id = registry.experiment(reference, summary=False)["experiment_id"]
        experiment = registry.end(experiment_id, {"reason": _CANCELLED, "case_ids": []})
    if experiment["status"] == "completed":
        raise InputError(f"{experiment_id} has already completed, so there is nothing to cancel.")
    _print(experiment, as_json)


def _print(experiment: Experiment, as_json: bool) -> None:
    if as_json:
        answer_json(public(experiment))
    else:
        answer([*heading(experiment), *verdict_lines(experiment)])


def connect() -> AbstractContextManager["Registry"]:
    """Connect to the registry, without creating a local store if there is none."""
    with importing():
        from evalfleet_orchestrator.drive import connection

    return connection.connect(Settings.from_env(), create=False)


def has_store() -> bool:
    settings = Settings.from_env()
    return bool(settings.registry_url or settings.database_url or any(settings.home.glob("*.db")))
