"""The examples' agents, on the real libraries, against a scripted server that counts the tokens it reports."""

import shutil

import pytest

from tests.support import CHECKOUT

pytestmark = pytest.mark.framework

QUIET = {"LANGSMITH_TRACING": "false", "LOGFIRE_SEND_TO_LOGFIRE": "false"}
EXAMPLES = ["openai_tools", "pydantic_ai_agent", "langgraph_agent"]
CHECKED = """
    {prelude}
    import probe, sys
    from support_eval import model, support
    from evalfleet import Budget, Eval

    def served():
        probe.log(model.usage)

    def like_the_example(**options):
        return Eval("checked", data="cases.jsonl", task=support.task, stubs=support.stubs, **options)

    checked = like_the_example(scores=[*support.scores, served], budget=support.budget)

    def instrumented():
        from openai.resources.chat.completions import AsyncCompletions, Completions

        owners = [Completions, AsyncCompletions]
        if callbacks := sys.modules.get("langchain_core.callbacks"):
            owners.append(callbacks.BaseCallbackManager)
        if pydantic_ai := sys.modules.get("pydantic_ai"):
            # We read this private attribute to leave an agent's own instrumentation alone.
            assert pydantic_ai.Agent._instrument_default is False
        return [id(value) for owner in owners for value in vars(owner).values()]

    if __name__ == "__main__":
        untouched = instrumented()
        for budget in ({{"max_llm_calls": 2}}, {{"max_tool_calls": 1}}):
            before = model.usage["llm_calls"]
            results = like_the_example(scores=[], budget=Budget(**budget)).run().results
            ends = [[r["outcome"], r["usage"]["llm_calls"], len(r["tool_calls"])] for r in results]
            probe.log([*ends, model.usage["llm_calls"] - before], "budgets")
        model.usage.update(dict.fromkeys(model.usage, 0))
        assert checked.run().passed
        assert instrumented() == untouched
"""


def prepare(project, example, prelude=""):
    shutil.copytree(CHECKOUT / "examples" / example, project.root, dirs_exist_ok=True)
    project.write("checked.py", CHECKED.format(prelude=prelude))
    project.env |= QUIET


def check_latest(project, perfect=("answer_contains", "tool_choice", "tool_arguments")):
    summary = project.read_json("show", "latest")["summary"]
    served = max(project.calls(), key=lambda usage: usage["llm_calls"])
    assert served["llm_calls"] == 5
    assert {key: summary["usage"][key] for key in served} == served
    assert summary["usage"]["cost_usd"] > 0
    assert summary["usage"]["tool_calls"] == 3
    for name in perfect:
        assert summary["stats"][name]["value"] == 1

    spans = project.read_json("trace", "latest", "refund")["spans"]
    by_id = {span["span_id"]: span for span in spans}

    def under_the_agent(span):
        return span is not None and (
            span["name"] == "eval.task" or under_the_agent(by_id.get(span["parent_span_id"]))
        )

    inside = [span for span in spans if under_the_agent(span)]
    assert sum("gen_ai.usage.cost" in span["attributes"] for span in inside) >= 3
    assert any(span["name"].endswith("lookup_order") for span in inside)
    assert [s["name"] for s in inside if s["attributes"].get("evalfleet.tool.stubbed")] == ["issue_refund"]


@pytest.mark.parametrize("example", EXAMPLES)
def test_on_a_worker(project, example):
    prepare(project, example)
    project.run("run", "checked.py:checked")
    check_latest(project)


@pytest.mark.parametrize("example", EXAMPLES)
def test_in_the_calling_process_where_a_budget_also_refuses_the_next_call(project, example):
    prepare(project, example)
    project.python("checked.py")
    check_latest(project)
    assert project.calls("budgets") == [
        [["ok", 2, 1], ["over_budget", 2, 2], 4],
        [["ok", 2, 1], ["over_budget", 2, 1], 4],
    ]


def test_with_two_openinference_instrumentors_that_the_agent_switched_on(project):
    prelude = (
        "from openinference.instrumentation import langchain, openai; "
        "langchain.LangChainInstrumentor().instrument(); openai.OpenAIInstrumentor().instrument()"
    )
    prepare(project, "langgraph_agent", prelude)
    project.run("run", "checked.py:checked")
    check_latest(project, perfect=("answer_contains", "tool_choice"))
    assert [call["args"] for call in project.results()["refund"]["tool_calls"]] == [
        {"order_id": "A200"},
        {"order_id": "A200", "amount": 40.0},
    ]


def test_libraries_that_are_first_imported_inside_a_trial(project):
    prepare(project, "langgraph_agent")
    project.write(
        "late.py",
        """
        from evalfleet import Eval

        def agent(question):
            from support_eval import support
            return support.task(question)

        Eval("late", data=[{"input": "A100"}], task=agent, scores=[]).run()
        """,
    )
    project.python("late.py")
    [result] = project.export()
    assert result["usage"]["llm_calls"] == 2
    assert [(call["name"], call["args"]) for call in result["tool_calls"]] == [
        ("lookup_order", {"order_id": "A100"})
    ]
