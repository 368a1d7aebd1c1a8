"""`examples/customer`, run as its page says."""

import shutil

import pytest

from tests.support import CHECKOUT


@pytest.mark.framework
def test_a_simulated_customer_is_scored_on_the_databases_final_state(project):
    shutil.copytree(CHECKOUT / "examples" / "customer", project.root, dirs_exist_ok=True)
    summary = project.json("run", "customer_eval.py")["summary"]
    assert (summary["stats"]["final_state"]["value"], summary["stats"]["final_state"]["scored"]) == (1, 6)
    assert (summary["usage"]["llm_calls"], summary["role_usage"]["user"]["llm_calls"]) == (
        2 * (4 + 4 + 3),
        6 * 3,
    )
    assert [turn["content"] for turn in project.export()[0]["output"]["transcript"]] == [
        "Hello, I want to cancel my order.",
        "Which order is it?",
        "It is A1.",
        "That is done.",
    ]

    # An agent that says the same, and changes nothing, is right only where nothing should change.
    agent = project.root / "shop_agent.py"
    agent.write_text(agent.read_text().replace("set status = 'cancelled'", "set status = status"))
    project.run("run", "customer_eval.py", "--trials", 1)
    scores = {case_id: row["scores"]["final_state"] for case_id, row in project.results().items()}
    assert scores == {"cancel": 0, "move": 1, "too-late": 1}
