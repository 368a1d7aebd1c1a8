"""Conversations with a user, and other roles."""

import asyncio
import os
import subprocess
import sys
import time

import httpx
import probe

from evalfleet import Budget, Eval, conversation, record_usage, role, simulated_user, tool

URL = os.environ["MODEL_URL"]
PRICES = {name: {"input": 1e6 * 10**n, "output": 0} for n, name in enumerate(["agent", "person", "grader"])}
CHILD = """
import sys, urllib.request as r
r.urlopen(r.Request(sys.argv[1], sys.argv[2].encode(), {"content-type": "application/json"})).read()
"""


def ask(model, text):
    request = {"model": model, "messages": [{"role": "user", "content": text}]}
    return httpx.post(f"{URL}/chat/completions", json=request).json()["choices"][0]["message"]["content"]


@tool
def look(what):
    return what


def agent(messages, case):
    if case.id == "crash" and len(messages) == 3 and not os.path.exists(f"{probe.FOLDER}/crashed.jsonl"):  # noqa: PTH110
        probe.wait_at("reported")
        probe.log(1, "crashed")
        os._exit(1)
    return ask("agent", messages[-1]["content"])


simulated = simulated_user("person", base_url=URL, instructions=lambda case: f"You are {case.id}.")
thrifty = simulated_user("person", base_url=URL, instructions="You go on.", budget=Budget(max_llm_calls=0))


def user(messages, case):
    look("the user's own tool")
    if case.id == "raises":
        raise KeyError("persona")
    if case.id == "hangs":
        time.sleep(30)
    if case.id == "slow":
        time.sleep(2.1)
    if case.id == "blocked":
        httpx.post("http://127.0.0.1:9/complain")
    if case.id == "child":
        body = '{"model": "person", "messages": [{"role": "user", "content": "hi"}]}'
        subprocess.run([sys.executable, "-c", CHILD, f"{URL}/chat/completions", body], check=True)
        return None
    if case.id == "told":
        return record_usage("person", input_tokens=1)
    return (thrifty if case.id == "spends" else simulated)(messages, case)


def talk(opening, case):
    time.sleep(2.1 * (case.id == "slow"))
    if case.id == "caught":
        try:
            with role("planner"):
                raise KeyError("plan")
        except KeyError:
            raise ValueError("the agent's own") from None
    return conversation(agent, user=user, max_turns=2)(opening, case)


async def graded(output):
    async with role("grader"):
        return bool(await asyncio.to_thread(ask, "grader", str(output["answer"])))


def seeding(case):
    yield case.id == "seeded" and ask("grader", "Make up a shop.")
    probe.log(case.id, "down")


def declare(cases, scores=(graded,), **options):
    data = [{"id": name, "input": f"Hello from {name}"} for name in cases.split()]
    options |= {"budget": Budget(max_llm_calls=2, max_tool_calls=0), "prices": PRICES}
    return Eval(cases.split()[-1], data=data, task=talk, scores=scores, **options)


main = declare("plain ends raises hangs slow blocked spends child told caught refused", timeout_s=4)
priced = declare("plain seeded", environment=seeding)
crash = declare("crash")
