"""A limit on cost that meets a call of unknown price."""

import pytest

from evalfleet_registry.store.scheduling.unpriced import unseen_models
from tests.support.model_apis import ModelApis

EVAL = """
    import json, os, urllib.request
    from evalfleet import Budget, Eval

    def ask(model):
        body = json.dumps({"model": model, "messages": [{"role": "user", "content": f"case:{model};"}]})
        urllib.request.urlopen(os.environ["MODEL_APIS"] + "/v1/chat/completions", body.encode()).read()
        return 1

    def judged(output):
        return ask("my-judge")

    def declare(name, **options):
        models = ["gpt-4o-mini", "my-model", "my-model", "gpt-4o-mini"]
        cases = [{"id": str(n), "input": model} for n, model in enumerate(models)]
        return Eval(name, data=cases, task=ask, **{"scores": [], **options})

    plain = declare("plain")
    budgeted = declare("budgeted", budget=Budget(max_cost_usd=1), scores=[judged])
    priced = declare("priced", prices={"my-model": {"input": 1, "output": 1}}, scores=[judged])

    if __name__ == "__main__":
        budgeted.run(concurrency=1)
"""


@pytest.fixture
def apis(project):
    project.write("capped.py", EVAL)
    with ModelApis() as apis:
        project.env["MODEL_APIS"] = apis.url
        yield apis


def test_the_first_call_of_unknown_price_pauses_a_capped_run_once(project, apis):
    ran = project.run("run", "capped.py:plain", "--max-cost", "5", "--concurrency", "1", code=3)
    assert 'so --max-cost cannot limit it. Add prices={"my-model": {"input"' in ran.stdout
    assert project.read_json("show", "latest")["progress"]["done"] == 2
    assert apis.served["my-model"]["llm_calls"] == 1

    resumed = project.run("resume", "latest", "--concurrency", "1")
    assert "The cost of my-model is unknown" in resumed.stderr
    assert apis.served["my-model"]["llm_calls"] == 2


def test_a_cap_covers_a_judge_and_a_price_lets_the_agent_through(project, apis):
    paused = project.json("run", "capped.py:priced", "--max-cost", "5", code=3)["paused"]
    assert paused.startswith("The cost of my-judge is unknown")
    assert project.json("resume", "latest")["status"] == "completed"


def test_a_budget_pauses_for_the_agents_model_alone_in_the_calling_process_too(project, apis):
    said = project.python("capped.py", code=1).stderr
    assert "is paused. The cost of my-model is unknown, so Budget(max_cost_usd=...) cannot limit it" in said
    assert apis.served["my-model"]["llm_calls"] == 1


@pytest.mark.parametrize(
    ("outcome", "tokens", "known_of_model", "known_usd", "is_unseen"),
    [
        ("error", 5, 0, 1, True),
        ("ok", 5, 0.1, 1, False),  # One of its calls had a price.
        ("ok", 0, 0, 0, True),
        ("ok", 0, 0, 1, False),
        ("timeout", 0, 0, 0, False),
    ],
)
def test_a_call_that_was_cut_off_is_no_sign_of_a_missing_price(
    outcome, tokens, known_of_model, known_usd, is_unseen
):
    own = {"input_tokens": tokens, "output_tokens": 0, "cost_usd": None, "known_cost_usd": known_of_model}
    trial = {"outcome": outcome, "usage": {"models": {"m": own}}}
    assert unseen_models([trial], True, known_usd) == ({"m"} if is_unseen else set())
