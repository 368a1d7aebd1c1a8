"""A tool-calling loop on the openai SDK. The loop runs its tools itself, so both are marked with `@tool`."""

import json

from openai import OpenAI

from evalfleet import tool

INSTRUCTIONS = "You answer customers of a shop. Look an order up before you refund it."
ORDERS = {"A100": {"arrives": "Friday", "total": 25.0}, "A200": {"arrives": "delivered", "total": 40.0}}


@tool
def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    return ORDERS[order_id]


@tool(side_effect=True)
def issue_refund(order_id: str, amount: float) -> dict:
    """Pay a customer back."""
    raise RuntimeError("In production this would move money.")


def described(function, **types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    about = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": about}


TOOLS = {"lookup_order": lookup_order, "issue_refund": issue_refund}
SCHEMAS = [
    described(lookup_order, order_id="string"),
    described(issue_refund, order_id="string", amount="number"),
]


def build_agent(**connection):
    client = OpenAI(**connection)

    def answer(question):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
        while True:
            completion = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=SCHEMAS)
            message = completion.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.to_dict())
            for call in message.tool_calls:
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})

    return answer
