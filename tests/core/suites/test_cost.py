"""What a suite cost in all."""

from evalfleet_core.suites.cost import fresh_trials_of, spent_by_suite
from evalfleet_core.suites.model import public_suite
from tests.support.suites import Arm, right, suite_of


def test_a_suites_cost_has_its_fresh_trials_and_its_baselines_rescores():
    confirmed = Arm("small", right(5, 10), 0.01)
    confirmed.experiment["verdict"]["confirmation"] = {"trials": 6, "cost_usd": 0.06}
    explained = Arm("large", right(9, 10), 0.1, explanation={"trials": 4, "cost_usd": 0.4})
    suite = suite_of(confirmed, explained) | {"rescores_usd": 2}

    assert fresh_trials_of(suite["experiments"]) == (10, 0.46)
    assert spent_by_suite(suite) == "$3.5600"
    assert "rescores_usd" not in public_suite(suite)
