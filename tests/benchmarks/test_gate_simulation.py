"""The gate's simulation, small."""

from benchmarks import gate_simulation


def test_an_unchanged_agent_passes_and_a_two_point_drop_is_caught():
    rates = gate_simulation.simulate("uniform", cases=2000, nights=60, seed=1)
    assert rates.false_alarms <= 0.05
    assert rates.caught >= 0.95
    assert rates.per_case_false_alarms == 1


def test_a_seed_fixes_the_table(capsys):
    tables = []
    for seed in ("1", "1", "2"):
        gate_simulation.main(["--nights", "10", "--cases", "100", "--seed", seed])
        tables.append(capsys.readouterr().out)
    assert tables[0] == tables[1] != tables[2]
    assert "| uniform | 100 |" in tables[0] and "| mixed | 100 |" in tables[0]
