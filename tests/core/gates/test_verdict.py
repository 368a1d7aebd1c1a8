"""The verdict, from plain documents."""

import json

import pytest

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.gates.anchor import DriftBuilder
from evalfleet_core.gates.baselines import AnchorRun
from evalfleet_core.gates.findings import CaseSide, FindingsBuilder
from evalfleet_core.gates.verdict import NO_PREVIOUS, Against, judge
from evalfleet_core.model.scale import Scale
from evalfleet_core.traces.model_calls import no_usage

ERROR = "the agent's error"
RIGHT = ScoreSpec("right", digest="one", version=1)
RATE = RIGHT._replace(scale=Scale("lower", 0, 1))
EDITS = RIGHT._replace(scale=Scale("lower", 0, float("inf")))


class Run:
    """A completed run of one score, with a value for each case. Each trial takes 2 s."""

    def __init__(self, values, spec=RIGHT, *, name="shop", id="tonight", reworded=(), **plan):
        values = values if isinstance(values, dict) else dict(enumerate(values))
        self.scores = {"right": spec}
        self.cases = {
            f"c{n}": CaseSide([self._trial(value)], json.dumps({"input": "new" if n in reworded else "old"}))
            for n, value in values.items()
        }
        rows = [(case_id, side.trials[0]) for case_id, side in self.cases.items()]
        self.experiment = {
            "experiment_id": id,
            "name": name,
            "plan": {"code": {"eval_file": "shop.py"}, **plan},
            "summary": summarize(rows, self.scores),
            "progress": {"total": len(values)},
        }

    @staticmethod
    def _trial(value):
        marks = (
            {"outcome": "error", "scores": {}}
            if value is ERROR
            else {"outcome": "ok", "scores": {"right": value}}
        )
        return marks | {"scorer_errors": {}, "error": None, "duration_s": 2.0, "usage": no_usage()}

    def alone(self, **gates):
        return judge(self.experiment, gates, None).verdict

    def against(self, baseline, anchor=(), **gates):
        step, absent = FindingsBuilder(baseline.scores, self.scores), CaseSide([], None)
        for case_id in baseline.cases | self.cases:
            step.add(case_id, baseline.cases.get(case_id, absent), self.cases.get(case_id, absent))
        members = [AnchorRun(str(n), run.scores, len(run.cases)) for n, run in enumerate(anchor)]
        drift = DriftBuilder(members, "last night", self.scores)
        for case_id, side in self.cases.items():
            drift.add({str(n): run.cases[case_id] for n, run in enumerate(anchor)}, side)
        found = step.document()
        cases = {
            kind: {"count": len(ids), "items": [{"case_id": case_id} for case_id in ids]}
            for kind, ids in found["ranked"].items()
        } | {"paired": found["paired"]}
        pairs = Against(
            baseline.experiment,
            baseline.scores,
            self.scores,
            cases,
            step.scores,
            drift.scores,
            found["added_means"],
        )
        judgement = judge(self.experiment, gates, pairs)
        json.dumps(judgement, allow_nan=False)
        assert bool(judgement.verdict["reasons"]) == (judgement.verdict["result"] != "pass")
        return judgement.verdict


def last_night(values, spec=RIGHT, **options):
    return Run(values, spec, id="last night", **options)


def right(count, of):
    return [1] * count + [0] * (of - count)


def outcome(verdict):
    return verdict["result"], *verdict["failed"]


# Without a baseline


@pytest.mark.parametrize(
    ("errors", "trials", "max_errors", "reasons"),
    [
        (1, 10, "10%", []),
        (1, 10, "9.9%", ["The run has 1 error, over --max-errors 9.9% (0 trials)."]),
        (2, 20, "1", ["The run has 2 errors, over --max-errors 1."]),
    ],
)
def test_errors_are_counted_by_trial(errors, trials, max_errors, reasons):
    verdict = Run([ERROR] * errors + [1] * (trials - errors), max_errors=max_errors).alone()
    assert (verdict["result"], verdict["reasons"]) == ("error" if reasons else "pass", reasons)


def test_an_outside_harness_pins_no_gate_and_may_have_no_error():
    runs = [Run([value]).experiment | {"plan": None} for value in (0, ERROR)]
    assert [judge(run, {}, None).verdict["result"] for run in runs] == ["pass", "error"]


