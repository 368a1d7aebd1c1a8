"""How an experiment, a comparison and the fleet are put into words, in the terminal and the viewer alike."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evalfleet_core.analysis.usage import usage_by_caller
from evalfleet_core.base.figures import cost, count, duration, duration_or_unknown, safe, usd, usd_or_unknown
from evalfleet_core.gates.regression import MIN_PAIRS
from evalfleet_core.model.blocks import Block
from evalfleet_core.model.breakdown import ErrorGroup, Errors
from evalfleet_core.model.comparison import ROLES, Role, ScoreDecision, Side
from evalfleet_core.model.exclusions import Exclusion
from evalfleet_core.model.experiments import Experiment, Plan, ProviderWait, Source, Stall
from evalfleet_core.model.packages import PackagesUsed
from evalfleet_core.model.results import CaseName, ProviderFigures
from evalfleet_core.model.scale import Scale, ScaleKeys
from evalfleet_core.model.selection import trouble_in
from evalfleet_core.model.status import ExperimentStatus, FleetStatus
from evalfleet_core.model.summary import ScoreStats, Summary, TaskMetric
from evalfleet_core.model.verdict import Verdict

_NOUNS = {
    "tool_calls": "tool call",
    "llm_calls": "model call",
    "input_tokens": "input token",
    "output_tokens": "output token",
}
PARTINGS = {
    "tool": "another tool is called",
    "arguments": "the arguments differ",
    "missing": "the candidate stops calling tools",
    "extra": "the candidate goes on calling tools",
    "result": "the same call is answered differently",
}
UNPAIRED = {"missing": "Only in the baseline", "added": "Only in the candidate", "changed": "Other content"}
CALLS_CUT = "The calls were too large to store whole, and are compared as stored."

_PACKAGES_SHOWN = 3
_REASONS_SHOWN = 5
_WORKERS_NAMED = 3
_TESTS = {"mcnemar": "exact McNemar", "paired_t": "paired t", "sign": "sign"}


# An experiment


def case_name(case: CaseName) -> str:
    """Return the id by which people know a case: for a dataset's record, the one in the pushed file."""
    return case.get("case_alias") or case["case_id"]


def derivation(source: Source) -> str:
    """Name what an experiment is of its source, such as `retry`."""
    return "continuation" if source["command"] == "resume" else source["command"]


def cases_fact(plan: Plan | None) -> str:
    """Say where a run's cases came from and how they were selected, unless they are all of its `data`."""
    if plan is None:
        return ""
    dataset, selection = plan.get("dataset"), plan.get("selection", {})
    parts = [f"dataset {safe(dataset['name'])} at revision {dataset['revision']}"] if dataset else []
    if tags := selection.get("tags"):
        parts.append(f"tagged {safe(' or '.join(tags), 100)}")
    if case_ids := selection.get("case_ids"):
        parts.append(f"only {safe(', '.join(case_ids), 100)}")
    if trouble := trouble_in(selection):
        parts.append(f"{trouble} in {safe(' or '.join(selection[trouble]), 200)}")
    if sample := selection.get("sample"):
        parts.append(f"a sample of {sample:,} with seed {selection.get('seed', 0)}")
    if limit := selection.get("limit"):
        parts.append(f"the first {limit:,}")
    return "; ".join(parts)


def metric_name(metric: TaskMetric) -> str:
    return f"{metric['name']} ({metric['reducer']})" if metric["reducer"] else metric["name"]


def direction(keys: ScaleKeys) -> str:
    """Return what follows a score's name where its direction is not the usual one."""
    return " (lower is better)" if keys.get("better") == "lower" else ""


def basis(stats: ScoreStats) -> list[str]:
    """Say how one score counted the trials. Scorer errors, if there were any, come last."""
    parts = [f"{stats['scored']:,} scored"]
    if stats["failed"]:
        worst = Scale.of(stats).worst
        parts.append(
            f"{stats['failed']:,} failed ({'left out' if worst is None else f'counted as {worst:g}'})"
        )
    if stats["skipped"]:
        parts.append(f"{stats['skipped']:,} skipped")
    if stats["lost"]:
        parts.append(f"{stats['lost']:,} lost")
    if stats["scorer_errors"]:
        parts.append(count(stats["scorer_errors"], "scorer error"))
    return parts


