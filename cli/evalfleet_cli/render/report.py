"""An experiment in the terminal: the report of `run`, `resume` and `show`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from evalfleet_cli.render.blocks import guard_lines
from evalfleet_cli.render.text import command, facts, interval, paint, paragraphs, table, titled
from evalfleet_cli.render.verdict import metrics_table, table_lines
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.analysis.usage import usage_by_caller
from evalfleet_core.base.figures import cost, count, duration, preview, safe, score, usd
from evalfleet_core.gates.thresholds import error_gate
from evalfleet_core.model.breakdown import Breakdown, Errors, Flaky, Slice
from evalfleet_core.model.experiments import Experiment, Failure
from evalfleet_core.model.results import Result
from evalfleet_core.model.scale import Scale
from evalfleet_core.model.summary import Estimate, Percentiles, ScoreStats, Summary
from evalfleet_core.wording import (
    basis,
    case_name,
    cases_fact,
    derivation,
    direction,
    exclusions_to_tell,
    resume_arguments,
    usage_facts,
)

_CASES_NAMED = 20
_ROWS_SHOWN = 5
_EXAMPLES_SHOWN = 3


def report_lines(
    experiment: Experiment,
    sample: Sequence[Result],
    breakdown: Breakdown | None = None,
    *,
    slices: bool = False,
) -> list[str]:
    """Return the report. `sample` is the first few failures, or the first few results if there are none."""
    summary = summary_of(experiment)
    trials = experiment["plan"]["trials"] if experiment["plan"] else 1
    errors, verdict = summary["errors"], experiment["verdict"]
    failures = _failures(sample, errors, trials)
    if breakdown and errors > len(sample):
        failures = _error_groups(breakdown["errors"])
    return paragraphs(
        heading(experiment),
        _scores(summary["stats"], trials, verdict.get("first_try") if verdict else None),
        list(table_lines([metrics_table([experiment])]))[1:],
        *(_slices(breakdown) if breakdown and slices else []),
        _facts(summary, experiment["config"], cases_fact(experiment["plan"])),
        _models(summary),
        _percentiles(summary),
        [] if _told_by_verdict(experiment, sample) else failures,
        guard_lines(summary.get("guard")),
        [paint(notice, "warning") for notice in exclusions_to_tell(experiment)],
        _flaky(breakdown["flaky"]) if breakdown else [],
        _look_closer(experiment, sample, summary["stats"]),
        verdict_lines(experiment),
    )


def verdict_lines(experiment: Experiment) -> list[str]:
    """Say why the command exits as it does, and what to do about it."""
    if failure := experiment["failure"]:
        return _no_verdict(failure)
    if experiment["status"] != "completed":
        unfinished, resume = paint("Not finished", "warning"), f"  {command(*resume_arguments(experiment))}"
        if experiment["driver"] == "outside":
            return [f"{unfinished} by its outside harness, so these figures may change."]
        if reason := experiment["paused"]:
            return [f"{paint('Paused:', 'warning')} {safe(reason).rstrip('.')}. To go on:", resume]
        return [f"{unfinished}, so these figures may change. If it has stopped:", resume]
    gate, verdict = error_gate(experiment), experiment["verdict"]
    if not gate.errors:
        clean = verdict is None or verdict["result"] == "pass"
        return [f"{paint('Completed', 'good') if clean else 'Completed'} with no errors."]
    opening = (
        paint("Gate failed", "bad")
        if verdict and "errors" in verdict["failed"]
        else paint("Completed", "good")
    )
    return [f"{opening} with {gate.describe()}."]


def status_word(experiment: Experiment) -> str:
    if experiment["status"] == "running":
        return paint("paused" if experiment["paused"] else "running", "warning")
    # Green is kept for a verdict. A run that has completed may yet have failed its gates.
    return "completed" if experiment["status"] == "completed" else paint(safe(experiment["status"]), "bad")


def incomplete_note(experiment: Experiment) -> str:
    return f"This experiment has no verdict: {status_word(experiment)}, {_extent(experiment)}."


def _extent(experiment: Experiment) -> str:
    done, total = experiment["progress"]["done"], experiment["progress"]["total"]
    return count(total, "trial") if done == total else f"{done:,} of {count(total, 'trial')}"


def heading(experiment: Experiment) -> list[str]:
    extent = _extent(experiment)
    if finished_at := experiment["finished_at"]:
        extent += f" in {duration(finished_at - experiment['started_at'])}"
    if "stopped_early" in summary_of(experiment):
        extent += ", stopped early"
    if experiment["plan"] and (source := experiment["plan"].get("source")):
        extent += f", a {derivation(source)} of {safe(source['experiment_id'])}"
        if changed := source.get("changed_expected"):
            extent += f" with {count(changed, 'changed expected value')}"
    if experiment["plan"] and (reused := experiment["plan"].get("reuse")):
        extent += f", with replies reused from {safe(reused)}"
    return [
        f"{paint(safe(experiment['name']), 'strong')}: {status_word(experiment)}, {extent}",
        paint(safe(experiment["experiment_id"]), "quiet"),
    ]


def _scores(
    stats: Mapping[str, ScoreStats], trials: int, first_try: Mapping[str, float | None] | None
) -> list[str]:
    repeats = [f"pass@{trials}", f"pass^{trials}"] if trials > 1 else []
    rows = []
    for name, own in stats.items():
        rates = [score(by_k.get(str(trials))) for by_k in (own["pass_at_k"], own["pass_hat_k"]) if repeats]
        *parts, last = basis(own)
        counted = ", ".join([*parts, paint(last, "bad") if own["scorer_errors"] else last])
        values = [paint(score(own["value"]), "strong"), *([score(first_try.get(name))] if first_try else [])]
        rows.append([safe(name, 60) + direction(own), *values, interval(own), *rates, counted])
    return titled(
        ("Score", "Value", *(["First try"] if first_try else []), "95% interval", *repeats, "Trials"), rows
    )


def _slices(breakdown: Breakdown) -> list[list[str]]:
    notes = [f"Left out of {safe(key, 60)}: {reason}." for key, reason in breakdown["unsliced"].items()]
    return [*(_slice_table(key, slices) for key, slices in breakdown["slices"].items()), notes]


def _slice_table(key: str, slices: Sequence[Slice]) -> list[str]:
    names = list(slices[0]["scores"])
    rows = [
        [safe(own["value"], 60), f"{own['cases']:,}", *(_estimate(own["scores"][name]) for name in names)]
        for own in slices
    ]
    return titled([f"By {safe(key, 60)}", "Cases", *(safe(name, 60) for name in names)], rows, right=[1])


def _estimate(estimate: Estimate) -> str:
    value = paint(score(estimate["value"]), "strong")
    return f"{value} ({interval(estimate)})" if estimate["ci95"] else value


def _facts(summary: Summary, config: Mapping[str, Any], cases: str) -> list[str]:
    outcomes = sorted(summary["outcomes"].items(), key=lambda item: (item[0] != "ok", -item[1]))
    parts = {
        "Cases": [cases] if cases else [],
        "Outcomes": [
            paint(f"{number:,} {safe(outcome)}", "good" if outcome == "ok" else "bad")
            for outcome, number in outcomes
            if number
        ],
        **usage_facts(summary),
        "Config": [f"{safe(key, 40)}={preview(value, 60)}" for key, value in config.items()],
    }
    return facts({label: ", ".join(own) for label, own in parts.items()})


def _models(summary: Summary) -> list[str]:
    rows = []
    for caller, usage in usage_by_caller(summary).items():
        for name, own in usage.get("models", {}).items():
            counts = own["llm_calls"], own["input_tokens"], own["cached_tokens"], own["output_tokens"]
            rows.append([safe(name, 60), safe(caller, 40), *map("{:,}".format, counts), cost(own)])
    return titled(
        ("Model", "Called by", "Calls", "Input", "Cached", "Output", "Cost"), rows, right=range(2, 7)
    )


def _percentiles(summary: Summary) -> list[str]:
    spreads = summary["percentiles"]
    forms: list[tuple[str, Percentiles | None, Callable[[float], str]]] = [
        ("Latency", spreads["duration_s"], duration),
        ("Tokens", spreads["tokens"], "{:,}".format),
        ("Cost", spreads["cost_usd"], usd),
    ]
    rows = [[label, *map(show, (own["p50"], own["p90"], own["p99"]))] for label, own, show in forms if own]
    return titled(("Per trial", "p50", "p90", "p99"), rows, right=range(1, 4))


def _error_groups(errors: Errors) -> list[str]:
    groups, others = errors["groups"], errors["others"]
    rows = []
    for group in groups[:_ROWS_SHOWN]:
        error = group["error"] if group["scorer"] is None else f"{group['scorer']}: {group['error']}"
        kind = "scorer error" if group["scorer"] is not None else safe(group["kind"])
        examples = ", ".join(safe(case_name(case), 60) for case in group["examples"][:_EXAMPLES_SHOWN])
        more = ", …" if len(group["examples"]) > _EXAMPLES_SHOWN else ""
        rows.append([f"{group['trials']:,}", paint(kind, "bad"), safe(error, 400)])
        rows.append(["", "", paint(f"in {examples}{more}", "quiet")])
    lines = [paint("Errors by cause", "quiet"), *table(rows, right=[0], indent="  ")]
    if others := others + sum(group["trials"] for group in groups[_ROWS_SHOWN:]):
        lines.append(f"  and {others:,} more, of other causes")
    return lines


def _flaky(flaky: Flaky) -> list[str]:
    if not flaky["cases"]:
        return []
    rows = []
    for case in flaky["cases"][:_ROWS_SHOWN]:
        passes = (
            f"{safe(name, 60)} {own['passed']} of {own['trials']}" for name, own in case["scores"].items()
        )
        rows.append([safe(case_name(case), 60), ", ".join(passes)])
    title = count(flaky["count"], "flaky case")
    if flaky["count"] > len(rows):
        title = f"First {len(rows)} of {title}"
    return [paint(f"{title}, with the trials that passed", "quiet"), *table(rows, indent="  ")]


def _told_by_verdict(experiment: Experiment, sample: Sequence[Result]) -> bool:
    """Say whether the failure's reason already quotes the sample's error, as an early abort's does."""
    failure = experiment["failure"]
    if not (failure and sample and (error := sample[0]["error"])):
        return False
    return error in failure["reason"] and all(result["case_id"] in failure["case_ids"] for result in sample)