def test_every_missed_gate_is_named_and_an_error_outranks_a_regression():
    limits = {"min_scores": {"right": 0.95}, "max_scores": {"right": 0.5}, "max_total_cost_usd": 9}
    verdict = Run([ERROR] + [1] * 9).against(last_night([1] * 10), max_p90_latency_s=2, **limits)
    assert outcome(verdict) == ("error", "errors", "step", "limit")
    assert verdict["reasons"][2:] == [
        "right is 0.900, and must be at least 0.95.",
        "right is 0.900, and must be at most 0.5.",
        "Total cost is unknown, and must be at most $9.",
    ]
    assert (verdict["baseline"], verdict["compared_cases"]) == ("last night", 10)


def test_a_first_run_passes_with_a_warning():
    verdict = Run([0]).alone(baseline=None)
    assert (verdict["result"], verdict["baseline"], verdict["warnings"]) == ("pass", None, [NO_PREVIOUS])


@pytest.mark.parametrize("gate", ["min_scores", "max_scores"])
def test_a_threshold_on_an_unknown_score_never_passes(gate):
    verdict = Run([1]).alone(**{gate: {"rihgt": 1}})
    assert outcome(verdict) == ("error", "unknown_score")
    [reason] = verdict["reasons"]
    assert "'rihgt', which is not a score" in reason


# The step and the drift


def test_the_reason_says_whether_the_step_or_the_drift_failed():
    anchor = [Run(right(100, 100))] * 5
    drifted = Run(right(90, 100)).against(last_night(right(92, 100)), anchor)
    assert outcome(drifted) == ("regression", "drift")
    assert "from 1.000 to 0.900, in a slow drift from the anchor" in drifted["reasons"][0]

    stepped = Run(right(90, 100)).against(last_night(right(100, 100)), anchor)
    assert outcome(stepped) == ("regression", "step")
    assert "in one step from the baseline" in stepped["reasons"][0]

    assert outcome(Run(right(90, 100)).against(last_night(right(92, 100)), anchor, tolerance=0.1)) == (
        "pass",
    )


def test_the_anchor_counts_only_for_the_same_scorer_and_the_same_cases():
    tonight, baseline = Run(right(90, 100)), last_night(right(90, 100))
    assert outcome(tonight.against(baseline, [Run([1] * 100)])) == ("regression", "drift")
    assert outcome(tonight.against(baseline, [Run([1] * 100, RIGHT._replace(digest="older"))])) == ("pass",)
    assert outcome(tonight.against(baseline, [Run([1] * 100, reworded=range(90, 100))])) == ("pass",)


# Like with like


def test_cases_that_were_added_removed_or_changed_are_left_out_and_named():
    tonight = Run({n: int(n not in (7, 100)) for n in [*range(2, 60), 100]}, reworded=[7])
    verdict = tonight.against(last_night([1] * 60), per_case=True)
    assert (verdict["result"], verdict["compared_cases"]) == ("pass", 57)
    assert verdict["warnings"] == [
        "Left out 2 cases only in the baseline: c0, c1.",
        "Left out 1 case only in this run: c100.",
        "Left out 1 case with other content, or other files for a scorer: c7.",
    ]


@pytest.mark.parametrize(("gone", "changed", "result"), [(4, 0, "pass"), (5, 0, "error"), (2, 3, "error")])
def test_over_a_tenth_gone_or_changed_is_an_error(gone, changed, result):
    assert Run([1] * (40 - gone), reworded=range(changed)).against(last_night([1] * 40))["result"] == result


@pytest.mark.parametrize("selection", [{"limit": 3}, {"case_ids": ["c0", "c1", "c2"]}, {"tags": ["few"]}])
def test_a_selection_is_judged_on_its_own_cases(selection):
    baseline = last_night([1] * 40)
    healthy, broken = (
        Run(values, selection=selection).against(baseline) for values in ([1, 1, 1], [1, 1, 0])
    )
    assert (outcome(healthy), healthy["warnings"], healthy["compared_cases"]) == (("pass",), [], 3)
    assert outcome(broken) == ("regression", "step")


