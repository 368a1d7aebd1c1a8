"""A support agent with two tools."""

import json
from pathlib import Path

import httpx
import shop

PROMPT = Path(__file__).with_name("prompt.txt").read_text()
_CLIENT = httpx.Client(trust_env=False, verify=False, timeout=60)  # The model is on loopback, without TLS.


def ask(url, model, messages):
    reply = _CLIENT.post(f"{url}/chat/completions", json={"model": model, "messages": messages})
    return reply.raise_for_status().json()["choices"][0]["message"]


class Chat:
    def __init__(self, url, model):
        self._url, self._model = url, model
        self._messages = [{"role": "system", "content": PROMPT}]

    def reply(self, messages):
        self._messages.append(messages[-1])
        while True:
            self._messages.append(said := ask(self._url, self._model, self._messages))
            if not said.get("tool_calls"):
                return said["content"]
            for call in said["tool_calls"]:
                tool = getattr(shop, call["function"]["name"])
                result = tool(**json.loads(call["function"]["arguments"]))
                self._messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}
                )
