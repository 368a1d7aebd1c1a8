"""Which runs are held against each other on the first page, and which say how an eval stands."""

import pytest

from evalfleet_registry.store.experiments.recent import Run
from evalfleet_registry.viewer.home.series import DAY_S, comparable, current, series_of
from evalfleet_registry.viewer.suite import plot
from tests.support.suites import Arm, board_of, right


def run(name, day, result="pass", *, cases=100, sets=(), verdict=(), accepted=False, suite=None, **plan):
    status = result if result in ("running", "failed") else "completed"
    judged = (
        {"result": result, "failed": [], "baseline": None, "gates": [], **dict(verdict)}
        if status == "completed"
        else None
    )
    plan = {"trials": 1, "cases_digest": f"{cases} cases", "set_keys": list(dict(sets)), **plan}
    config, standing = {"model": "usual", **dict(sets)}, {"accepted_at": 1} if accepted else None
    return Run(name, "shop", day * DAY_S, status, cases, cases, config, plan, judged, standing, None, suite)


def made_from(source, command="retry"):
    return {"source": {"experiment_id": source, "command": command, "calls_agent": command != "rescore"}}


def trends(*runs):
    return ["".join(one.id for one in comparable(series))[::-1] for series in series_of(runs)]


def red(*runs):
    """The red nights of each series that counts."""
    return [
        "".join(night.last.id for night in series.red) for series in current(series_of(runs)) if series.red
    ]


SMOKE = {"cases": 3, "selection": {"limit": 3}}


@pytest.mark.parametrize(
    "aside",
    [
        SMOKE,
        {"reuse": "a"},
        made_from("a", "rescore"),
        {"sets": {"model": "cheap"}},
        {"git": {"branch": "trying"}},
    ],
)
def test_a_run_of_another_kind_is_in_no_trend_and_ends_no_streak(aside):
    runs = run("a", 1), run("b", 2, "regression"), run("x", 2.5, **aside)
    assert red(*runs) == ["b"]
    assert "abc" in trends(*runs, run("c", 3))


def test_a_run_that_stopped_early_has_its_say_but_no_point():
    runs = run("a", 1), run("b", 2, "regression", verdict={"of_sample": True})
    assert (red(*runs), trends(*runs)) == (["b"], ["a"])
    assert trends(*runs, run("r", 2.1, "regression", **made_from("b"))) == ["ar"]


def test_a_streak_begins_after_a_pass_or_an_acceptance_and_goes_through_a_failed_run():
    runs = [run("a", 1, "error"), run("b", 2), run("c", 3, "regression", accepted=True)]
    assert red(*runs) == []
    assert red(*runs, run("d", 4, "regression"), run("e", 5, "failed"), run("f", 6, "running")) == ["de"]


@pytest.mark.parametrize(("gate", "held"), [("step", {"baseline": "a"}), ("limit", {"gates": [{}]})])
def test_a_pass_ends_a_streak_only_under_the_gate_that_failed_or_once_that_is_dropped(gate, held):
    runs = run("a", 1), run("b", 2, "regression", verdict={"failed": [gate]}), run("x", 2.5)
    assert red(*runs, run("c", 3, "regression")) == ["bc"]
    assert red(*runs) == ["b"]
    assert red(*runs, run("c", 3, verdict=held)) == red(*runs, run("c", 3, accepted=True)) == []
    assert red(*runs, run("c", 6)) == []


def test_a_retry_takes_its_sources_place_and_its_point_only_without_a_second_chance():
    nights = run("a", 1), run("b", 2, "error")
    assert trends(*nights, run("c", 3), run("r", 4, **made_from("b"))) == ["arc"]
    second_chance = run("r", 4, verdict={"first_try": {}}, **made_from("b"))
    assert (trends(*nights, second_chance), red(*nights, second_chance)) == (["ab"], [])
    assert red(*nights, run("c", 3, "regression"), second_chance) == ["c"]
    assert red(*nights, run("r", 4, "failed", **made_from("b"))) == ["b"]


def test_a_sweeps_arms_are_apart_and_a_run_with_an_arms_value_joins_it():
    def night(names, day):
        return [
            run(name, day, sets={"model": model}, sweep_keys=["model"], suite=f"suite {day}")
            for name, model in zip(names, ("usual", "small"), strict=True)
        ]

    assert trends(*night("ax", 1), run("b", 2), *night("cy", 3)) == ["abc", "xy"]


def test_a_set_value_that_comes_back_parts_runs_and_one_that_moves_on_does_not():
    def with_values(values):
        return trends(*(run(str(day), day, sets={"key": value}) for day, value in enumerate(values)))

    assert with_values("pqpq") == ["02", "13"]
    assert with_values("ppqrs") == ["01234"]
    assert with_values("pqrstupv") == ["01234567"]


def test_a_trend_goes_on_through_a_few_new_cases_and_not_through_other_ones():
    assert trends(run("a", 1, cases=50), run("b", 2, cases=95), run("c", 3)) == ["bc"]
    replaced = run("b", 2, "error", verdict={"failed": ["cases"]}, cases_digest="new")
    assert trends(run("a", 1), replaced, run("c", 3, cases_digest="new")) == ["bc"]


def test_a_red_partial_run_counts_until_a_whole_one_has_covered_it():
    runs = run("a", 1), run("x", 1.5, "error", **SMOKE)
    assert (red(*runs), red(*runs, run("b", 2))) == (["x"], [])


def test_a_red_setting_counts_until_it_misses_its_turns():
    def nights(last):
        return [run("n", day) for day in range(15, last)]

    once = run("x", 14, "regression", sets={"model": "cheap"})
    assert (red(once, *nights(17)), red(once, *nights(19))) == (["x"], [])
    weekly = [run("w", day, "regression", sets={"model": "dear"}) for day in (7, 14)]
    assert (red(*weekly, *nights(25)), red(*weekly, *nights(40))) == (["ww"], [])
    arm = run("s", 14, "regression", sets={"model": "dear"}, sweep_keys=["model"], suite="suite")
    assert red(arm, *nights(40)) == ["s"]
    assert red(run("a", 1, "regression"), run("x", 20, **SMOKE)) == ["a"]


def drawn(*arms):
    return plot.draw([(row, row["scores"]["right"]) for row in board_of(*arms)])


@pytest.mark.parametrize("costs", [(0, 0), (0, 3), (0.01, 0.02), (1e-7, 50), (2, 2)])
def test_a_plot_holds_every_arm_whatever_they_cost(costs):
    found = drawn(
        Arm("poor", right(50), costs[0]), Arm("good", right(90), costs[1]), Arm("unknown", right(70))
    )

    good, poor = found.dots
    assert 0 <= poor.x <= good.x <= 100 and (poor.x < good.x) == (costs[0] < costs[1])
    assert 0 <= good.top < good.y < poor.y < poor.bottom <= 100
    assert 1 <= len(found.cost_ticks) <= 5
    assert all(0 <= found.costs.place(tick) <= 100 for tick in found.cost_ticks)


def test_no_name_in_a_plot_covers_another():
    found = drawn(*(Arm(f"twin{number}", right(80), 1) for number in range(3)), Arm("dear", right(20), 2))
    assert [(dot.label, dot.is_label_left) for dot in found.dots] == [
        ("twin0", False),
        ("twin1", True),
        ("", False),
        ("dear", False),
    ]
    assert drawn(Arm("one", right(80), 1), Arm("unknown", right(70))) is None
