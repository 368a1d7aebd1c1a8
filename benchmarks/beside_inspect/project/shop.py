"""An agent that knows neither tool. Its model has it look an order up three times, and then refund it."""

import json
import os

import httpx
from openai import AsyncOpenAI

QUESTIONS = [f"Refund order {number}" for number in range(20)]


def look_up(order):
    if order == os.environ.get("FATAL_ORDER"):
        os._exit(1)
    return "delivered"


def refund(order):
    return httpx.post(f"{os.environ['PAYMENTS_URL']}/refunds", json={"order": order}).text


TOOLS = {"look_up": look_up, "refund": refund}
PARAMETERS = {"type": "object", "properties": {"order": {"type": "string", "description": "Its id"}}}
SCHEMAS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": PARAMETERS}}
    for name in TOOLS
]


async def answer(question, model="gpt-4o-mini"):
    messages = [{"role": "user", "content": question}]
    async with AsyncOpenAI() as client:
        while True:
            reply = await client.chat.completions.create(model=model, messages=messages, tools=SCHEMAS)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.to_dict())
            for call in message.tool_calls:
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
