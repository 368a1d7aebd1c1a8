"""The task: its input names one of the agents, and gives that its arguments."""

import asyncio
import inspect
import json
from pathlib import Path

import by_hand
import with_agents
import with_langchain
import with_pydantic

MODULES = {"agents": with_agents, "langchain": with_langchain, "pydantic": with_pydantic, "by_hand": by_hand}


def agent(order):
    module, function, *arguments = order
    return getattr(MODULES[module], function)(*arguments)


if __name__ == "__main__":
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    for line in Path("cases.jsonl").read_text().splitlines():
        if inspect.isawaitable(answer := agent(json.loads(line)["input"])):
            loop.run_until_complete(answer)
