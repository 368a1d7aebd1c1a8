"""Stubs, `allow` and the record of calls, for agents that never import evalfleet."""

import json
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import Project, free_port, wait_until
from tests.support.outside_world import OutsideWorld, script

pytestmark = pytest.mark.framework

EVAL = """
    from agent import agent
    from evalfleet import Eval, scorers

    async def close(ticket, case):
        return f"closed {ticket} in {case.id}"

    stubs = {
        "send_refund": lambda order_id, amount: f"refunded {amount}",
        "with_agents.close": close,
        "with_langchain.close": close,
        "with_pydantic.close": close,
        "cancel_order": "cancelled",
        "add_note": "noted",
        "delete_customer": lambda customer_id, hard: f"deleted {customer_id} {hard}",
        "void_invoice": "voided",
        "wire_money": "wired",
        "never_used": None,
    }
    scores = [scorers.tool_used("ship"), scorers.forbidden_tools("ship")]
    allow = ["search_docs", "tag_customer"]
    tools = Eval("tools", data="cases.jsonl", task=agent, scores=scores, stubs=stubs, allow=allow, timeout_s=100)

    if __name__ == "__main__":
        tools.run(concurrency=4)
"""
# Each call, with the result that is recorded and whether a stub gave it.
CALLS = [
    ("look_up", {"order_id": "A1"}, "A1 is delivered", False),
    ("close_ticket", {"ticket": 7}, "closed 7 in {case}", True),
    ("cancel_order", {"order_id": "A1"}, "cancelled", True),
    ("search_docs", {"query": "mugs"}, "allowed/search_docs", False),
    ("send_refund", {"order_id": "A1"}, "refunded 1.5", True),
]
MCP_CALLS = [
    ("find_customer", {"email": "a@example.com"}, "read/find_customer", False),
    ("tag_customer", {"tag": "new"}, "allowed/tag_customer", False),
    ("delete_customer", {"customer_id": "C1"}, "deleted C1 False", True),
]
FRAMEWORKS = ["agents", "langchain", "pydantic"]
LOOPS = [f"{framework} {form}" for framework in FRAMEWORKS for form in ("plain", "streamed")]
MCP_LOOPS = ["agents stdio", "agents http", "pydantic http"]
PROVIDERS = [
    f"ask_{name} {stream}" for name in ("claude", "bedrock", "openai", "gemini", "ollama") for stream in "ny"
]
REFUND, MERGE = ("send_refund", {"order_id": "A1"}), ("merge_customers", {"ids": ["C1"]})
CASES = {
    **{loop: [*loop.split(), script(*(call[:2] for call in CALLS))] for loop in LOOPS},
    **{loop: [*loop.split(), script(*(call[:2] for call in MCP_CALLS))] for loop in MCP_LOOPS},
    **{f"{name} blocked": [name, "plain", script(("send_mail", {"to": "a"}))] for name in FRAMEWORKS},
    **{f"{name} merge": [name, "http", script(MERGE)] for name in ("agents", "pydantic")},
    **{f"{name} fails": [name, "plain", script(("fail", {"why": "no"}))] for name in ("agents", "langchain")},
    **{ask: ["by_hand", ask[:-2], script(("ship", {"far": True})), ask[-1] == "y"] for ask in PROVIDERS},
    "custom": ["agents", "plain", script(("add_note", "hello"))],
    "handoff": ["agents", "team", script(("transfer_to_support", {}), REFUND)],
    "sub-agent": ["agents", "team", script(("ask_support", {"input": script(REFUND)}))],
    "structured": ["pydantic", "structured", script(("final_result", {"text": "hello"}))],
    "function": ["by_hand", "loop", script(("void_invoice", {"invoice_id": "I1"}))],
    "unheld": ["by_hand", "loop", script(("wire_money", {}))],
    "unrecorded": ["by_hand", "loop", script(("ship", {}))],
    "unstubbed": ["by_hand", "loop", script(("ship", {"far": True}))],
    "session": ["by_hand", "mcp", MCP_CALLS[-1][:2]],
    "session merge": ["by_hand", "mcp", MERGE],
}


def prepare(project, world):
    shutil.copytree(Path(__file__).with_name("project"), project.root, dirs_exist_ok=True)
    project.write("tools_eval.py", EVAL)
    project.write_jsonl("cases.jsonl", [{"id": name, "input": given} for name, given in CASES.items()])
    project.start("crm_server.py", world.env["API"], port := free_port(), program=sys.executable)
    project.env |= world.env | {"MCP_URL": f"http://127.0.0.1:{port}/mcp"}

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening, "the MCP server")


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    with Project(folder) as project, OutsideWorld(folder) as world:
        prepare(project, world)
        project.python("agent.py")
    return world


