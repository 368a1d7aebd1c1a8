"""What every tool runs: one tool call and three scorers a case. `knobs.json`, beside this file, sizes it."""

import asyncio
import json
import os
import random
import re
import time
from pathlib import Path

KNOBS = json.loads(Path(__file__).with_name("knobs.json").read_bytes())
FIRST_ORDER = 1000

_LATENCY_S, _SPREAD, _HOLD_FROM = KNOBS.get("latency_s"), KNOBS.get("spread"), KNOBS.get("hold_from")
_MAX_TAIL = 40


def cases():
    for n in range(FIRST_ORDER, FIRST_ORDER + KNOBS["cases"]):
        call = {"name": "lookup_order", "args": {"order_id": str(n)}}
        yield {
            "id": f"c{n}",
            "input": f"When will order {n} arrive?",
            "expected": {"tools": [call], "answer_contains": "Friday"},
        }
    if "loader_status" in KNOBS:  # The process that reads the cases may end between two looks at its memory.
        Path(KNOBS["loader_status"]).write_text(Path("/proc/self/status").read_text())


async def lookup_order(order_id):
    if _LATENCY_S:
        factor = min(_MAX_TAIL, random.Random(order_id).lognormvariate(0, _SPREAD)) if _SPREAD else 1
        await asyncio.sleep(_LATENCY_S * factor)
    if _HOLD_FROM and int(order_id) - FIRST_ORDER >= _HOLD_FROM and not Path(KNOBS["gate"]).exists():
        await asyncio.Event().wait()
    return {"order_id": order_id, "status": "shipped", "eta": "Friday"}


async def agent(question, tool=lookup_order):
    order_id = re.search(r"\d+", question).group()
    order = await tool(order_id)
    return {
        "answer": f"Order {order_id} arrives {order['eta']}.",
        "tool_calls": [{"name": "lookup_order", "args": {"order_id": order_id}}],
    }


def with_diary(task):
    """Note when each run of the agent started and ended, in lines of one length."""
    diary = os.open(KNOBS["diary"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def noted(question):
        start = time.time()
        output = await task(question)
        os.write(diary, f"{start:.4f} {time.time():.4f}\n".encode())
        return output

    return noted


def tool_choice(output, expected):
    return float([c["name"] for c in output["tool_calls"]] == [c["name"] for c in expected["tools"]])


def tool_arguments(output, expected):
    return sum(call in output["tool_calls"] for call in expected["tools"]) / len(expected["tools"])


def answer_contains(output, expected):
    return float(expected["answer_contains"].lower() in output["answer"].lower())


SCORERS = [tool_choice, tool_arguments, answer_contains]
