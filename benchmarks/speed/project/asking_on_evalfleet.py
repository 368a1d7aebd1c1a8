"""A perfect agent, with default settings. On every second case it catches a provider's error and apologises."""

import functools
import json
from pathlib import Path

from asking import prompts

from evalfleet import Eval


@functools.cache
def client():
    import openai

    return openai.AsyncOpenAI()


async def agent(prompt):
    messages = [{"role": "user", "content": prompt}]
    try:
        reply = await client().chat.completions.create(model="gpt-4o-mini", messages=messages)
    except Exception:
        if int(prompt.split()[0]) % 2:
            raise
        return "Sorry, please try again later."
    return reply.choices[0].message.content


def cases():
    count = json.loads(Path(__file__).with_name("knobs.json").read_text())["cases"]
    return [{"input": prompt, "expected": "ok"} for prompt in prompts(count)]


asking = Eval("asking", data=cases, task=agent)
