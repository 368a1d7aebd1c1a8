"""The choice of `previous`, and the anchor."""

import pytest

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.gates.baselines import (
    AnchorRun,
    EligibleRun,
    Setting,
    anchor_by_score,
    hand_on,
    is_eligible,
    nearest,
)


def setting(branch="main", **overrides):
    return Setting({"model": "usual"} | overrides, overrides.keys(), branch, {})


def choose(wanted, cases, earlier, selected=False):
    """`earlier` gives each run's setting and shared cases, oldest first. Returns the chosen one's place."""
    runs = [EligibleRun(str(n), own, (n,)) for n, (own, _) in enumerate(earlier)]
    chosen = nearest(wanted, cases, runs, lambda run: earlier[int(run)][1], selected=selected)
    return chosen and int(chosen)


@pytest.mark.parametrize(("shared", "chosen"), [(3, 0), (179, 0), (180, 1), (200, 1)])
def test_a_run_with_under_nine_tenths_of_the_best_share_is_dropped(shared, chosen):
    assert choose(setting(), 200, [(setting(), 200), (setting(), shared)]) == chosen


def test_the_share_is_of_the_best_run_and_comes_before_the_setting():
    assert choose(setting(), 1000, [(setting(), 100), (setting(), 90), (setting(), 89)]) == 1
    assert choose(setting(), 200, [(setting(model="cheap"), 200), (setting(), 3)]) == 0


def test_the_nearest_setting_wins_and_then_the_latest():
    earlier = [(own, 9) for own in (setting(), setting(), setting(model="cheap"), setting("feature"))]
    assert choose(setting(), 9, earlier) == 1
    assert choose(setting(model="cheap"), 9, earlier) == 2
    assert choose(setting("feature"), 9, earlier) == 3
    assert choose(setting("another"), 9, earlier) == 3


def test_a_value_that_differs_every_night_still_finds_last_night():
    earlier = [
        (own, 9) for own in (setting(commit="a"), setting(commit="b"), setting(commit="c", model="cheap"))
    ]
    assert choose(setting(commit="d"), 9, earlier) == 1


def test_setting_a_key_to_its_default_or_editing_the_default_is_no_difference():
    assert setting(model="usual").distance(setting()) == 0
    assert setting().distance(Setting({"model": "edited"}, (), "main", {})) == 0


def test_only_a_selection_goes_without_a_baseline_that_shares_no_case():
    assert [choose(setting(), 9, [(setting(), 0)], selected) for selected in (True, False)] == [None, 0]
    assert choose(setting(), 9, []) is None


def test_a_run_is_eligible_if_it_passed_with_and_without_a_baseline():
    passed, fell = {"result": "pass", "failed": []}, {"result": "regression", "failed": ["step"]}
    assert is_eligible(passed, None) and is_eligible(passed, passed)
    assert not is_eligible(fell, None) and not is_eligible(passed, fell)
    assert not is_eligible(passed | {"first_try": {}}, passed)


def member(name, cases=100, **digests):
    return AnchorRun(
        name, {score: ScoreSpec(score, digest=own) for score, own in (digests or {"a": "1"}).items()}, cases
    )


def handed_through(runs):
    by_id, anchor, baseline = {run.experiment_id: run for run in runs}, [], None
    for run in runs:
        anchor, baseline = [by_id[one] for one in hand_on(anchor, baseline, run)], run
    return anchor


def test_the_anchor_is_the_first_five_passing_runs():
    for nights, expected in ((1, "1"), (3, "123"), (9, "12345")):
        anchor = handed_through([member(name) for name in "123456789"[:nights]])
        assert "".join(run.experiment_id for run in anchor) == expected


def test_a_changed_scorer_starts_its_own_anchor_afresh():
    runs = [member(name, a="1", b="1") for name in "123456"] + [member(name, a="1", b="2") for name in "78"]
    assert anchor_by_score(handed_through(runs), runs[-1].scores) == {"a": list("12345"), "b": list("78")}


def test_quick_tries_are_no_anchor_for_whole_runs():
    whole = member("whole")
    assert handed_through([*(member(name, cases=3) for name in "12345"), whole]) == [whole]


def arm(**swept):
    return setting(**swept)._replace(sweep_keys=list(swept))


@pytest.mark.parametrize(
    ("wanted", "earlier", "chosen"),
    [
        (arm(model="a"), [arm(model="a"), arm(model="b")], 0),
        (arm(model="new"), [arm(model="a"), setting()], None),
        (arm(model="a"), [setting(model="a"), setting(model="b")], 0),
        (arm(model="usual"), [setting(), arm(model="b")], 0),
        (arm(model="a"), [arm(model="a", heat=1)], None),
        (arm(model="a", heat=0), [arm(model="a", heat=0), arm(model="a", heat=1), arm(model="a")], 0),
        (setting(model="c"), [arm(model="a")], None),
        (setting(model="c"), [setting(model="b"), arm(model="a")], 0),
    ],
)
def test_an_arm_is_held_only_against_runs_with_its_values(wanted, earlier, chosen):
    assert choose(wanted, 50, [(own, 50) for own in earlier]) == chosen


def test_another_arm_is_no_baseline_even_if_it_shares_more_cases():
    assert choose(arm(model="a"), 200, [(arm(model="a"), 100), (arm(model="b"), 200)]) == 0
