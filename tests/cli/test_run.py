"""One run of an eval that uses most of what `Eval` offers, read back with every command."""

from collections import Counter

import pytest

from tests.support import Project

EVAL = """
    import asyncio, os, pathlib, sys
    from evalfleet import Eval, Score, scorers, tool

    print("printed at import")

    @tool
    async def lookup_order(order_id, verbose=False):
        if order_id == "missing":
            raise LookupError("no such order")
        return {"id": order_id}

    @tool(side_effect=True)
    def issue_refund(order_id, amount):
        raise AssertionError("the real body ran")

    async def agent(order_id, case):
        print("printed by the agent")
        print("complained by the agent", file=sys.stderr)
        os.write(1, b"written to the descriptor\\n")
        await asyncio.sleep(3600 if order_id == "slow" else 0)
        await lookup_order(order_id)
        receipt = issue_refund(order_id, amount=5)
        prompt = pathlib.Path(__file__).with_name("prompt.txt").read_text()
        seen = [case.id, case.trial, case.metadata, case.config, len(prompt)]
        return {"answer": f"Refund {receipt['status']}", "seen": seen}

    async def judge(output, usage, duration_s):
        return {"brief": Score(0.5, comment="could be shorter"), "counted": usage["tool_calls"] == 2}

    def explained(error):
        return error is None or "no such order" in str(error)

    orders = Eval(
        "orders",
        data="../data/cases.json",
        task=agent,
        scores=[scorers.answer_contains, scorers.tool_used("lookup_order"), judge, explained],
        stubs={"issue_refund": {"status": "queued"}},
        config={"model": "small", "temperature": 1},
        files=["evals/prompt.txt"],
        timeout_s=2,
    )
"""
CASES = """[
    {"id": "found", "input": "A1", "expected": "QUEUED", "metadata": {"big": 9007199254740993}},
    {"id": "missing", "input": "missing", "expected": "queued"},
    {"id": "slow", "input": "slow", "expected": "queued"},
    {"id": "past the limit", "input": "A2", "expected": "queued"}
]"""
PROMPT_SIZE = 1_500_000


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("orders")) as project:
        project.write("pyproject.toml", "")
        project.write("evals/orders.py", EVAL)
        project.write("evals/prompt.txt", "x" * PROMPT_SIZE)
        project.write("data/cases.json", CASES)
        yield project


@pytest.fixture(scope="module")
def run(project):
    flags = [
        "--trials",
        2,
        "--limit",
        3,
        "--set",
        "model=large",
        "--set",
        "temperature=0.5",
        "--max-errors",
        4,
    ]
    return project.run("run", "evals/orders.py", *flags, "--json")


@pytest.fixture(scope="module")
def results(project, run):
    return {(result["case_id"], result["trial"]): result for result in project.export()}


def test_standard_output_is_one_json_document_whatever_the_agent_prints(run):
    assert run.json["status"] == "completed"
    assert run.json["progress"] == {"done": 6, "total": 6}
    assert run.json["summary"]["outcomes"] == {"ok": 2, "error": 2, "timeout": 2}
    assert "\x1b" not in run.stderr, "Terminal codes were written to a file."


def test_the_agent_sees_its_case_config_and_named_files(results):
    config = {"model": "large", "temperature": 0.5}
    for trial in (0, 1):
        seen = results["found", trial]["output"]["seen"]
        assert seen == ["found", trial, {"big": 9007199254740993}, config, PROMPT_SIZE]


def test_calls_are_recorded_with_their_arguments_results_and_errors(results):
    lookup, refund = results["found", 0]["tool_calls"]
    assert (lookup["name"], lookup["result"], lookup["stubbed"]) == ("lookup_order", {"id": "A1"}, False)
    assert refund == {
        "name": "issue_refund",
        "args": {"order_id": "A1", "amount": 5},
        "result": {"status": "queued"},
        "error": None,
        "stubbed": True,
    }
    [failed] = results["missing", 0]["tool_calls"]
    assert "no such order" in failed["error"]


def test_only_scorers_that_ask_for_the_error_score_a_failed_trial(results):
    assert results["found", 0]["scores"] == {
        "answer_contains": 1,
        "tool_used:lookup_order": 1,
        "brief": 0.5,
        "counted": 1,
        "explained": 1,
    }
    assert results["missing", 0]["scores"] == {"explained": 1}
    assert results["slow", 0]["outcome"] == "timeout"


def test_list_and_show_find_the_experiment(project, run):
    experiment_id = run.json["experiment_id"]
    [listed] = project.read_json("list")
    assert (listed["experiment_id"], listed["summary"]) == (experiment_id, run.json["summary"])
    shown = project.read("show", experiment_id[:-3]).stdout
    assert all(words in shown for words in ("answer_contains", "timeout", "no such order"))
    assert "experiment_nowhere" in project.read("show", "experiment_nowhere", code=2).stderr


def test_a_trace_holds_the_agent_its_tools_and_every_score_and_its_wait_in_the_queue(project, results):
    trace = project.read_json("trace", "latest", "found", "--trial", 1)
    assert trace["trace_id"] == results["found", 1]["trace_id"]
    assert len({result["trace_id"] for result in results.values()}) == 6
    spans = trace["spans"]
    names = {span["span_id"]: span["name"] for span in spans}
    scorers = ["answer_contains", "tool_used:lookup_order", "judge", "explained"]

    assert Counter((names.get(span["parent_span_id"]), span["name"]) for span in spans) == Counter(
        [
            (None, "eval.case"),
            ("eval.case", "eval.queue"),
            ("eval.case", "eval.task"),
            ("eval.task", "lookup_order"),
            ("eval.task", "issue_refund"),
            *(("eval.case", f"scorer.{name}") for name in scorers),
            *(("eval.case", f"score.{name}") for name in results["found", 1]["scores"]),
        ]
    )
    [root] = [span for span in spans if span["parent_span_id"] is None]
    [queue] = [span for span in spans if span["name"] == "eval.queue"]
    assert queue["start_ns"] < queue["end_ns"] == root["start_ns"]
    assert queue["attributes"]["messaging.message.id"].endswith(":found#1")
    assert [span["name"] for span in spans if span.get("links")] == []

    tree = project.read("trace", "latest", "found").stdout
    assert all(words in tree for words in ("lookup_order", "issue_refund", "stub", "brief"))
    assert f"worker {queue['attributes']['evalfleet.worker.id']}" in tree
