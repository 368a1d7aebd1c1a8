"""Evaluates an agent written with the openai SDK, against a scripted model that needs no key.

evalfleet run examples/openai_tools/support_eval.py
"""

from support_agent import build_agent

from evalfleet import Budget, Eval, scorers
from evalfleet.testing import Reply, ScriptedServer


def asks_for(name, **args):
    return Reply(tool_calls=[{"name": name, "args": args}])


model = ScriptedServer(
    {
        "A100": [asks_for("lookup_order", order_id="A100"), "It arrives on Friday."],
        "A200": [
            asks_for("lookup_order", order_id="A200"),
            asks_for("issue_refund", order_id="A200", amount=40.0),
            "Your refund is on its way.",
        ],
    }
)

support = Eval(
    "openai_tools",
    data="cases.jsonl",
    task=build_agent(base_url=model.url, api_key="unused"),
    scores=[scorers.answer_contains, scorers.tool_choice, scorers.tool_arguments],
    stubs={"issue_refund": {"status": "queued"}},
    budget=Budget(max_steps=10),
)
