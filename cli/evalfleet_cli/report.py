"""Printing an experiment with its stored verdict, as `run`, `resume` and `show` do."""

from itertools import islice
from typing import TYPE_CHECKING, TextIO

import click

from evalfleet_cli.output import Exit, answer, answer_json, exit_for_verdict, tell
from evalfleet_cli.render.comparison import comparison_lines, comparison_tables
from evalfleet_cli.render.fresh import confirmation_table, explanation_lines, explanation_markdown
from evalfleet_cli.render.report import report_lines, verdict_lines
from evalfleet_cli.render.verdict import (
    accept_command,
    closing_lines,
    experiment_table,
    markdown_lines,
    metrics_table,
    table_lines,
    threshold_table,
    verdict_ending,
    warning_lines,
)
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.comparisons import fetch_breakdown, fetch_case, fetch_own_comparison
from evalfleet_core.client.explaining import fetch_diff
from evalfleet_core.gates.verdict import pinned_gates
from evalfleet_core.model.breakdown import Breakdown
from evalfleet_core.model.comparison import ROLES, CaseComparison, Comparison
from evalfleet_core.model.experiments import Experiment, public

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_CASES_IN_DETAIL = 2
_FAILURES_SHOWN = 5
_RESULTS_SAMPLED = 20
_BASELINE_DELETED = "The baseline has since been deleted. The verdict stands, but its cases cannot be listed."


def print_report(
    registry: "Registry",
    experiment: Experiment,
    as_json: bool,
    markdown: bool,
    stdout: TextIO | None = None,
    *,
    by: str | None = None,
    slices: bool = False,
    explain: bool = False,
) -> Exit:
    """Print the report, and return the exit code of its verdict.

    With `explain`, JSON and Markdown are followed on standard error by why the verdict is not a plain pass.
    """
    experiment_id, verdict = experiment["experiment_id"], experiment["verdict"]
    gates = pinned_gates(experiment) if verdict else {}
    comparison = fetch_own_comparison(registry, experiment_id) if verdict and verdict["baseline"] else None
    if verdict and verdict["baseline"] and not comparison:
        verdict = {**verdict, "warnings": [*verdict["warnings"], _BASELINE_DELETED]}
    remedy, warnings = accept_command(verdict, experiment_id), warning_lines(verdict)
    closing = closing_lines(verdict, remedy) if gates else verdict_lines(experiment)
    closer = regressed_in_detail(registry, comparison) if comparison and not as_json else []
    if as_json:
        fields: dict[str, object] = {**public(experiment)}
        if verdict and gates:
            passed = verdict["result"] == "pass"
            fields |= {"comparison": comparison, "gates": verdict["gates"], "passed": passed}
        if slices:
            fields["breakdown"] = _breakdown(registry, experiment, by)
        answer_json(fields, stdout)
    elif markdown:
        why_none = [" ".join(click.unstyle(" ".join(closing)).split())]
        tables = [experiment_table(experiment), metrics_table([experiment])]
        tables += threshold_table(verdict), confirmation_table(verdict)
        tables += comparison_tables(comparison, closer) if comparison else ()
        answer(markdown_lines(experiment["name"], verdict, tables, remedy, why_none), stdout)
        answer(explanation_markdown(experiment, fetch_diff(registry, experiment)), stdout)
    else:
        failed = bool(summary_of(experiment)["errors"])
        count = _FAILURES_SHOWN if failed else _RESULTS_SAMPLED
        sample = list(islice(registry.results(experiment_id, failed=failed, page_size=count), count))
        answer(report_lines(experiment, sample, _breakdown(registry, experiment, by), slices=slices), stdout)
        cause = list(explanation_lines(experiment, fetch_diff(registry, experiment)))
        if gates:
            compared = [*(comparison_lines(comparison, closer) if comparison else ())]
            compared += [*table_lines([confirmation_table(verdict)]), *cause]
            answer(
                [*([""] if warnings else []), *warnings, *compared, *verdict_ending(verdict, remedy)], stdout
            )
        else:
            answer([*warnings, *cause], stdout)
    if explain and (as_json or markdown) and (warnings or exit_for_verdict(verdict) != Exit.PASSED):
        tell("\n".join([*warnings, *closing]))
    return exit_for_verdict(verdict)


def regressed_in_detail(registry: "Registry", comparison: Comparison) -> list[CaseComparison]:
    baseline, candidate = (comparison[side]["experiment_id"] for side in ROLES)
    worst = comparison["cases"]["regressed"]["items"][:_CASES_IN_DETAIL]
    return [fetch_case(registry, baseline, candidate, case["case_id"]) for case in worst]


def _breakdown(registry: "Registry", experiment: Experiment, by: str | None) -> Breakdown:
    """Fetch the breakdown. A key that gives no slice is refused, since it is most likely misspelt."""
    found = fetch_breakdown(registry, experiment["experiment_id"], by)
    if by is None or found["slices"] or not experiment["progress"]["done"]:
        return found
    if found["unsliced"]:
        raise InputError(f"--by cannot slice by {quote(by)}, whose values are objects or long text.")
    whole = fetch_breakdown(registry, experiment["experiment_id"])
    keys = ", ".join(map(quote, whole["slices"] | whole["unsliced"]))
    choices = f"The keys are {keys}." if keys else "Give the cases `tags` or `metadata` to slice by."
    raise InputError(f"No case with a result has {quote(by)}, so --by has nothing to show. {choices}")
