"""Printing a suite with its verdict and its leaderboard, as `run`, `resume` and `show` do, and exporting it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

from evalfleet_cli.output import Exit, answer, answer_json, exit_for_verdict, tell
from evalfleet_cli.render.fresh import explanation_lines, explanation_markdown
from evalfleet_cli.render.suite import suite_closing_lines, suite_lines, suite_markdown_lines
from evalfleet_cli.render.verdict import warning_lines
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.comparisons import fetch_leaderboard
from evalfleet_core.client.explaining import fetch_diff
from evalfleet_core.exports import FORMATS, Format, csv_text
from evalfleet_core.exports.members import Member
from evalfleet_core.suites.model import Suite, public_suite

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


def print_suite_report(
    registry: "Registry",
    suite: Suite,
    as_json: bool,
    markdown: bool,
    stdout: TextIO | None = None,
    *,
    explain: bool = False,
) -> Exit:
    """Print the report of a suite that was fetched with its summaries, and return its exit code.

    With `explain`, JSON and Markdown are followed on standard error by why the verdict is not a plain pass.
    """
    if as_json:
        answer_json(_document(registry, suite), stdout)
    else:
        rows = fetch_leaderboard(registry, suite["suite_id"])
        answer((suite_markdown_lines if markdown else suite_lines)(suite, rows), stdout)
        for one in suite["experiments"]:
            answer(
                (explanation_markdown if markdown else explanation_lines)(one, fetch_diff(registry, one)),
                stdout,
            )
    code, warnings = exit_for_suite(suite), warning_lines(suite["verdict"])
    if explain and (as_json or markdown) and (warnings or code != Exit.PASSED):
        tell("\n".join([*warnings, *suite_closing_lines(suite)]))
    return code


def exit_for_suite(suite: Suite) -> Exit:
    """Return the highest of the exit codes, so that an experiment without a verdict is never hidden."""
    return max(exit_for_verdict(judged["verdict"]) for judged in (suite, *suite["experiments"]))


def suite_export(registry: "Registry", suite: Suite, chosen: Format, *, leaderboard: bool) -> Iterator[str]:
    """Return the text of the file: the results of all the experiments, or else the leaderboard."""
    if leaderboard and chosen is not FORMATS["csv"]:
        raise InputError(
            "--leaderboard writes CSV. `show --json` and `show --markdown` have it in those forms."
        )
    if unfinished := sum(one["status"] != "completed" for one in suite["experiments"]):
        tell(f"Of this suite's {len(suite['experiments']):,} experiments, {unfinished:,} did not complete.")
    if leaderboard:
        return csv_text.write_leaderboard(fetch_leaderboard(registry, suite["suite_id"]))
    head = _document(registry, suite) if chosen is FORMATS["json"] else public_suite(suite)
    members = [Member(one, registry.results(one["experiment_id"])) for one in suite["experiments"]]
    return chosen.write_suite(head, members)


def _document(registry: "Registry", suite: Suite) -> dict[str, Any]:
    return {**public_suite(suite), "leaderboard": fetch_leaderboard(registry, suite["suite_id"])}