def resume_arguments(experiment: Experiment) -> list[str]:
    """Return the arguments of the `evalfleet` command that goes on with the experiment."""
    limit = experiment.get("max_cost_usd")
    reached = limit is not None and experiment["tally"].get("cost_usd", 0) >= limit
    return ["resume", experiment["experiment_id"], *(["--max-cost", "USD"] if reached else [])]


def usage_facts(summary: Summary) -> dict[str, list[str]]:
    """Return the lines for the report's list of facts, by label."""
    cut, failed = summary.get("cut_traces"), summary.get("failed_teardowns")
    retries = {"of the agent": summary.get("retries"), "of scorers": summary.get("scorer_retries")}
    return {
        "Usage": _totals(summary["usage"]),
        "Scorers' usage": _totals(summary.get("scorer_usage", {})),
        **{f"Usage of {name}": _totals(usage) for name, usage in summary.get("role_usage", {}).items()},
        **_reused_and_paid(summary),
        "Superseded": _totals(summary.get("superseded_usage", {})),
        "Provider": provider_facts(summary.get("provider")),
        "Retries": [f"{number:,} {whose}" for whose, number in retries.items() if number is not None],
        "Traces": [f"{cut:,} too long to keep whole, whose middle was dropped"] if cut else [],
        "Tear-downs": [f"{failed:,} failed, as `teardown_error` in the export says"] if failed else [],
        "Packages": _mixed(summary.get("packages", [])),
    }


def _reused_and_paid(summary: Summary) -> dict[str, list[str]]:
    """Part the calls of the agent, the scorers and the roles, if any were reused."""
    usages = [usage for usage in usage_by_caller(summary).values() if usage["llm_calls"]]
    if not (reused := sum(usage.get("reused_calls", 0) for usage in usages)):
        return {}
    paid = sum(usage["llm_calls"] for usage in usages) - reused
    facts = {"Reused": [count(reused, "model call")], "Paid": [count(paid, "model call")]}
    if all(usage["cost_usd"] is not None for usage in usages):
        reused_usd = sum(usage.get("reused_cost_usd", 0) for usage in usages)
        facts["Reused"].append(usd(reused_usd))
        facts["Paid"].append(
            usd(max(0, round(sum(usage["cost_usd"] or 0 for usage in usages) - reused_usd, 9)))
        )
    return facts


def _mixed(used: list[PackagesUsed]) -> list[str]:
    """Say how an experiment's package lists differ, if it has several."""
    if len(used) < 2:
        return []
    parts = []
    for own in used[:_PACKAGES_SHOWN]:
        versions = [
            f"{name} {version}" if version else f"no {name}" for name, version in own["differing"].items()
        ]
        if more := len(versions[_PACKAGES_SHOWN:]):
            versions[_PACKAGES_SHOWN:] = [count(more, "other difference")]
        parts.append(f"{count(own['trials'], 'trial')} with {safe(' and '.join(versions), 200)}")
    if more := len(used) - len(parts):
        parts.append(f"and {count(more, 'other list')}")
    return [f"mixed: {parts[0]}", *parts[1:]]


def provider_facts(figures: ProviderFigures | None) -> list[str]:
    if not (figures and (figures["refused"] or figures["waited_s"])):
        return []
    return [
        f"{count(figures['refused'], 'request')} refused",
        f"{duration(figures['waited_s'])} waited in all",
    ]


def _totals(usage: Mapping[str, Any]) -> list[str]:
    parts = [count(usage[key], noun) for key, noun in _NOUNS.items() if usage.get(key)]
    if usage.get("llm_calls") or usage.get("cost_usd") is not None:
        parts.append(cost(usage, unknown="cost unknown"))
    return parts


# What the guard stopped


def block_origins(blocks: Iterable[Block]) -> list[str]:
    """Say once each in which tool, and at which line, these were stopped."""
    parts = ((one["tool"] and f"in {one['tool']}", one["line"] and f"at {one['line']}") for one in blocks)
    return list(dict.fromkeys(filter(None, (", ".join(filter(None, own)) for own in parts))))