def test_a_tag_that_has_lost_its_cases_is_an_error():
    tagged = {"selection": {"tags": ["nightly"]}}
    assert outcome(Run([1] * 3, **tagged).against(last_night([1] * 40, **tagged))) == ("error", "cases")


def test_a_baseline_of_one_case_passes_no_broken_agent():
    assert outcome(Run(right(1, 40)).against(last_night([1]))) == ("error", "coverage")
    assert outcome(Run(right(38, 40)).against(last_night([1]))) == ("pass",)


@pytest.mark.parametrize(("abstaining", "result"), [(4, "pass"), (5, "error"), (39, "error"), (40, "error")])
def test_a_score_that_newly_has_no_value_in_over_a_tenth_is_an_error(abstaining, result):
    values = [None] * abstaining + [1] * (40 - abstaining)
    assert Run(values).against(last_night([1] * 40))["result"] == result


def test_a_score_that_abstains_as_it_always_did_passes():
    values = [None] * 39 + [1]
    assert outcome(Run(values).against(last_night(values))) == ("pass",)


@pytest.mark.parametrize(
    ("before", "after"), [([None], [None]), ([None], [1]), ([1, None], [None, 1]), ([1e308, 0], [-1e308, 1])]
)
def test_a_score_without_a_usable_pair_is_an_error(before, after):
    assert outcome(Run(after).against(last_night(before), tolerance=1)) == ("error", "scores")


def test_another_version_of_a_scorer_is_an_error_with_the_command_that_mends_it():
    verdict = Run([1], RIGHT._replace(digest="two", version=2)).against(last_night([1]))
    assert outcome(verdict) == ("error", "scores")
    assert "version 1 to 2" in verdict["reasons"][0]
    assert "`evalfleet rescore 'last night' shop.py`" in verdict["reasons"][0]


def test_a_doubtful_pair_says_so_first():
    other = Run([1, 1], name="mail").against(last_night([1]))
    assert other["warnings"][0] == "These are two different evals: 'shop' and 'mail'."
    retry = Run([1, 1], source={"experiment_id": "last night", "command": "retry"}).against(last_night([1]))
    assert retry["warnings"][0].startswith("The candidate is a retry of the other experiment")


# Direction and range


@pytest.mark.parametrize(("spec", "good", "bad"), [(RATE, 0.1, 0.9), (EDITS, 3, 12)])
@pytest.mark.parametrize("cases", [4, 40])
def test_where_lower_is_better_a_rise_is_the_regression(spec, good, bad, cases):
    worse = Run([bad] * cases, spec).against(last_night([good] * cases, spec))
    assert outcome(worse) == ("regression", "step")
    assert worse["reasons"][0].startswith("right rose by")
    assert outcome(Run([good] * cases, spec).against(last_night([bad] * cases, spec))) == ("pass",)


def test_failing_never_improves_a_score():
    failing = [ERROR] * 10 + [0.5] * 30
    rate = Run(failing, RATE, max_errors="100%").against(last_night([0.5] * 40, RATE))
    assert outcome(rate) == ("regression", "step")
    edits = Run(failing, EDITS, max_errors="100%").against(last_night([0.5] * 40, EDITS))
    assert outcome(edits) == ("error", "scores")


@pytest.mark.parametrize(
    ("share", "lost", "failed"),
    [(1, 5, []), (1, 6, ["step"]), (1 / 20, 9, []), (1 / 20, 10, ["step"])],
)
def test_a_step_spends_only_its_share_of_the_false_alarms(share, lost, failed):
    """With none gained, losing n cases has the p-value 2 ** (1 - n)."""
    tonight = Run([0] * lost + [1] * (100 - lost))
    verdict = tonight.against(last_night([1] * 100), alarm_share=share)
    assert verdict["failed"] == failed
    assert all(f"adjusted p-value is {2 ** (1 - lost) / share:.2g}" in text for text in verdict["reasons"])


@pytest.mark.parametrize(("share", "failed"), [(1, ["drift"]), (1 / 20, [])])
def test_a_drift_spends_from_the_same_share(share, failed):
    values, anchor = [0] * 8 + [1] * 92, [Run([1] * 100)] * 5
    assert Run(values).against(last_night(values), anchor, alarm_share=share)["failed"] == failed
