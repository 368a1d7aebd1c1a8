"""A few rules in place of the two models, so that the example needs no key."""

import json
import re

from evalfleet.testing import Reply


def script(messages):
    person = re.search(r"\{.*\}", messages[0]["content"])
    return customer(json.loads(person[0]), messages) if person else assistant(messages)


def customer(person, messages):
    if len(messages) == 2:
        return f"Hello, I want {person['wants']}."
    return f"It is {person['order']}." if messages[-1]["content"].endswith("?") else "[END]"


def assistant(messages):
    wish, last = messages[1]["content"], messages[-1]
    if last["role"] == "user":
        order_id = re.search(r"\b[A-Z]\d+\b", last["content"])
        return calling("get_order", id=order_id[0]) if order_id else "Which order is it?"
    [order] = json.loads(last["content"])
    if messages[-2]["tool_calls"][0]["function"]["name"] != "get_order":
        return "That is done."
    if order["status"] == "shipped":
        return "I am sorry, but it has shipped."
    if address := re.search(r"sent to (.*)\.", wish):
        return calling("change_address", id=order["id"], address=address[1])
    return calling("cancel_order", id=order["id"])


def calling(name, **args):
    return Reply(tool_calls=[{"name": name, "args": args}])