def lines_to_paste(blocks: Sequence[Block]) -> list[tuple[str, str]]:
    """Return each argument of `Eval` with which these would go through, after the words that lead up to it."""
    lines = []
    if stubs := ", ".join(f'{key}: "ok"' for key in _literals(block["stub"] for block in blocks)):
        lead = "To answer with a value or a function of your own, add to the Eval"
        lines.append((lead, f"stubs={{{stubs}}}"))
    if allow := ", ".join(_literals(block["allow"] for block in blocks)):
        lines.append(("To let it happen for real, add to the Eval", f"allow=[{allow}]"))
    return lines


def _literals(entries: Iterable[str | None]) -> list[str]:
    """Return each distinct entry as Python text that is safe to print."""
    return [
        json.dumps(entry, ensure_ascii=not entry.isprintable()) for entry in dict.fromkeys(entries) if entry
    ]


# A comparison


HISTORIES = {"newly_broken": "newly broken", "flaky": "known to be flaky"}


def compared(verdict: Verdict) -> str:
    """Name the verdict's baseline, and say how many cases were compared with it."""
    if verdict["baseline"] is None:
        return ""
    return f"Compared {count(verdict['compared_cases'], 'case')} with the baseline {verdict['baseline']}."


def signed(change: float | None) -> str:
    if change is None:
        return "n/a"
    return f"{change:+.1g}" if 0 < abs(change) < 0.0005 else f"{change:+.3f}"


def rule(row: ScoreDecision) -> str:
    """Name the rule that judged a score which could be compared."""
    if row["rule"] == "small_sample" or row["test"] is None:
        return f"mean alone (fewer than {MIN_PAIRS} pairs)"
    return f"{_TESTS[row['test']]} test" + ", then fresh trials" * (row["rule"] == "fresh_trials")


def detectable_drop(row: ScoreDecision) -> str:
    if row["rule"] == "fresh_trials" and row["pairs"] < MIN_PAIRS:
        return "one broken case"  # The test's own figure would be more than most scales hold.
    return f"{row['detectable_drop']:.3f}" if row["detectable_drop"] else "any"


def costs(before: Side, after: Side) -> Iterator[list[str]]:
    """Yield a row for the cost and for each latency: a label, each side's figure, and the change."""
    for label, old, new, show in (
        ("Cost per trial", before["cost_per_trial_usd"], after["cost_per_trial_usd"], usd_or_unknown),
        ("Latency p50", before["latency_p50_s"], after["latency_p50_s"], duration_or_unknown),
        ("Latency p90", before["latency_p90_s"], after["latency_p90_s"], duration_or_unknown),
    ):
        if old is not None or new is not None:
            yield [label, show(old), show(new), f"{new / old - 1:+.0%}" if old and new is not None else ""]


def causes(errors: dict[Role, Errors]) -> Iterator[tuple[int, int, ErrorGroup]]:
    """Yield each cause of error, the candidate's first, as its trials on each side and its group."""
    before, after = (
        {(group["scorer"], group["cause"]): group for group in errors[side]["groups"]} for side in ROLES
    )
    for key in {**after, **before}:
        old, new = (side[key]["trials"] if key in side else 0 for side in (before, after))
        yield old, new, after.get(key) or before[key]


# The fleet


STALLS = {
    "no_workers": "waiting for workers",
    "no_able_worker": "waiting for a worker that can run it",
    "no_driver": "waiting for an orchestrator",
    "no_broker": "waiting for Redis",
    "no_registry": "waiting for the registry",
    "provider": "waiting for the provider",
}
"""What stands in place of the time left, by the kind of `Stall`."""


def halts(stall: Stall | None) -> bool:
    """Say whether there is a stall that stops the run. A quota only sets its pace."""
    return stall is not None and ("provider" not in stall or stall["provider"]["error"] is not None)


def stall_of(one: ExperimentStatus | None) -> Stall | None:
    """Return what has stalled a running experiment, if anything has. One that is paused has not stalled."""
    return one["stall"] if one and halts(one["stall"]) else None


def waiting_for(stall: Stall) -> str:
    rates = "" if halts(stall) else _rates(stall["provider"])
    return STALLS[stall["kind"]] + (f" ({rates})" if rates else "")


def provider_wait(wait: ProviderWait) -> str:
    whose = f"{wait['model']} at {wait['origin']}" if wait["model"] else wait["origin"]
    if wait["error"] is not None:
        return f"The provider of {whose} is taking no requests ({wait['error']})."
    return f"Requests to {whose} are paced at {_rates(wait) or 'what it takes'}."