@pytest.fixture(scope="module", params=["command", "Eval.run with no instrumentor"])
def ran(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    with Project(folder) as project, OutsideWorld(folder) as world:
        prepare(project, world)
        if request.param == "command":
            project.run("run", "tools_eval.py", "--concurrency", "4", code=1)
        else:
            project.python("tools_eval.py", env={"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "*"})
        yield SimpleNamespace(
            results=project.results(), world=world, report=project.read("show", "latest", code=None)
        )


def recorded(result):
    return [(call["name"], call["args"], call["result"], call["stubbed"]) for call in result["tool_calls"]]


def test_outside_an_eval_every_tool_acts_and_inside_one_none_does(ran, outside):
    assert outside.reached() == {
        *(
            "send_refund",
            "close_ticket",
            "cancel_order",
            "send_mail",
            "add_note",
            "void_invoice",
            "wire_money",
        ),
        *("ship", "delete_customer", "merge_customers"),
    }
    assert ran.world.reached() == set()
    assert ran.world.reached("/allowed/") == {"search_docs", "tag_customer"}


def test_the_model_sees_the_same_schemas(ran, outside):
    inside, plain = ({json.dumps(tools) for tools in world.offered} for world in (ran.world, outside))
    assert inside == plain


@pytest.mark.parametrize("loop", LOOPS + MCP_LOOPS)
def test_each_call_is_recorded_once_and_the_model_hears_the_stub(ran, loop):
    result, calls = ran.results[loop], CALLS if loop in LOOPS else MCP_CALLS

    assert (result["outcome"], result["error"]) == ("ok", None)
    assert recorded(result) == [
        (name, args, value.format(case=loop), stubbed) for name, args, value, stubbed in calls
    ]
    assert calls[-1][2] in result["output"]
    assert result["usage"]["tool_calls"] == len(calls)
    assert result["tool_calls"][-1]["defaults"] in ({"amount": 1.5}, {"hard": False})


def test_handoffs_sub_agents_and_other_kinds_of_tool(ran):
    refund = (*REFUND, "refunded 1.5", True)
    assert recorded(ran.results["handoff"]) == [refund]
    assert recorded(ran.results["sub-agent"]) == [
        ("ask_support", {"input": script(REFUND)}, refund[2], False),
        refund,
    ]
    assert recorded(ran.results["custom"]) == [("add_note", {"input": "hello"}, "noted", True)]
    assert recorded(ran.results["function"]) == [("void_invoice", {"invoice_id": "I1"}, "voided", True)]
    assert recorded(ran.results["session"]) == MCP_CALLS[-1:]
    assert ran.results["session"]["output"] == {"result": "deleted C1 False"}
    for name in ("handoff", "structured"):
        assert ran.results[name]["scores"]["tool_used:ship"] == 0


def test_a_failure_that_the_framework_handles_is_recorded_as_one(ran):
    for name in ("agents fails", "langchain fails"):
        [call] = ran.results[name]["tool_calls"]
        assert (ran.results[name]["outcome"], call["error"][-4:]) == ("ok", ": no")


@pytest.mark.parametrize("name", [*(f"{name} blocked" for name in FRAMEWORKS), "unstubbed"])
def test_a_block_names_the_tool_and_the_line(ran, name):
    result, tool = ran.results[name], "ship" if name == "unstubbed" else "send_mail"
    url = f"{ran.world.env['API']}/real/{tool}"

    assert result["outcome"] == "blocked"
    assert result["blocks"] == [
        {"destination": f"POST {url}", "tool": tool, "line": "shop.py:8", "stub": tool, "allow": url}
    ]
    assert all("SideEffectBlocked" in call["error"] for call in result["tool_calls"])


@pytest.mark.parametrize("name", ["agents merge", "pydantic merge", "session merge"])
def test_an_mcp_tool_that_is_not_read_only_is_blocked(ran, name):
    [block], [call] = ran.results[name]["blocks"], ran.results[name]["tool_calls"]

    assert (ran.results[name]["outcome"], call["args"]) == ("blocked", MERGE[1])
    assert (block["destination"], block["stub"], block["allow"]) == (
        "MCP tool merge_customers",
        MERGE[0],
        MERGE[0],
    )
    assert block["line"].startswith(("with_", "by_hand.py:"))


def test_a_stub_that_would_not_answer_blocks_the_trial_first(ran):
    result = ran.results["unheld"]
    assert result["outcome"] == "blocked" and "asked for wire_money" in result["error"]


def test_where_no_call_is_recorded_scorers_get_the_models_requests(ran):
    result = ran.results["unrecorded"]
    assert (result["outcome"], result["scores"]) == ("ok", {"forbidden_tools:ship": 0})
    assert "asked for ship" in result["scorer_errors"]["tool_used:ship"]
    for ask in PROVIDERS:
        defaults = {"defaults": {"far": False}} if "claude" in ask else {}
        assert ran.results[ask]["tool_requests"] == [{"name": "ship", "args": {"far": True}, **defaults}], ask


def test_the_report_says_what_to_paste_and_which_stubs_were_idle(ran):
    report = " ".join(ran.report.stdout.split())

    assert f"3 trials POST {ran.world.env['API']}/real/send_mail in send_mail, at shop.py:8" in report
    assert '"merge_customers": "ok"' in report and "allow=[" in report
    assert "Stubs never called: never_used, wire_money" in report
