"""Confirming and explaining, as plain functions over made-up agents."""

import itertools
import random

import pytest
from scipy import stats

from evalfleet_core.fresh import confirming, explaining
from evalfleet_core.fresh.trials import CannotRun, Change, DoesNotLoad, Fall, Split, chance_of, falls_of
from evalfleet_core.gates import regression
from evalfleet_core.gates.regression import Pairs
from evalfleet_core.model.scale import USUAL_SCALE, Scale

FILES = [Change(True, (f"{name}.py",)) for name in "abcdefgh"]
MODEL = Change(False, ("llm", "model"))


def trial(value, name="ok"):
    if isinstance(value, str):
        return {"outcome": "error", "scores": {}, "error": value}
    return {"outcome": "ok", "scores": {name: value}}


class Agent:
    """Draws each trial from `value(batch, case_id)`, and keeps the batches."""

    def __init__(self, value):
        self.value, self.batches = value, []

    def __call__(self, batches):
        self.batches += batches
        return [
            {one: [trial(self.value(batch, one)) for _ in range(batch.trials)] for one in batch.case_ids}
            for batch in batches
        ]

    @property
    def trials(self):
        assert len(set(self.batches)) == len(self.batches), "The registry would give one draw twice."
        return sum(batch.size for batch in self.batches)


def fell(count, stored=(1, 0), varied=False):
    return [Fall(str(number), "ok", USUAL_SCALE, 1, 0, stored, varied) for number in range(count)]


def confirm(falls, agent, risen=0, budget=100, share=1):
    pairs = Pairs()
    pairs.improved = risen
    found = confirming.confirm(confirming.skipped("b", 0, ["ok"]), falls, {"ok": pairs}, budget, share, agent)
    assert agent.trials <= budget
    return found


def confirmed(found):
    return sorted(case["case_id"] for case in found["cases"] if case["confirmed"])


def test_one_case_has_the_chance_of_fishers_test():
    for before, after in itertools.product(range(6), range(8)):
        exact = stats.fisher_exact([[after, 7 - after], [before, 5 - before]], "greater").pvalue
        assert chance_of([Split(5, 7, before, after)]) == pytest.approx(exact)


def test_several_cases_have_the_chance_that_relabelling_their_trials_gives():
    cases = [([0.9, 0.7, 0.2], [0.1, 0.3, 0.8]), ([1, 1, 1], [0, 1, 0])]

    def relabelled(before, after):
        pooled = before + after
        for chosen in itertools.combinations(range(6), 3):
            rest = [value for at, value in enumerate(pooled) if at not in chosen]
            yield Split.of(rest, [pooled[at] for at in chosen]).candidate_worse

    totals = list(map(sum, itertools.product(*itertools.starmap(relabelled, cases))))
    splits = list(itertools.starmap(Split.of, cases))
    seen = sum(split.candidate_worse for split in splits)
    assert chance_of(splits) == pytest.approx(sum(total >= seen for total in totals) / len(totals))


@pytest.mark.parametrize("share", [1, 1 / 20, 1 / 1000])
@pytest.mark.parametrize("count", [1, 2, 5, 11, 400])
def test_a_steady_break_is_confirmed_in_a_suite_of_any_size(count, share):
    found = confirm(fell(count), Agent(lambda batch, _: batch.side == "baseline"), share=share)
    assert found["result"] == "regression"


def test_one_broken_case_is_found_among_forty_that_fell_by_chance():
    found = confirm(fell(41), Agent(lambda batch, case: batch.side == "baseline" or case != "33"), risen=40)
    assert (found["result"], confirmed(found)) == ("regression", ["33"])


def test_a_drop_that_does_not_repeat_costs_one_round():
    agent = Agent(lambda *_: 1)
    assert (confirm(fell(1), agent)["result"], agent.trials) == ("pass", 10)


@pytest.mark.parametrize(
    ("falls", "risen", "result"),
    [
        (fell(1), 0, "regression"),
        (fell(1), 3, "pass"),
        (fell(1, varied=True), 0, "pass"),
        (fell(1, stored=(1, 1, 1, 1, 0)), 3, "regression"),
        (fell(5), 2, "regression"),
    ],
)
def test_a_drop_on_both_sides_fails_unless_the_baseline_may_have_been_lucky(falls, risen, result):
    found = confirm(falls, Agent(lambda *_: 0), risen)
    assert found["result"] == result
    assert "on the baseline's code too" in (found["reasons"].get("ok") or found["warnings"][0])


def test_cases_that_came_and_went_in_the_anchor_show_that_the_agent_varies():
    step, drift, blank = Pairs(), Pairs(), confirming.skipped("b", 0, ["ok"])
    step.regressed = 1
    for drift.regressed, result in [(1, "regression"), (2, "pass")]:
        found = confirming.confirm(blank, fell(1), {"ok": step}, 100, 1, Agent(lambda *_: 0), {"ok": drift})
        assert found["result"] == result


def test_a_rise_is_the_drop_where_lower_is_better():
    scales = {"ok": Scale("lower", 0, float("inf"))}
    assert falls_of("0", scales, [trial(9)], [trial(3)]) == []
    agent = Agent(lambda batch, _: 3 if batch.side == "baseline" else 9)
    (case,) = confirm(falls_of("0", scales, [trial(3)], [trial(9)]), agent)["cases"]
    assert (case["baseline"], case["candidate"], case["confirmed"]) == (3, 9, True)


