"""`explain`: why an experiment's cases regressed."""

import sys
from contextlib import closing
from typing import Any

import click

from evalfleet_cli.commands import options
from evalfleet_cli.output import answer, answer_json, is_terminal, reserve_stdout
from evalfleet_cli.progress import ProgressWatcher
from evalfleet_cli.render.fresh import explanation_lines, explanation_markdown
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.client import suites
from evalfleet_core.client.explaining import fetch_diff


@click.command()
@options.experiment_or_suite
@options.number("--concurrency", help="Run at most N trials at once.")
@options.max_cost(help="Spend at most this many US dollars on each experiment's fresh trials.")
@options.markdown
@options.as_json
def explain(
    reference: str, concurrency: int | None, max_cost: float | None, markdown: bool, as_json: bool
) -> None:
    """Find the cause of a regression, on fresh trials.

    A few regressed cases run again on the baseline's pinned code, on the experiment's, and on mixtures of the two.
    The cause is code, config, outside, noise or unknown. It is stored, and `evalfleet show` gives it too.
    """
    with importing():
        from evalfleet_orchestrator import explain as explaining
        from evalfleet_orchestrator import runs
        from evalfleet_orchestrator.drive.connection import connect
        from evalfleet_orchestrator.drive.drivers import open_driver

    options.one_format(as_json, markdown)
    stdout, settings = reserve_stdout(), Settings.from_env()
    runs.check_fleet(settings, detach=False)
    watcher = ProgressWatcher(False, is_terminal(sys.stderr))
    with closing(watcher), connect(settings, create=False) as registry:
        if suite := suites.named(registry, reference, summary=False):
            if not (asked := list(filter(explaining.has_regressed, suite["experiments"]))):
                raise InputError(f"No experiment of {suite['suite_id']} has regressed from its baseline.")
        else:
            asked = [registry.experiment(reference, summary=False)]
        with open_driver(
            settings, registry, concurrency or asked[0]["concurrency"], False, watcher
        ) as driver:
            driver.identity["max_cost_usd"] = max_cost
            explained = [explaining.explain(registry, one, driver, watcher) for one in asked]
        diffs = [(one, fetch_diff(registry, one)) for one in explained]
    if as_json:
        each: list[dict[str, Any]] = [
            {"experiment_id": one["experiment_id"], **(one["explanation"] or {}), "diff": "\n".join(diff)}
            for one, diff in diffs
        ]
        answer_json({"suite_id": suite["suite_id"], "experiments": each} if suite else each[0], stdout)
    else:
        render = explanation_markdown if markdown else explanation_lines
        answer([line for one, diff in diffs for line in render(one, diff)][1:], stdout)
