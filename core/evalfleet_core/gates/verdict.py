"""The verdict: every gate, decided by one pure function."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from evalfleet_core.analysis.scores import Scores
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import command_line, count, score, usd
from evalfleet_core.fresh.model import Confirmation
from evalfleet_core.gates import regression
from evalfleet_core.gates.regression import Pairs, exceeds
from evalfleet_core.gates.thresholds import check_thresholds, describe_threshold, error_gate, unknown_scores
from evalfleet_core.model.comparison import CaseList, ComparedCases, ScoreDecision
from evalfleet_core.model.experiments import Experiment, Gates
from evalfleet_core.model.verdict import Gate, Verdict, VerdictResult

NO_PREVIOUS = "This eval had no passing run to be the baseline, so nothing was compared."
_CASES_NAMED = 5
_REGRESSIONS = {"step", "drift", "limit"}

_Failure = tuple[Gate, str]


class Against(NamedTuple):
    """A baseline, and what pairing its cases and its anchor's with the candidate's has found."""

    baseline: Experiment
    baseline_scores: Scores
    candidate_scores: Scores
    cases: ComparedCases
    step: Mapping[str, Pairs]
    """For each score of the baseline."""
    drift: Mapping[str, Pairs]
    """For each score that has an anchor."""
    added_means: Mapping[str, float]
    """The candidate's mean over the cases that the baseline lacks."""


class Judgement(NamedTuple):
    """A verdict, and how each score was decided."""

    verdict: Verdict
    step: dict[str, ScoreDecision]
    drift: dict[str, ScoreDecision]


def pinned_gates(experiment: Experiment) -> Gates:
    return experiment["plan"].get("gates", {}) if experiment["plan"] else {}


def judge(
    candidate: Experiment,
    gates: Gates,
    against: Against | None,
    *,
    max_errors: str | None = None,
    first_try: Experiment | None = None,
    confirmation: Confirmation | None = None,
) -> Judgement:
    """Judge a completed experiment. `error` outranks `regression`, since a fault may be what moved a score.

    `max_errors` defaults to the one that it pinned. `first_try` is the experiment whose failures it ran again.
    A `confirmation` takes the place of the rule for few cases, unless it is `unconfirmed`.
    """
    summary, errors = summary_of(candidate), error_gate(candidate, max_errors)
    failures: list[_Failure] = [] if errors.passed else [("errors", f"The run has {errors.describe()}.")]
    failures += [("unknown_score", message) for message in unknown_scores(gates, summary["stats"])]
    warnings = [NO_PREVIOUS] if gates.get("baseline", "") is None and not against else []
    warnings += [*_reuse_warning("This run", candidate), *_sample_warning("This run", candidate)]
    if gates.get("baseline") and not against:
        failures.append(("scores", f"The baseline {gates['baseline']} was deleted as this run started."))
    step: dict[str, ScoreDecision] = {}
    drift: dict[str, ScoreDecision] = {}
    if against:
        tolerance, share = gates.get("tolerance", 0), gates.get("alarm_share", 1)
        unlike = dict(_unlike_scores(candidate, against))
        by_mean = confirmation is None or confirmation["result"] == "unconfirmed"
        step, fell = regression.step(
            against.step, unlike, tolerance, gates.get("per_case", False), share, by_mean
        )
        if confirmation:
            warnings += confirmation["warnings"]
            fell = _confirmed(step, confirmation) | fell
        steady = {name for name, row in step.items() if row["verdict"] == "pass"}
        drift, drifted = regression.drift(against.drift, tolerance, share)
        failures += _unlike_cases(candidate, against, tolerance)
        failures += [("scores", reason) for reason in unlike.values()]
        if not against.step:
            failures.append(("scores", "The baseline has no scores, so there is nothing to compare."))
        failures += [("step", reason) for reason in fell.values()]
        # A step would show against the anchor too, and is not drift.
        failures += [("drift", reason) for name, reason in drifted.items() if name in steady]
        warnings += _warnings(candidate, against, steady | fell.keys())
    thresholds = check_thresholds(summary, gates)
    for threshold in thresholds:
        if not threshold["passed"] and threshold["score"] in (None, *summary["stats"]):
            failures.append(("limit", "{} is {}, and must be {}.".format(*describe_threshold(threshold))))
    failed = list(dict.fromkeys(gate for gate, _ in failures))
    result: VerdictResult = "error" if set(failed) - _REGRESSIONS else "regression" if failed else "pass"
    verdict: Verdict = {
        "result": result,
        "reasons": [reason for _, reason in failures],
        "baseline": against.baseline["experiment_id"] if against else None,
        "compared_cases": against.cases["paired"] if against else 0,
        "failed": failed,
        "warnings": warnings,
        "gates": thresholds,
    }
    if "stopped_early" in summary:
        verdict["of_sample"] = True
    if against and confirmation:
        verdict["confirmation"] = confirmation
    if first_try:
        verdict["first_try"] = {name: own["value"] for name, own in summary_of(first_try)["stats"].items()}
        warnings.append(
            f"Trials that the agent failed in {first_try['experiment_id']} had a second chance, "
            "so this run will not be `previous`."
        )
    return Judgement(verdict, step, drift)


