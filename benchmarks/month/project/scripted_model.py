"""A model that follows its prompt, and is right as often as its size allows."""

import json
import os
import random
import re

from evalfleet.testing import Reply, ScriptedServer

PRICES = {
    "small": {"input": 0.25, "output": 1.0},
    "medium": {"input": 1.0, "output": 4.0},
    "large": {"input": 5.0, "output": 20.0},
    "legacy": {"input": 3.0, "output": 12.0},
}


def luck(*about):
    """Return a number from 0 to 1 that is the same all night."""
    return random.Random(repr((os.environ.get("MONTH_NIGHT"), about))).random()


def _support(messages):
    prompt, last = messages[0]["content"], messages[-1]
    order_id = re.search(r"A\d+", messages[1]["content"])[0]
    number = int(order_id[1:])
    if last["role"] == "user" and len(messages) == 2:
        return {"tool_calls": [{"name": "look_up", "args": {"order_id": order_id}}]}
    order = json.loads(messages[3]["content"])
    if last["role"] == "user":
        if "refund" not in last["content"] or order["status"] == "unknown":
            return {"text": f"You are welcome. Order {order_id} is {order['status']}."}
        return {"tool_calls": [{"name": "refund", "args": {"order_id": order_id, "amount": order["paid"]}}]}
    if len(messages) == 4:
        return {"text": f"Order {order_id} is {order['status']}. Is there anything that I can do about it?"}
    text = f"Order {order_id} is refunded."
    if "returns policy" in prompt or number % 4 == 0:
        text += " Our returns policy gives you 30 days."
    if "Be brief" not in prompt and number % 2:
        text += " I am very sorry for the trouble, and I have told the warehouse so that it does not happen again."
    return {"text": text}


def _script(messages):
    if messages[0]["role"] == "system":
        return Reply(**_support(messages), input_tokens=900 + 150 * len(messages), output_tokens=60)
    return Reply(messages[0]["content"].rpartition("Say: ")[2], input_tokens=1400, output_tokens=120)


server = ScriptedServer(_script)
