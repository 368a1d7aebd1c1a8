"""Chats about orders, with five scores."""

import os

from agent import Chat
from scripted_model import PRICES, luck, server

from evalfleet import Eval, Score, conversation, per_trial, scorers


def new_chat(session_id, case):
    return Chat(server.url, case.config["model"]).reply


def look_up(order_id, case):
    number = int(order_id[1:])
    if os.environ.get("MONTH_OUTAGE") and number % 9 == 0:
        raise ConnectionError(f"The warehouse did not answer about {order_id}")
    is_lost = number == 101 or (number % 7 == 3 and luck(order_id, case.trial) < 0.25)
    return {"status": "unknown" if is_lost else "shipped", "paid": 20 + number % 50}


def refund(order_id, amount):
    return {"status": "queued"}


def asks_first(output):
    return output["replies"][0].endswith("?")


def brief(output):
    return len(output["replies"][-1].split()) <= 20


def policy(output, tool_calls):
    if not any(call["name"] == "refund" for call in tool_calls):
        return None
    named = "returns policy" in output["replies"][-1]
    return Score(named, comment=None if named else "It refunded without a word on the returns policy.")


support = Eval(
    "support",
    dataset="support-chats",
    task=conversation(per_trial(new_chat)),
    scores=[
        scorers.answer_contains,
        asks_first,
        brief,
        scorers.tool_arguments,
        policy,
    ],
    stubs={"shop.look_up": look_up, "shop.refund": refund},
    config={"model": "medium"},
    prices=PRICES,
    trials=2,
)
