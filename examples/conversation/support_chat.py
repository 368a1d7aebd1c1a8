"""The agent: one object for each customer's chat, which remembers what was said."""

import json
import os

from billing import order_status, refund
from openai import OpenAI

from evalfleet import rate_limit

PROMPT = "You help a shop's customers with their orders. Ask for confirmation before you refund."
TOOLS = {"order_status": order_status, "refund": refund}
PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
SCHEMAS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in TOOLS]


class SupportChat:
    def __init__(self, base_url, model, session_id):
        self.client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "unused"))
        self.model = model
        self.session_id = session_id
        self.messages = [{"role": "system", "content": PROMPT}]

    def reply(self, text):
        self.messages.append({"role": "user", "content": text})
        while True:
            with rate_limit("model", requests_per_s=20):
                completion = self.client.chat.completions.create(
                    model=self.model, messages=self.messages, tools=SCHEMAS, user=self.session_id
                )
            message = completion.choices[0].message
            self.messages.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
                self.messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
