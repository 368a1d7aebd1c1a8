"""The agent: it answers a customer, and changes their orders for real."""

import json
import os

from openai import OpenAI
from shop import query

PROMPT = (
    "You help a shop's customers. Ask for the order's id, and look the order up before you change it. "
    "An order that has shipped cannot be changed."
)
STATEMENTS = {
    "get_order": "select * from orders where id = :id",
    "cancel_order": "update orders set status = 'cancelled' where id = :id returning *",
    "change_address": "update orders set address = :address where id = :id returning *",
}


def schema(name, sql):
    properties = {key: {"type": "string"} for key in ("id", "address") if f":{key}" in sql}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [schema(name, sql) for name, sql in STATEMENTS.items()]


def reply(messages, database, base_url, model):
    messages = [{"role": "system", "content": PROMPT}, *messages]
    with OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "unused")) as client:
        while True:
            answer = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
            message = answer.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                rows = query(database, STATEMENTS[call.function.name], json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(rows)})