def _rates(wait: ProviderWait) -> str:
    per_min = {"requests": wait["requests_per_min"], "tokens": wait["tokens_per_min"]}
    found = [f"{float(f'{rate:.2g}'):,.0f} {unit}" for unit, rate in per_min.items() if rate]
    return f"{' and '.join(found)} a minute" if found else ""


class Lack(NamedTuple):
    """A process that the standing fleet lacks, and the command that starts it."""

    warning: str
    advice: str
    """Follows the warning directly, and leads up to the command."""
    command: str


class Outlook(NamedTuple):
    """When a running experiment will end, in words, and whether anything is running it."""

    words: str
    stalled: bool


def is_awaited(status: FleetStatus) -> bool:
    """Say whether an experiment depends on the standing fleet."""
    return any(one["driver"] == "fleet" and one["paused"] is None for one in status["experiments"])


def lacks(status: FleetStatus) -> list[Lack]:
    """Return what the standing fleet lacks to finish an experiment unattended."""
    found = []
    if not status["orchestrators"]:
        advice = ", so a detached experiment waits. Start one with"
        found.append(Lack("No orchestrator is running", advice, "orchestrator"))
    if not any(worker["standing"] and worker["slots"] for worker in status["workers"]):
        found.append(Lack("No workers are running.", " Start one with", "worker"))
    return found


def stall_notices(status: FleetStatus) -> list[str]:
    """Say once each what stalls the experiments, unless it is a process that `lacks` names."""
    named = {"worker": "no_workers", "orchestrator": "no_driver"}
    said = {named[lack.command] for lack in lacks(status)}
    stalls = ((one["stall"], one["driver"] == "fleet") for one in status["experiments"])
    messages = (
        stall["message"] for stall, on_fleet in stalls if stall and not (on_fleet and stall["kind"] in said)
    )
    return list(dict.fromkeys(messages))


def exclusion_notices(excluded: Sequence[Exclusion], whose: str = "this experiment's") -> list[str]:
    """Return a paragraph for each reason, which names the workers that share it."""
    by_reason: dict[str, list[str]] = {}
    for one in excluded:
        by_reason.setdefault(one["reason"], []).append(safe(one["worker_id"], 80))
    notices = []
    for reason, ids in list(by_reason.items())[:_REASONS_SHOWN]:
        more = f" and {len(ids) - _WORKERS_NAMED:,} more" if len(ids) > _WORKERS_NAMED else ""
        who = (
            f"Worker {ids[0]} is" if len(ids) == 1 else f"Workers {', '.join(ids[:_WORKERS_NAMED])}{more} are"
        )
        notices.append(f"{who} kept from {whose} trials. {safe(reason, multiline=True)}")
    if len(by_reason) > _REASONS_SHOWN:
        notices.append("More workers are kept from them, which --json lists.")
    return notices


def exclusions_to_tell(experiment: Experiment) -> list[str]:
    """Name the excluded workers, apart from those whose reason is why the experiment has stopped."""
    stopped = experiment["failure"]["reason"] if experiment["failure"] else experiment["paused"] or ""
    return exclusion_notices([one for one in experiment["excluded_workers"] if one["reason"] not in stopped])


def outlook(one: ExperimentStatus) -> Outlook:
    if one["paused"] is not None:
        return Outlook(f"paused: {safe(one['paused'], 80)}", True)
    if stall := one["stall"]:
        is_stopped = stall["kind"] == "no_driver" and one["driver"] != "fleet"
        left = f"about {duration(max(left_s, 1))}, " if (left_s := one["time_left_s"]) is not None else ""
        return Outlook("stopped: resume it" if is_stopped else left + waiting_for(stall), halts(stall))
    if one["progress"]["done"] == one["progress"]["total"]:
        return Outlook("verifying traces", False)
    left_s = one["time_left_s"]
    return Outlook("unknown" if left_s is None else f"about {duration(max(left_s, 1))}", False)


def rate(trials_per_s: float) -> str:
    return f"{trials_per_s * 60:,.1f}/min" if 0 < trials_per_s < 1 else f"{trials_per_s:,.1f}/s"
