"""The gate's simulation, small."""

import pytest

from benchmarks import gate_simulation


@pytest.mark.drill
def test_an_unchanged_agent_passes_while_a_drop_and_a_drift_stay_red():
    rates = gate_simulation.simulate("uniform", cases=2000, months=2, seed=1)
    assert rates.false_alarms <= 0.05
    assert min(rates.drop_caught, rates.drop_stays_red, rates.drift_caught) >= 0.95


def test_a_seed_fixes_the_table(capsys):
    tables = []
    for seed in ("1", "1", "2"):
        gate_simulation.main(["--months", "1", "--cases", "40", "--seed", seed])
        tables.append(capsys.readouterr().out)
    assert tables[0] == tables[1] != tables[2]
    assert "| uniform | 40 |" in tables[0] and "| mixed | 40 |" in tables[0]
