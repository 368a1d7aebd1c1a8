"""The report that `run`, `resume` and `show` print."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalfleet_cli.render.breakdown import error_lines, flaky_lines, slice_sections
from evalfleet_cli.render.datasets import case_name
from evalfleet_cli.render.text import command, count, duration, paint, preview, safe, score, table
from evalfleet_cli.render.usage import model_lines, percentile_lines
from evalfleet_core.gates.thresholds import error_gate
from evalfleet_core.wording.experiment import basis, cases_fact, resume_arguments, usage_facts

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment, Failure
    from evalfleet_core.model.results import Result

_CASES_NAMED = 20


def report_lines(
    experiment: Experiment,
    sample: Sequence[Result],
    breakdown: Mapping[str, Any] | None = None,
    *,
    slices: bool = False,
) -> Iterator[str]:
    """`sample` is the first few failures, or the first few results if there are none."""
    summary = experiment["summary"] or {}
    trials = experiment["plan"]["trials"] if experiment["plan"] else 1
    errors = summary.get("errors", 0)
    failures = (
        error_lines(breakdown) if breakdown and errors > len(sample) else _failures(sample, errors, trials)
    )
    sections = [
        heading(experiment),
        _scores(summary.get("stats", {}), trials),
        *(slice_sections(breakdown) if breakdown and slices else []),
        _facts(summary, experiment["config"], cases_fact(experiment["plan"])),
        model_lines(summary),
        percentile_lines(summary),
        [] if _told_by_verdict(experiment, sample) else failures,
        flaky_lines(breakdown) if breakdown else [],
        _look_closer(experiment["experiment_id"], sample),
        verdict_lines(experiment),
    ]
    for section in filter(None, sections):
        yield ""
        yield from section


def verdict_lines(experiment: Experiment) -> list[str]:
    """Why the command exits as it does, and what to do about it."""
    if failure := experiment["failure"]:
        return _no_verdict(failure)
    if experiment["status"] != "completed" and experiment["driver"] == "outside":
        return [f"{paint('Not finished', 'warning')} by its client, so these figures may change."]
    if experiment["status"] != "completed":
        resume = f"  {command(*resume_arguments(experiment))}"
        if reason := experiment["paused"]:
            return [f"{paint('Paused:', 'warning')} {safe(reason).rstrip('.')}. To go on:", resume]
        return [
            f"{paint('Not finished', 'warning')}, so these figures may change. If it has stopped:",
            resume,
        ]
    gate = error_gate(experiment)
    if not gate.errors:
        return [f"{paint('Completed', 'good')} with no errors."]
    opening = paint("Completed", "good") if gate.passed else paint("Gate failed", "bad")
    return [f"{opening} with {gate.describe()}."]


def status_word(experiment: Experiment) -> str:
    if experiment["status"] == "running":
        return paint("paused" if experiment["paused"] else "running", "warning")
    return paint(safe(experiment["status"]), "good" if experiment["status"] == "completed" else "bad")


def incomplete_note(experiment: Experiment) -> str:
    return f"This experiment has no verdict: {status_word(experiment)}, {_extent(experiment)}."


def _extent(experiment: Experiment) -> str:
    done, total = experiment["progress"]["done"], experiment["progress"]["total"]
    return count(total, "trial") if done == total else f"{done:,} of {count(total, 'trial')}"


def heading(experiment: Experiment) -> list[str]:
    extent = _extent(experiment)
    if finished_at := experiment["finished_at"]:
        extent += f" in {duration(finished_at - experiment['started_at'])}"
    if experiment["plan"] and (source := experiment["plan"].get("source")):
        extent += f", a {source['command']} of {safe(source['experiment_id'])}"
    return [
        f"{paint(safe(experiment['name']), 'strong')}: {status_word(experiment)}, {extent}",
        paint(safe(experiment["experiment_id"]), "quiet"),
    ]


def _scores(stats: Mapping[str, Mapping[str, Any]], trials: int) -> list[str]:
    repeats = {f"pass@{trials}": "pass_at_k", f"pass^{trials}": "pass_hat_k"} if trials > 1 else {}
    rows = [[paint(title, "quiet") for title in ("Score", "Value", "95% interval", *repeats, "Trials")]]
    for name, figures in stats.items():
        rows.append(
            [
                safe(name, 60),
                paint(score(figures["value"]), "strong"),
                " to ".join(map(score, figures["ci95"] or ())),
                *(score((figures[key] or {}).get(str(trials))) for key in repeats.values()),
                _basis(figures),
            ]
        )
    return list(table(rows)) if stats else []


def _basis(figures: Mapping[str, Any]) -> str:
    *parts, last = basis(figures)
    return ", ".join([*parts, paint(last, "bad") if figures["scorer_errors"] else last])


def _facts(summary: Mapping[str, Any], config: Mapping[str, Any], cases: str) -> list[str]:
    outcomes = sorted(summary.get("outcomes", {}).items(), key=lambda item: (item[0] != "ok", -item[1]))
    facts = {
        "Cases": [cases] if cases else [],
        "Outcomes": [
            paint(f"{number:,} {safe(outcome)}", "good" if outcome == "ok" else "bad")
            for outcome, number in outcomes
            if number
        ],
        **usage_facts(summary),
        "Config": [f"{safe(key, 40)}={preview(value, 60)}" for key, value in config.items()],
    }
    return list(table([[paint(label, "quiet"), ", ".join(parts)] for label, parts in facts.items() if parts]))


def _told_by_verdict(experiment: Experiment, sample: Sequence[Result]) -> bool:
    """An early abort's reason gives the error that the first trials share."""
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


def _look_closer(experiment_id: str, sample: Sequence[Result]) -> list[str]:
    if not sample:
        return []
    worst = min(sample, key=_lowest_score)
    trial = ["--trial", str(worst["trial"])] if worst["trial"] else []
    case_id = case_name(worst)
    which = [*trial, "--", case_id] if case_id.startswith("-") else [case_id, *trial]
    return [
        paint("Look closer", "quiet"),
        f"  {command('trace', experiment_id, *which)}",
        f"  {command('export', experiment_id)}",
    ]


def _lowest_score(result: Result) -> float:
    if result["outcome"] != "ok" or result["scorer_errors"]:
        return -1
    return min((value for value in result["scores"].values() if value is not None), default=1)


def _no_verdict(failure: Failure) -> list[str]:
    lines = [f"{paint('Failed, so there is no verdict:', 'bad')} {safe(failure['reason'], multiline=True)}"]
    if case_ids := failure["case_ids"]:
        named = ", ".join(safe(case_id) for case_id in case_ids[:_CASES_NAMED])
        more = len(case_ids) - _CASES_NAMED
        lines.append(f"Cases: {named}" + (f" and {more:,} more, which --json lists" if more > 0 else ""))
    return lines
