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


@pytest.mark.drill
def test_an_unchanged_suite_of_twenty_is_seldom_red_and_a_broken_arm_fails_alone():
    rates = gate_simulation.simulate_suite("uniform", cases=100, months=4, seed=1, drop=0.3)
    assert max(rates.false_alarms, rates.others_failed) <= 0.05
    assert rates.drop_caught == 1
    unshared = gate_simulation.simulate_suite("uniform", cases=100, months=1, seed=1, share=1)
    assert unshared.false_alarms > 0.25


def test_a_suite_has_a_table_of_its_own(capsys, monkeypatch):
    monkeypatch.setattr(gate_simulation, "NIGHTS", 2)
    gate_simulation.main(["--suite", "--months", "1", "--cases", "40"])
    header, _, uniform, mixed = capsys.readouterr().out.splitlines()
    assert "One arm broken" in header and header.count("|") == uniform.count("|")
    assert uniform.startswith("| uniform | 40 |") and mixed.startswith("| mixed | 40 |")
