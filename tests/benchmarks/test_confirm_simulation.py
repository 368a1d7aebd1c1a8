"""The rates that docs/reference/statistics.md gives, on fewer nights."""

import pytest

from benchmarks import confirm_simulation
from benchmarks.confirm_simulation import Row, simulate


@pytest.mark.parametrize("cases", [10, 20, 50])
@pytest.mark.parametrize("agent", ["0.8", "spread"])
def test_an_unchanged_flaky_agent_is_seldom_red(agent, cases):
    assert simulate(Row(agent, cases), nights=250, seed=1)[0] <= 0.05


def test_a_suite_of_small_flaky_evals_is_as_seldom_red_as_one():
    red, unconfirmed, _ = simulate(Row("0.8", 10, suite=10), nights=100, seed=1)
    assert red <= 0.05 < 0.5 < unconfirmed


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize(("cases", "broken"), [(10, 1), (30, 5), (2000, 5)])
def test_a_steady_agents_broken_cases_are_always_red(cases, broken, outside):
    assert simulate(Row("steady", cases, broken, outside), nights=3, seed=1)[0] == 1


def test_it_prints_a_row_for_each_agent(capsys):
    confirm_simulation.main(["--nights", "1"])
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(confirm_simulation.ROWS)
