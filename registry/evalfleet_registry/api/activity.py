"""Waking an orchestrator as soon as workers have made enough room, so that it need not poll fast.

It is a hint within one process. Behind several, the orchestrator's wait simply runs out.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

_REMEMBERED_EXPERIMENTS = 1000


@dataclass
class _Alarm:
    """The results that one experiment has had since its driver last woke, and how many will wake it."""

    rung: asyncio.Event = field(default_factory=asyncio.Event)
    results: int = 0
    enough: int = 1


class Activity:
    """The alarms of the experiments that were active last."""

    def __init__(self) -> None:
        self._alarm = lru_cache(_REMEMBERED_EXPERIMENTS)(lambda experiment_id: _Alarm())

    def note(self, experiment_id: str, results: int | None = None) -> None:
        """Note new results, or with None something that must be seen at once."""
        alarm = self._alarm(experiment_id)
        alarm.results += alarm.enough if results is None else results
        if alarm.results >= alarm.enough:
            alarm.rung.set()

    def expect(self, experiment_id: str, results: int) -> None:
        """Sleep through fewer results than this."""
        self._alarm(experiment_id).enough = max(1, results)
        self.note(experiment_id, 0)

    async def wait(self, experiment_id: str, timeout_s: float) -> None:
        """Wait until there has been enough activity since the last wait."""
        alarm = self._alarm(experiment_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await alarm.rung.wait()
        alarm.rung.clear()
        alarm.results = 0
