import pytest

from evalfleet import scorers


def test_latency_and_cost_limits():
    assert [scorers.latency_limit(2)(seconds).value for seconds in (2, 2.001)] == [True, False]
    limit = scorers.cost_limit(0.3)
    assert [limit({"cost_usd": usd}).value for usd in (0, 0.1 + 0.2, 0.31)] == [True, True, False]
    for llm_calls, cause in [(1, "no price"), (0, "no model call was recorded")]:
        with pytest.raises(ValueError, match=cause):
            limit({"cost_usd": None, "llm_calls": llm_calls})
