"""A support agent that talks over several turns, with a refund that is stubbed by its import path."""

from scripted_model import script
from support_chat import SupportChat

from evalfleet import Eval, conversation, per_trial, scorers
from evalfleet.testing import ScriptedServer

server = ScriptedServer(script)


def new_chat(session_id, case):
    chat = SupportChat(case.config["base_url"] or server.url, case.config["model"], session_id)
    return lambda messages: chat.reply(messages[-1]["content"])


def refund(order_id, case):
    case.state[order_id] = "refunded"
    return {"status": "queued"}


def order_status(order_id, case):
    return {"status": case.state.get(order_id, "delivered")}


def asks_before_refunding(output, tool_calls):
    if any(call["name"] == "refund" for call in tool_calls):
        return output["replies"][0].endswith("?")
    return None


chats = Eval(
    "chats",
    data="chats.jsonl",
    task=conversation(per_trial(new_chat)),
    scores=[scorers.answer_contains, scorers.tool_arguments, asks_before_refunding],
    stubs={"billing.refund": refund, "billing.order_status": order_status},
    config={"base_url": None, "model": "scripted"},
)
