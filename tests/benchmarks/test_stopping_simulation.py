"""The simulation of `--stop-early`, small."""

import pytest

from benchmarks import nights, stopping_simulation
from benchmarks.stopping_simulation import SCENARIOS, simulate
from evalfleet_core.gates.findings import CaseSide, FindingsBuilder


def test_the_simulations_pair_cases_as_the_registry_does():
    agent = nights.Agent("mixed", 200, seed=1)
    before, after = agent.night(), agent.night(0.02)
    builder = FindingsBuilder(nights.SCORES, nights.SCORES)
    for case in range(200):
        sides = (
            [
                {
                    "outcome": "ok",
                    "scores": dict(zip(nights.SCORES, values, strict=True)),
                    "scorer_errors": {},
                }
                for values in night[:, case].astype(float).tolist()
            ]
            for night in (before, after)
        )
        builder.add(str(case), *(CaseSide(trials, None) for trials in sides))
    for name, pairs in nights.against(
        "before", nights.means([before]), None, nights.means([after])
    ).step.items():
        assert pairs.state() | {"scale": 0} == pytest.approx(builder.scores[name].state() | {"scale": 0})


def test_a_third_of_the_trials_give_the_verdict():
    scenario = SCENARIOS["uniform, failures 10 times as slow"]
    unchanged, small, large = (simulate(scenario, drop, 100, seed=1) for drop in (0, 0.02, 0.1))
    assert unchanged.red <= 0.05 and small.red >= 0.95 and large.red == 1
    # The aim is 2,400, and the mean of 100 nights is known to about 200.
    assert max(unchanged.trials, small.trials) <= 2600 and large.trials <= 800


def test_it_prints_a_row_for_each_agent_and_drop(capsys):
    stopping_simulation.main(["--nights", "2"])
    assert len(capsys.readouterr().out.splitlines()) == 2 + 3 * len(SCENARIOS)