def _confirmed(rows: dict[str, ScoreDecision], confirmation: Confirmation) -> dict[str, str]:
    """Mark the rows that fresh trials have decided, and return the reason for each that regressed."""
    decided = confirmation["scores"] if confirmation["result"] in ("pass", "regression") else ()
    for name in decided:
        if rows[name]["verdict"] == "pass":
            rows[name]["rule"] = "fresh_trials"
            rows[name]["verdict"] = "regression" if name in confirmation["reasons"] else "pass"
    return confirmation["reasons"]


def _gone(candidate: Experiment, against: Against) -> int:
    """Count the baseline's cases that the candidate lacks, unless its selection may be what left them out."""
    own, theirs = (
        plan.get("selection", {}) if plan else {} for plan in (candidate["plan"], against.baseline["plan"])
    )
    whole = not own or (own == theirs and own.keys() == {"tags"})
    return against.cases["missing"]["count"] if whole else 0


def _unlike_cases(candidate: Experiment, against: Against, tolerance: float) -> Iterator[_Failure]:
    cases = against.cases
    paired, added = cases["paired"], cases["added"]["count"]
    left_out = _gone(candidate, against) + cases["changed"]["count"]
    if 10 * left_out > (in_all := paired + cases.get("unsampled", 0) + left_out):
        are = "is" if left_out == 1 else "are"
        share = f"{left_out:,} of the baseline's {count(in_all, 'case')} {are} gone or changed"
        yield "cases", f"{share}, which is over a tenth."
    elif not paired:
        yield "cases", "The baseline has none of this run's cases."
    elif added > paired:
        # The pairs say little about this run, so the rest must at least be as good as the baseline may have been.
        stats = summary_of(against.baseline)["stats"]
        for name, mean in against.added_means.items():
            if (value := stats[name]["value"]) is None or against.step[name].count == 0:
                continue
            sign = against.step[name].scale.sign
            if exceeds(min(sign * end for end in stats[name]["ci95"] or [value]) - sign * mean, tolerance):
                yield (
                    "coverage",
                    f"The baseline has only {paired:,} of this run's {count(paired + added, 'case')}. "
                    f"{name} is {score(mean)} in the others, and was {score(value)} in the baseline.",
                )


