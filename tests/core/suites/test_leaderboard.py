"""The leaderboard, from plain documents."""

import random

import pytest

from evalfleet_core.model.scale import Scale
from tests.support.suites import Arm, board_of, right


def column(rows, field):
    return {row["arm"]["model"]: row["scores"]["right"][field] for row in rows}


def test_arms_are_ranked_within_their_eval_and_equals_share_a_rank():
    rows = board_of(
        Arm("a", right(50), 0.25),
        Arm("b", right(90)),
        Arm("a", right(10), name="other"),
        Arm("c", right(90)[::-1]),
    )
    assert [(row["name"], row["arm"]["model"], row["scores"]["right"]["rank"]) for row in rows] == [
        ("shop", "b", 1),
        ("shop", "c", 1),
        ("shop", "a", 3),
        ("other", "a", 1),
    ]
    figures = [rows[2][key] for key in ("trials", "errors", "cost_per_trial_usd", "latency_p50_s", "verdict")]
    assert figures == [100, 0, 0.25, 2.0, "pass"]
    assert rows[2]["scores"]["right"]["ci95"] == pytest.approx([0.4038, 0.5962], abs=1e-4)


def test_the_test_is_paired_so_the_same_gap_may_be_a_tie_or_not():
    scattered = [0.0] * 40 + [1.0] * 50 + [0.0] * 10
    rows = board_of(Arm("best", right(60)), Arm("nested", right(50)), Arm("scattered", scattered))
    assert column(rows, "tied_with_best") == {"best": True, "nested": False, "scattered": True}
    # Ten cases lost and none gained, in a family of three pairs of arms.
    assert column(rows, "adjusted_p_value")["nested"] == pytest.approx(3 * 2**-9)


def test_equal_arms_are_seldom_told_apart_though_the_best_is_chosen_afterwards():
    draw = random.Random(1)

    def night():
        arms = [Arm(str(n), [draw.random() for _ in range(30)]) for n in range(8)]
        return all(column(board_of(*arms), "tied_with_best").values())

    assert sum(not night() for _ in range(200)) <= 10


def test_the_lowest_is_best_where_lower_is_better():
    lower = Scale("lower", 0, 1)
    rows = board_of(Arm("a", right(40), 1.0, scale=lower), Arm("b", right(5), 1.0, scale=lower))
    assert list(column(rows, "rank").items()) == [("b", 1), ("a", 2)]
    assert column(rows, "tied_with_best") == column(rows, "frontier") == {"b": True, "a": False}


def test_the_frontier_is_the_arms_that_no_other_beats_on_score_and_cost():
    arms = {
        "dear": (90, 3.0, True),
        "dearer": (90, 4.0, False),
        "fair": (70, 1.0, True),
        "twin": (70, 1.0, True),
        "poor": (60, 2.0, False),
        "free": (10, 0.0, True),
        "unmetered": (95, None, None),
    }
    rows = board_of(*(Arm(model, right(count), cost) for model, (count, cost, _) in arms.items()))
    assert column(rows, "frontier") == {model: wanted for model, (*_, wanted) in arms.items()}


@pytest.mark.parametrize("status", ["running", "failed"])
def test_an_arm_that_has_not_completed_comes_last_and_has_no_place(status):
    first, last = board_of(Arm("lucky", right(3, of=3), 0.1, status=status), Arm("whole", right(50), 1.0))
    assert (first["scores"]["right"]["rank"], first["scores"]["right"]["frontier"]) == (1, True)
    place = [last["scores"]["right"][key] for key in ("value", "rank", "tied_with_best", "frontier")]
    assert (last["status"], place) == (status, [1, None, None, None])


def test_arms_without_a_value_or_a_shared_case_are_not_called_tied():
    early, late = [1.0] * 5 + [None] * 5, [None] * 5 + [0.0] * 5
    rows = board_of(Arm("none", [None] * 10), Arm("early", early), Arm("late", late))
    assert list(column(rows, "rank").items()) == [("early", 1), ("late", 2), ("none", None)]
    assert column(rows, "tied_with_best") == {"early": True, "late": None, "none": None}


def test_an_arm_that_reused_replies_does_not_look_cheap():
    reusing = Arm("reusing", right(90), 0.01)
    reusing.experiment["summary"]["usage"]["reused_calls"] = 99
    assert column(board_of(reusing, Arm("fresh", right(80), 1.0)), "frontier") == {
        "reusing": None,
        "fresh": True,
    }
