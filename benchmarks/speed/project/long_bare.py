"""The long agent with no tool around it, 16 trials at a time, until it is killed. SIGUSR1 prints its turns and CPU."""

import asyncio
import signal
import time

import long_agent

turns = 0


def read_page(page):
    global turns
    turns += 1
    return long_agent.read_page(page)


async def slot(number):
    await asyncio.sleep(number / 10)  # Later turns cost more, so the slots must not keep step.
    while True:
        assert await long_agent.agent(f"q{number}", read_page) == "done"


async def main():
    await long_agent.agent("q")
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGUSR1, lambda: print(turns, time.process_time(), flush=True)
    )
    slots = asyncio.gather(*map(slot, range(16)))
    await asyncio.sleep(3)
    print(turns, time.process_time(), flush=True)
    await slots


asyncio.run(main())