def _failures(sample: Sequence[Result], errors: int, trials: int) -> list[str]:
    if not (errors and sample):
        return []
    rows = [
        [
            safe(case_name(result), 60),
            f"trial {result['trial']}" if trials > 1 else "",
            paint(kind, "bad"),
            cause,
        ]
        for result in sample
        for kind, cause in _causes(result)
    ]
    title = "Failures" if errors <= len(sample) else f"First {len(sample)} of {errors:,} failures"
    return [paint(title, "quiet"), *table(rows, indent="  ")]


def _causes(result: Result) -> Iterator[tuple[str, str]]:
    if result["outcome"] != "ok":
        yield safe(result["outcome"]), safe(result["error"] or "", 400)
    for scorer, error in result["scorer_errors"].items():
        yield "scorer error", safe(f"{scorer}: {error}", 400)


def _look_closer(
    experiment: Experiment, sample: Sequence[Result], stats: Mapping[str, ScoreStats]
) -> list[str]:
    if not sample:
        return []
    worst = max(sample, key=lambda result: _shortfall(result, stats))
    trial = ["--trial", str(worst["trial"])] if worst["trial"] else []
    case_id = case_name(worst)
    which = [*trial, "--", case_id] if case_id.startswith("-") else [case_id, *trial]
    experiment_id, plan = experiment["experiment_id"], experiment["plan"]
    can_replay = plan and plan.get("recorded") and plan["code"]
    return [
        paint("Look closer", "quiet"),
        f"  {command('trace', experiment_id, *which)}",
        *([f"  {command('replay', experiment_id, *which)}"] if can_replay else []),
        f"  {command('export', experiment_id)}",
    ]


def _shortfall(result: Result, stats: Mapping[str, ScoreStats]) -> float:
    """Return how far a result's worst score is below that score's headline. An error is further than any."""
    if result["outcome"] != "ok" or result["scorer_errors"]:
        return math.inf
    gaps = [
        (scale := Scale.of(own)).sign * (own["value"] - value) / scale.unit
        for name, own in stats.items()
        if (value := result["scores"].get(name)) is not None and own["value"] is not None
    ]
    return max(gaps, default=0)


def _no_verdict(failure: Failure) -> list[str]:
    lines = [f"{paint('Failed, so there is no verdict:', 'bad')} {safe(failure['reason'], multiline=True)}"]
    if case_ids := failure["case_ids"]:
        named = ", ".join(safe(case_id) for case_id in case_ids[:_CASES_NAMED])
        more = len(case_ids) - _CASES_NAMED
        lines.append(f"Cases: {named}" + (f" and {more:,} more, which --json lists" if more > 0 else ""))
    return lines
