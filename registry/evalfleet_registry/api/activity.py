"""Waking an orchestrator as soon as a worker has made room, so that it need not poll fast.

It is a hint within one process. Behind several, the orchestrator's wait simply runs out.
"""

import asyncio
from contextlib import suppress
from functools import lru_cache

_REMEMBERED_EXPERIMENTS = 1000


class Activity:
    def __init__(self) -> None:
        self._event = lru_cache(_REMEMBERED_EXPERIMENTS)(lambda experiment_id: asyncio.Event())

    def note(self, experiment_id: str) -> None:
        self._event(experiment_id).set()

    async def wait(self, experiment_id: str, timeout_s: float) -> None:
        """Return at once if there has been activity since the last wait."""
        event = self._event(experiment_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await event.wait()
        event.clear()
