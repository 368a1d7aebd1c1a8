"""A sync agent that runs an event loop of its own can share its async client with the trials on other threads."""

import pytest

EVAL = """
import asyncio, os
from evalfleet import Eval
from evalfleet.testing import ScriptedServer

model = ScriptedServer(["ok"])
os.environ.update(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="none", OPENAI_AGENTS_DISABLE_TRACING="1")
import agents, httpx, pydantic_ai

first, second = agents.Agent(name="first"), pydantic_ai.Agent("openai-chat:small")
client = httpx.AsyncClient(base_url=model.url)

async def ask(text):
    body = {"model": "small", "messages": [{"role": "user", "content": text}]}
    reply = await client.post("chat/completions", json=body)
    return reply.json()["choices"][0]["message"]["content"]

def agent(text):
    by_hand = [asyncio.run(ask(text)) for _ in range(2)]
    return [*by_hand, agents.Runner.run_sync(first, text).final_output, second.run_sync(text).output]

e = Eval("e", data=[{"input": str(number)} for number in range(40)], task=agent, scores=[])
"""


@pytest.mark.framework
def test_run_sync_and_asyncio_run_work_in_concurrent_trials(project):
    project.write("e.py", EVAL)
    project.run("run", "e.py")
    results = project.results().values()
    assert [(one["output"], one["usage"]["llm_calls"]) for one in results] == [(["ok"] * 4, 4)] * 40