def test_an_unchanged_agent_with_a_continuous_score_keeps_within_the_budget_of_false_alarms():
    generator, red = random.Random(1), 0
    for _ in range(400):
        nights = [([trial(generator.random())], [trial(generator.random())]) for _ in range(4)]
        falls = [
            one for at, sides in enumerate(nights) for one in falls_of(str(at), {"ok": USUAL_SCALE}, *sides)
        ]
        red += confirm(falls, Agent(lambda *_: generator.random()), 4 - len(falls))["result"] == "regression"
    assert red / 400 <= confirming.CONFIRM_ALPHA


@pytest.mark.parametrize("value", ["ModuleNotFoundError: No module named 'old'", None])
def test_a_baseline_that_gives_no_answer_confirms_nothing(value):
    found = confirm(fell(1), Agent(lambda batch, _: value if batch.side == "baseline" else 0))
    assert found["result"] == "unconfirmed"


@pytest.mark.parametrize(
    ("worse", "better", "tolerance", "doubted"),
    [
        (0, 3, 0, False),
        (1, 0, 0, True),
        (1, 1, 0, True),
        (1, 15, 0, False),
        (9, 0, 0, False),
        (2, 0, 0.1, False),
        (3, 0, 0.1, True),
    ],
)
def test_a_score_is_in_doubt_if_cases_fell_and_the_test_found_nothing(worse, better, tolerance, doubted):
    pairs = Pairs()
    for sides in [(1, 0)] * worse + [(0, 1)] * better + [(1, 1)] * (20 - worse - better):
        pairs.add(*sides, binary=True)
    rows, _ = regression.step({"ok": pairs}, tolerance=tolerance, by_mean=False)
    assert confirming.in_doubt(rows, {"ok": pairs}, tolerance) == ["ok"] * doubted


def explain(changes, passes, cases=2):
    """Explain an agent that is given the candidate's changes which it runs with."""
    own = {"baseline": set(), "candidate": set(changes)}
    agent = Agent(lambda batch, _: passes(own.get(batch.side, set(batch.swapped))))
    found = explaining.explain(fell(cases), changes, agent)
    assert agent.trials <= explaining.most_trials(cases, len(changes))
    return found


@pytest.mark.parametrize("size", [1, 2])
def test_any_one_or_two_guilty_files_among_eight_are_named(size):
    for guilty in itertools.combinations(FILES, size):
        found = explain(FILES, lambda swapped, guilty=guilty: not swapped.issuperset(guilty))
        assert (found["cause"], found["items"]) == ("code", [change.name for change in guilty])


def test_a_config_key_is_named_and_swapped_by_its_path():
    found = explain([MODEL, *FILES], lambda swapped: MODEL not in swapped)
    assert (found["cause"], found["items"]) == ("config", ["llm.model"])
    before, after = (
        {"llm": {"model": "a", "heat": 0}, "old": 1},
        {"llm": {"model": "b", "heat": False}, "new": None},
    )
    assert list(explaining.changed_keys(before, after)) == [
        ("llm", "model"),
        ("llm", "heat"),
        ("old",),
        ("new",),
    ]
    mixed = explaining.mixed_config(before, after, (MODEL, Change(False, ("old",)), FILES[0]))
    assert (mixed, before["llm"]["model"]) == ({"llm": {"model": "b", "heat": 0}}, "a")


@pytest.mark.parametrize(("value", "cause"), [(0, "outside"), (1, "noise")])
def test_sides_that_agree_need_no_mixture(value, cause):
    found = explain(FILES, lambda _: value)
    assert (found["cause"], found["items"]) == (cause, [])


def test_files_that_only_load_together_hide_no_other_file_and_leave_their_own_guilt_unknown():
    def passes(swapped, guilty):
        if (FILES[0] in swapped) != (FILES[7] in swapped):
            raise DoesNotLoad("ImportError")
        return guilty not in swapped

    assert explain(FILES, lambda swapped: passes(swapped, FILES[2]))["items"] == ["c.py"]
    found = explain(FILES, lambda swapped: passes(swapped, FILES[0]))
    assert (found["cause"], found["items"], found["files"]) == ("unknown", [], ["a.py", "h.py"])
    assert found["ruled_out"][-1].startswith("6 other changes: b.py, c.py")


def test_a_search_that_cannot_go_on_says_what_it_has_ruled_out():
    def passes(swapped):
        if len(swapped) == 2:
            raise CannotRun("No money.")
        return FILES[0] not in swapped

    found = explain(FILES, passes)
    assert (found["cause"], len(found["files"]), len(found["ruled_out"])) == ("unknown", 4, 2)
    assert explain(FILES, lambda swapped: len(swapped) < 8)["cause"] == "unknown"


def test_a_flaky_agents_innocent_file_is_seldom_blamed():
    generator = random.Random(1)
    named = [
        explain(FILES, lambda swapped: generator.random() < (0.1 if FILES[5] in swapped else 0.85), 3)[
            "items"
        ]
        for _ in range(200)
    ]
    assert named.count(["f.py"]) >= 170
    assert sum(bool(items) and "f.py" not in items for items in named) <= 4
