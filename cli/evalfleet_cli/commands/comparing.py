"""`compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from evalfleet_cli.commands import gating, options
from evalfleet_cli.commands.reading import connect
from evalfleet_cli.exits import Exit
from evalfleet_cli.output import answer, tell
from evalfleet_cli.render.gates import closing_lines, limit_reasons, limits_table, table_lines
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.inert import document
from evalfleet_core.client import comparisons
from evalfleet_core.gates.thresholds import allowed_errors, check_thresholds, require_scores
from evalfleet_core.model.comparison import Threshold

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Gates


@click.command()
@click.argument("baseline", callback=options.valid_text)
@click.argument("candidate", callback=options.valid_text)
@gating.gates
@options.max_errors
@click.option(
    "--case",
    "case_id",
    metavar="ID",
    callback=options.valid_text,
    help="Show one case: both outputs, and where the tool calls part. It gates nothing.",
)
@click.option(
    "--trial",
    type=click.IntRange(0, 2**31 - 1),
    metavar="K",
    help="With --case: this trial of each, and not the two whose scores are furthest apart.",
)
@options.markdown
@options.as_json
@click.pass_context
def compare(
    ctx: click.Context,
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

    Each is an experiment. BASELINE may also be `previous`: the last completed run of the candidate's eval
    before it.
    """
    from evalfleet_cli.render.comparison import comparison_lines, comparison_tables
    from evalfleet_cli.render.markdown import markdown_lines

    options.one_format(as_json, markdown)
    allowed_errors(max_errors, total=0)
    if case_id is not None:
        if gates or markdown or max_errors != "0":
            raise InputError(
                "--case shows one case and gives no verdict, so it takes no gate and no --markdown."
            )
        _show_case(baseline, candidate, case_id, trial, as_json)
        return
    if trial is not None:
        raise InputError("--trial needs --case.")
    with connect() as registry:
        tolerance, per_case = gates.get("tolerance", 0), gates.get("per_case", False)
        found = comparisons.fetch_comparison(registry, baseline, candidate, tolerance, per_case, max_errors)
        ended = found["baseline"]["status"] == found["candidate"]["status"] == "completed"
        limits: list[Threshold] = []
        if ended:
            summary = registry.experiment(found["candidate"]["experiment_id"])["summary"] or {}
            require_scores(gates.get("min_scores", ()), summary["stats"])
            limits = check_thresholds(summary, gates)
        closer = [] if as_json else gating.regressed_in_detail(registry, found)
    found["gates"] = limits
    found["reasons"] += limit_reasons(limits)
    if found["reasons"] and found["verdict"] == "pass":
        found["verdict"] = "regression"
    passed = found["verdict"] == "pass" if ended else None
    closing = closing_lines(passed, found["reasons"], found["warnings"])
    if as_json:
        answer([document(found)], is_json=True)
    elif markdown:
        tables = [limits_table(limits), *comparison_tables(found, closer)]
        answer(
            markdown_lines(found["candidate"]["name"], passed, found["reasons"], found["warnings"], tables)
        )
    else:
        answer([*comparison_lines(found, closer), *table_lines([limits_table(limits)]), "", *closing][1:])
    if (as_json or markdown) and not passed:
        tell("\n".join(closing))
    ctx.exit({True: Exit.PASSED, False: Exit.GATE_FAILED, None: Exit.NO_VERDICT}[passed])


def _show_case(baseline: str, candidate: str, case_id: str, trial: int | None, as_json: bool) -> None:
    from evalfleet_cli.render.comparison import case_lines

    with connect() as registry:
        case = comparisons.fetch_case(registry, baseline, candidate, case_id, trial)
    answer([document(case)] if as_json else case_lines(case), is_json=as_json)


COMMANDS = [compare]
