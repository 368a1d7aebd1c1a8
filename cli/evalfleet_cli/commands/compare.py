"""`compare`, which gates one experiment against another."""

import click

from evalfleet_cli.commands import options
from evalfleet_cli.commands.experiments import connect
from evalfleet_cli.output import answer, answer_json, exit_for_verdict, tell
from evalfleet_cli.render.comparison import case_lines, comparison_lines, comparison_tables
from evalfleet_cli.render.verdict import closing_lines, markdown_lines, threshold_table, verdict_ending
from evalfleet_cli.report import regressed_in_detail
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.comparisons import fetch_case, fetch_comparison
from evalfleet_core.gates.verdict import judge_comparison, with_verdict
from evalfleet_core.model.experiments import Gates


@click.command()
@click.argument("baseline", callback=options.valid_text)
@click.argument("candidate", callback=options.valid_text)
@options.gates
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

    Each is an experiment. BASELINE may also be `previous`: the last completed run of the candidate's eval
    before it.
    """
    options.one_format(as_json, markdown)
    if case_id is not None:
        if gates or markdown or max_errors != "0":
            raise InputError(
                "--case shows one case and gives no verdict, so it takes no gate and no --markdown."
            )
        with connect() as registry:
            case = fetch_case(registry, baseline, candidate, case_id, trial)
        return answer_json(case) if as_json else answer(case_lines(case))
    if trial is not None:
        raise InputError("--trial needs --case.")
    with connect() as registry:
        found = fetch_comparison(registry, baseline, candidate, gates, max_errors)
        side = found["candidate"]
        experiment = registry.experiment(side["experiment_id"], summary=side["status"] == "completed")
        verdict = judge_comparison(found, summary_of(experiment), gates)
        closer = [] if as_json else regressed_in_detail(registry, found)
    if as_json:
        answer_json(with_verdict(found, verdict))
    elif markdown:
        tables = [threshold_table(verdict), *comparison_tables(found, closer)]
        answer(markdown_lines(side["name"], verdict, tables))
    else:
        answer([*comparison_lines(found, closer), *verdict_ending(verdict)][1:])
    if (as_json or markdown) and not verdict.passed:
        tell("\n".join(closing_lines(verdict)))
    click.get_current_context().exit(exit_for_verdict(verdict))
