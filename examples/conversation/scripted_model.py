"""A few rules in place of a model, so that the example needs no key."""

import json
import re

from evalfleet.testing import Reply


def script(messages):
    said = " ".join(message["content"] for message in messages if message["role"] == "user")
    order_id = re.findall(r"\b[A-Z]\d+\b", said)[-1]
    last = messages[-1]
    if last["role"] == "tool":
        return f"The status is: {json.loads(last['content'])['status']}."
    if "money back" in last["content"]:
        return f"Shall I refund order {order_id}?"
    name = "refund" if last["content"].startswith("Yes") else "order_status"
    return Reply(tool_calls=[{"name": name, "args": {"order_id": order_id}}])
