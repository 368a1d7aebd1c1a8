"""An agent that runs out of time in each of the ways that it can."""

import asyncio
import time

from evalfleet import Eval, tool


@tool
async def wait_for_stock():
    await asyncio.sleep(600)


async def on_the_loop(how):
    if how == "awaits":
        await asyncio.gather(wait_for_stock())
    time.sleep(600 if how == "blocks" else 1)


def dawdles(how):
    if how == "sleeps":
        time.sleep(600)
    return on_the_loop(how)


cases = [{"id": how, "input": how} for how in ("awaits", "blocks", "is late", "sleeps")]
slow = Eval("slow", data=cases, task=dawdles, timeout_s=0.5)
