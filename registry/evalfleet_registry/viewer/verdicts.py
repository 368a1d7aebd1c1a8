"""How a stored verdict is shown on every page, and the labels that mark a run."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from evalfleet_core import wording
from evalfleet_core.gates.thresholds import flag_of, score_bounds
from evalfleet_core.gates.verdict import pinned_gates
from evalfleet_core.model.experiments import Experiment, Gates, Plan, PublicExperiment
from evalfleet_core.model.verdict import VerdictResult

State = Literal["passed", "gate_failed", "no_verdict", "running", "paused", "stalled"]
"""The command exits 0 for `passed`, 1 or 2 for `gate_failed`, and 3 for the rest."""

_WORDS: dict[VerdictResult, str] = {"pass": "passed", "regression": "regression", "error": "gate failed"}
_SOURCES = {"retry": "retried", "rescore": "rescored", "resume": "continued"}


class Shown(NamedTuple):
    """A verdict, or why there is none, as a badge has it."""

    state: State
    word: str
    tone: Literal["good", "bad", "warning", "busy"]
    accepted: bool = False


class Label(NamedTuple):
    """A word that sets a run apart from a whole, fresh one, and the sentence behind it."""

    word: str
    why: str


def of_result(result: VerdictResult) -> Shown:
    if result == "pass":
        return Shown("passed", _WORDS[result], "good")
    return Shown("gate_failed", _WORDS[result], "bad")


def shown(run: Mapping[str, Any], stalled: bool = False) -> Shown:
    """Return the verdict of an experiment or a suite. One that the first release stored must be `settled` first.

    It reads `status` and `verdict`, and a suite's `experiments` or else `paused` and `accepted_at`.
    """
    members = run.get("experiments", [run])
    if run["status"] == "running":
        if all(one["paused"] is not None for one in members if one["status"] == "running"):
            return Shown("paused", "paused", "warning")
        return Shown("stalled", "stalled", "warning") if stalled else Shown("running", "running", "busy")
    if run["status"] == "failed":
        return Shown("no_verdict", "failed, no verdict", "bad")
    if any(one["verdict"] is None for one in (run, *members)):
        return Shown("no_verdict", "no verdict", "warning")
    red = [one for one in members if one["verdict"]["result"] != "pass"]
    accepted = all(one["accepted_at"] for one in red or members)
    return of_result(run["verdict"]["result"])._replace(accepted=accepted)


def labels(experiment: PublicExperiment) -> list[Label]:
    """Return what a reader must know before taking the run's figures for a night's."""
    if (plan := experiment["plan"]) is None:
        return []
    if fresh := plan.get("fresh"):
        return [Label("fresh trials", f"Evidence about {fresh['of']}, and no run of its own.")]
    found = []
    if plan.get("selection"):
        found.append(Label("partial", f"Only some of the cases: {wording.cases_fact(plan)}."))
    if source := plan.get("source"):
        why = f"A {wording.derivation(source)} of {source['experiment_id']}, whose results it starts from."
        found.append(Label(_SOURCES[source["command"]], why))
    if reused := plan.get("reuse"):
        found.append(Label("reused", f"Model replies came from {reused}, so it is not a fresh draw."))
    if (verdict := experiment["verdict"]) and "of_sample" in verdict:
        found.append(Label("stopped early", "Its scores are of a sample of its trials."))
    return found


def gate_flags(experiment: Experiment) -> list[str]:
    """Return the flags that a completed run was judged under."""
    return list(flags(pinned_gates(experiment), pinned_max_errors(experiment["plan"])))


def pinned_max_errors(plan: Plan | None) -> str:
    return plan.get("max_errors", "0") if plan else "0"


def flags(gates: Gates, max_errors: str) -> Iterator[str]:
    """Yield the gates that are not at their defaults, as `run` and `compare` take them."""
    if tolerance := gates.get("tolerance"):
        yield from ("--tolerance", f"{tolerance:.12g}")
    if max_errors != "0":
        yield from ("--max-errors", max_errors)
    if gates.get("per_case"):
        yield "--per-case"
    for gate, name, bound in score_bounds(gates):
        yield from (flag_of(gate), f"{name}={bound:.12g}")
    if (cost_usd := gates.get("max_total_cost_usd")) is not None:
        yield from ("--max-total-cost", f"{cost_usd:.12g}")
    if (latency_s := gates.get("max_p90_latency_s")) is not None:
        yield from ("--max-p90-latency", f"{latency_s:.12g}")
