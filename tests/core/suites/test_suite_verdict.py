"""A suite's verdict, from its experiments' own."""

from evalfleet_core.gates.verdict import NO_PREVIOUS
from tests.support.suites import Arm, right, suite_of

FLOOR = {"min_scores": {"right": 0.8}}
GOOD, BAD = Arm("good", right(90), gates=FLOOR), Arm("bad", right(50), gates=FLOOR)


def test_it_passes_only_if_each_experiment_does():
    assert suite_of(GOOD, GOOD)["verdict"]["result"] == "pass"
    verdict = suite_of(GOOD, BAD)["verdict"]
    assert (verdict["result"], verdict["failed"]) == ("regression", ["limit"])
    assert verdict["failing"] == [BAD.experiment["experiment_id"]]
    assert verdict["reasons"] == ["shop [model=bad]: right is 0.500, and must be at least 0.8."]


def test_a_failed_experiment_is_an_error_which_hides_no_regression():
    lost = Arm("lost", [], status="failed", failure={"reason": "Cancelled.", "case_ids": []})
    verdict = suite_of(BAD, lost, GOOD)["verdict"]
    assert (verdict["result"], len(verdict["failing"])) == ("error", 2)
    assert verdict["reasons"][1] == "shop [model=lost]: It failed, so it has no verdict. Cancelled."


def test_there_is_none_until_every_experiment_has_ended():
    assert suite_of(BAD, Arm("slow", right(1, of=1), status="running"))["verdict"] is None


def test_a_shared_warning_is_given_once():
    first = [Arm(model, right(90), gates={"baseline": None}) for model in "ab"]
    assert suite_of(*first)["verdict"]["warnings"] == [f"Every experiment: {NO_PREVIOUS}"]
    assert suite_of(*first, GOOD)["verdict"]["warnings"] == [f"shop [model=a]; shop [model=b]: {NO_PREVIOUS}"]
