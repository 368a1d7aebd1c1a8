"""The flags that set gates, and reporting an experiment against those that it pinned."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, TextIO

import click

from evalfleet_cli import breakdown
from evalfleet_cli.commands import options
from evalfleet_cli.exits import Exit, exit_for_experiment
from evalfleet_cli.output import answer, tell
from evalfleet_cli.render.gates import closing_lines, limit_reasons, limits_table, table_lines
from evalfleet_cli.render.report import report_lines, verdict_lines
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.inert import document
from evalfleet_core.client import comparisons
from evalfleet_core.gates.thresholds import check_thresholds, error_gate, require_scores
from evalfleet_core.model.public import public

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry
    from evalfleet_core.model.experiments import Experiment, Gates

NO_PREVIOUS = "This eval had no completed run to be the baseline, so nothing was compared."
_CASES_IN_DETAIL = 2
_FAILURES_SHOWN = 5
_RESULTS_SAMPLED = 20


def _amount(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1e15:
        raise InputError(f"{param.opts[0]} must be a number from 0 to 1e15, not {value:g}.")
    return value


def _min_scores(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float]:
    floors: dict[str, float] = {}
    for pair in pairs:
        options.valid_text(ctx, param, pair)
        name, _, text = pair.rpartition("=")
        try:
            floor = float(text)
        except ValueError:
            floor = math.nan
        if not (name and math.isfinite(floor)):
            raise InputError(f"--min-score takes NAME=VALUE, such as exact_match=0.9, not {pair!r}.")
        floors[name] = max(floor, floors.get(name, floor))
    return floors


def _limit(flag: str, key: str, metavar: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, key, type=float, callback=_amount, metavar=metavar, help=help)


_FLAGS = {
    "tolerance": _limit(
        "--tolerance", "tolerance", "X", "Accept a drop in a score of up to X.  [default: 0]"
    ),
    "per_case": click.option(
        "--per-case", is_flag=True, default=None, help="Also fail if any one case fell by more than that."
    ),
    "min_scores": click.option(
        "--min-score",
        "min_scores",
        multiple=True,
        callback=_min_scores,
        metavar="NAME=VALUE",
        help="Exit 1 if this score's value is lower. Repeatable.",
    ),
    "max_total_cost_usd": _limit(
        "--max-total-cost", "max_total_cost_usd", "USD", "Exit 1 if the total cost is higher, or unknown."
    ),
    "max_p90_latency_s": _limit(
        "--max-p90-latency", "max_p90_latency_s", "SECONDS", "Exit 1 if the trials' p90 latency is higher."
    ),
}


def gates(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags, and pass those that were given as `gates`."""

    @functools.wraps(command)
    def gathered(*args: Any, **kwargs: Any) -> None:
        given = {key: kwargs.pop(key) for key in _FLAGS}
        command(*args, gates={k: v for k, v in given.items() if v is not None and v != {}}, **kwargs)

    return functools.reduce(lambda wrapped, flag: flag(wrapped), reversed(_FLAGS.values()), gathered)


def regressed_in_detail(registry: Registry, comparison: dict[str, Any]) -> list[dict[str, Any]]:
    baseline, candidate = (comparison[side]["experiment_id"] for side in ("baseline", "candidate"))
    worst = comparison["cases"]["regressed"]["items"][:_CASES_IN_DETAIL]
    return [comparisons.fetch_case(registry, baseline, candidate, case["case_id"]) for case in worst]


class Judgement:
    """An experiment against every gate in its plan. One that is not completed meets none."""

    def __init__(self, registry: Registry, experiment: Experiment) -> None:
        self._registry, self._experiment = registry, experiment
        plan, summary = experiment["plan"], experiment["summary"] or {}
        self.code = exit_for_experiment(experiment)
        self._gates: Gates = plan.get("gates", {}) if plan and self.code != Exit.NO_VERDICT else {}
        self._limits = check_thresholds(summary, self._gates)
        self._comparison: dict[str, Any] | None = None
        self._reasons: list[str] = []
        self._warnings: list[str] = []
        if baseline := self._gates.get("baseline"):
            tolerance, per_case = self._gates.get("tolerance", 0), self._gates.get("per_case", False)
            self._comparison = comparisons.fetch_comparison(
                registry,
                baseline,
                experiment["experiment_id"],
                tolerance,
                per_case,
                error_gate(experiment).max_errors,
            )
            self._reasons += self._comparison["reasons"]
            self._warnings += self._comparison["warnings"]
        else:
            if "baseline" in self._gates:
                self._warnings.append(NO_PREVIOUS)
            if self.code != Exit.PASSED:
                self._reasons.append(" ".join(click.unstyle(" ".join(verdict_lines(experiment))).split()))
        scores = summary.get("stats", {})
        self._reasons += limit_reasons([limit for limit in self._limits if limit["score"] in (None, *scores)])
        if self._reasons and self.code == Exit.PASSED:
            self.code = Exit.GATE_FAILED
        try:
            require_scores(self._gates.get("min_scores", ()), scores)
        except InputError as error:
            self._reasons.append(str(error))
            self.code = Exit.BAD_INPUT
        self._passed = None if self.code == Exit.NO_VERDICT else self.code == Exit.PASSED

    def print(
        self,
        as_json: bool,
        markdown: bool,
        stdout: TextIO | None = None,
        *,
        by: str | None = None,
        slices: bool = False,
    ) -> None:
        if markdown:
            answer(self._markdown(), stdout)
        elif as_json:
            fields = public(self._experiment)
            if self._gates:
                fields |= {"comparison": self._comparison, "gates": self._limits, "passed": self._passed}
            if slices:
                fields["breakdown"] = breakdown.fetch(self._registry, self._experiment, by)
            answer([document(fields)], stdout, is_json=True)
        else:
            answer(self._report(by, slices), stdout)
            if self._gates:
                answer(self._terminal(), stdout)

    def closing(self) -> list[str]:
        """Why the command exits as it does."""
        if not self._gates:
            return verdict_lines(self._experiment)
        return closing_lines(self._passed, self._reasons, self._warnings)

    def _report(self, by: str | None, slices: bool) -> Iterator[str]:
        registry, experiment = self._registry, self._experiment
        failed = bool((experiment["summary"] or {}).get("errors"))
        count = _FAILURES_SHOWN if failed else _RESULTS_SAMPLED
        sample = islice(registry.results(experiment["experiment_id"], failed=failed, page_size=count), count)
        return report_lines(
            experiment, list(sample), breakdown.fetch(registry, experiment, by), slices=slices
        )

    def _terminal(self) -> list[str]:
        from evalfleet_cli.render.comparison import comparison_lines

        found = self._comparison
        compared = comparison_lines(found, regressed_in_detail(self._registry, found)) if found else ()
        return [*compared, *table_lines([limits_table(self._limits)]), "", *self.closing()]

    def _markdown(self) -> list[str]:
        from evalfleet_cli.render.comparison import comparison_tables
        from evalfleet_cli.render.markdown import experiment_table, markdown_lines

        tables = [experiment_table(self._experiment), limits_table(self._limits)]
        if found := self._comparison:
            tables += comparison_tables(found, regressed_in_detail(self._registry, found))
        name = self._experiment["name"]
        return list(markdown_lines(name, self._passed, self._reasons, self._warnings, tables))

    def explain(self) -> None:
        """For when standard output went to a file or a program."""
        if self.code != Exit.PASSED or self._warnings:
            tell("\n".join(self.closing()))
