"""The search for sick workers, on simulated fleets."""

import pytest

from benchmarks import health_simulation
from benchmarks.health_simulation import HEALTHY, SICK, simulate


@pytest.mark.parametrize("name", HEALTHY)
def test_an_agents_own_failures_get_no_second_chance(name):
    for experiments, trials in ((20, 6), (1, 700)):
        totals = simulate(HEALTHY[name], experiments, trials, seed=1)
        assert (totals.second_chances, totals.healthy_excluded) == (0, 0)
    assert totals.own_failures


@pytest.mark.parametrize("name", [name for name in SICK if "half" not in name])
def test_a_worker_that_fails_every_trial_costs_no_result(name):
    totals = simulate(SICK[name], 2, 500, seed=1)
    assert totals.sick_excluded == (6 if name.startswith("Three") else 2)
    assert (totals.charged, totals.second_chances, totals.healthy_excluded) == (0, 0, 0)


def test_the_agents_failures_on_a_half_sick_worker_stand():
    totals = simulate(SICK["One fails half, and the agent is 20% flaky"], 3, 500, seed=1)
    assert totals.sick_excluded
    assert (totals.second_chances, totals.healthy_excluded) == (0, 0)


def test_the_table_has_a_row_for_each_scenario(capsys):
    health_simulation.main(["--experiments", "1", "--trials", "20"])
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(HEALTHY) + len(SICK)