def _unlike_scores(candidate: Experiment, against: Against) -> Iterator[tuple[str, str]]:
    """Yield each score of the baseline that cannot be compared, with the reason."""
    baseline, paired = against.baseline, against.cases["paired"]
    plan, stats = baseline["plan"], summary_of(baseline)["stats"]
    source = plan.get("source") if plan else None
    for name, pairs in against.step.items():
        before, after = against.baseline_scores[name], against.candidate_scores.get(name)
        unscored = stats[name]["scorer_errors"] if name in stats else 0
        why = None
        if after and not before.is_like(after):
            why = f"its scorer went from version {before.version} to {after.version}. " + (
                f"Score the baseline again with `{_rescore(baseline['experiment_id'], candidate)}`, "
                "and compare with the experiment that this makes"
                if plan
                else "An outside harness ran the baseline, so it cannot be rescored"
            )
        elif source and source["command"] == "rescore" and 10 * unscored > baseline["progress"]["total"]:
            mend = _rescore(source["experiment_id"], candidate, "--as-stored")
            why = f"{count(unscored, 'stored output')} of the baseline could not be rescored. Try `{mend}`"
        elif not pairs.usable:
            why = regression.why_unusable(pairs) if paired else None
        elif 10 * pairs.baseline_only > paired:
            why = f"it newly has no value in {pairs.baseline_only:,} of {count(paired, 'paired case')}"
        if why:
            yield name, f"{name} cannot be compared: {why}."


def _rescore(experiment_id: str, candidate: Experiment, *flags: str) -> str:
    code = candidate["plan"]["code"] if candidate["plan"] else None
    return command_line("rescore", experiment_id, code["eval_file"] if code else "FILE", *flags)


def _warnings(candidate: Experiment, against: Against, compared: set[str]) -> Iterator[str]:
    """Yield first what makes the pair a doubtful one, and then what was left out."""
    baseline, cases = against.baseline, against.cases
    if baseline["name"] != candidate["name"]:
        yield f"These are two different evals: {baseline['name']!r} and {candidate['name']!r}."
    if baseline["experiment_id"] == candidate["experiment_id"]:
        yield "The baseline and the candidate are the same experiment."
    for role, one, other in (("candidate", candidate, baseline), ("baseline", baseline, candidate)):
        source = one["plan"].get("source") if one["plan"] else None
        if source and source["experiment_id"] == other["experiment_id"]:
            made = "rescore" if source["command"] == "rescore" else "retry"
            yield f"The {role} is a {made} of the other experiment, so they share trials and are not two draws."
    yield from _reuse_warning("The baseline", baseline)
    yield from _sample_warning("The baseline", baseline)
    if _gone(candidate, against):
        yield _left_out(cases["missing"], "only in the baseline")
    if cases["added"]["count"]:
        yield _left_out(cases["added"], "only in this run")
    if cases["changed"]["count"]:
        yield _left_out(cases["changed"], "with other content, or other files for a scorer")
    for name, pairs in against.step.items():
        if pairs.baseline_only and name in compared:
            yield f"{name} leaves out {count(pairs.baseline_only, 'case')} with a value only in the baseline."


def _reuse_warning(subject: str, experiment: Experiment) -> Iterator[str]:
    if experiment["plan"] and (source := experiment["plan"].get("reuse")):
        summary = summary_of(experiment)
        usages = [usage for usage in (summary["usage"], summary.get("scorer_usage")) if usage]
        calls = count(sum(usage["llm_calls"] for usage in usages), "model call")
        reused = sum(usage.get("reused_calls", 0) for usage in usages)
        yield f"{subject} reused {reused:,} of its {calls} from {source}, so it is not a fresh draw."


def _sample_warning(subject: str, experiment: Experiment) -> Iterator[str]:
    if stopped := summary_of(experiment).get("stopped_early"):
        why = f"a drop of {stopped['drop']:g} was ruled out"
        saved = count(stopped["saved_trials"], "trial")
        if (saved_usd := stopped["saved_cost_usd"]) is not None:
            saved += f" and about {usd(saved_usd)}"
        yield (
            f"{subject} stopped early, once {why if stopped['reason'] == 'ruled_out' else 'a regression was certain'}, "
            f"which saved {saved}. Its scores are of a sample of {count(stopped['trials'], 'trial')}."
        )


def _left_out(listed: CaseList, kind: str) -> str:
    names = [case.get("case_alias") or case["case_id"] for case in listed["items"][:_CASES_NAMED]]
    more = f" and {rest:,} more" if (rest := listed["count"] - len(names)) else ""
    return f"Left out {count(listed['count'], 'case')} {kind}: {', '.join(names)}{more}."
