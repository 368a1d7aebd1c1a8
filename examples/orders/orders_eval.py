"""Does the support agent call the right tools, and tell the customer the right thing?

evalfleet run examples/orders/orders_eval.py
"""

from support_agent import agent

from evalfleet import Eval, Score, scorers


def no_unwanted_refund(tool_calls, expected):
    wanted = [call["args"] for call in expected["tools"] if call["name"] == "issue_refund"]
    for call in tool_calls:
        if call["name"] == "issue_refund" and call["args"] not in wanted:
            return Score(0, comment=f"Refunded {call['args']['order_id']}, which nobody asked for.")
    return Score(1)


orders = Eval(
    "orders",
    data="cases.jsonl",
    task=agent,
    scores=[scorers.answer_contains, scorers.tool_choice, scorers.tool_arguments, no_unwanted_refund],
    stubs={"issue_refund": lambda order_id, amount: {"status": "queued"}},
)
