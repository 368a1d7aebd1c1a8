"""A sample's life as a trial: its sandbox is the environment, and its solver is the agent."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage
from inspect_ai.scorer import Scorer

from evalfleet._boundary.holding.holds import NOTICEABLE_S
from evalfleet._boundary.holding.patience import Spoiled
from evalfleet._declare.case import Case
from evalfleet._inspect import sandboxes
from evalfleet._inspect.feed import Feed
from evalfleet._inspect.running import RunningSample
from evalfleet._inspect.samples import Samples, with_media_inline
from evalfleet._runtime.trial import SharedWorkFailed, current_trial, waiting
from evalfleet._world.environment import Environment

SAMPLE = "evalfleet.inspect"
"""The key of the running sample in `case.state`."""


class Trials:
    """The environment and the task of an Inspect task's eval. `beside` is an environment of the user's own."""

    def __init__(
        self,
        feed: Feed,
        samples: Samples,
        scorers: Mapping[str, Scorer],
        beside: Callable[[Case], Any] | None,
    ) -> None:
        self._feed, self._samples, self._scorers, self._beside = feed, samples, scorers, beside
        self._places: dict[str | None, asyncio.Semaphore] = {}

    async def environment(self, case: Case) -> AsyncIterator[Any]:
        sample = self._samples.sample_of(str(case.id), case.input, case.expected, case.metadata)
        async with AsyncExitStack() as held:
            await self._wait_for_a_place(sample, held)
            env = None
            if self._beside:
                held.callback((own := Environment(self._beside, case)).give_up)
                env = await own.set_up()
                held.push_async_callback(own.tear_down)
            its_run = case.state[SAMPLE] = RunningSample(sample, case.trial + 1, self._scorers)
            await self._feed.send(await with_media_inline(sample), its_run)
            held.push_async_callback(_finish, its_run)
            await its_run.ready()
            yield env

    async def _wait_for_a_place(self, sample: Sample, held: AsyncExitStack) -> None:
        """Keep to the task's and the sandbox's limits on samples at once. The wait counts toward no deadline."""
        task = self._feed.task
        limits: dict[str | None, int | None] = {None: task.max_samples}
        if sandbox := task.sandbox or sample.sandbox:
            limits[sandbox.type] = sandboxes.adopt(sandbox.type).default_concurrency()
        for key, limit in limits.items():
            if limit:
                with waiting(blocks_thread=False):
                    await held.enter_async_context(self._places.setdefault(key, asyncio.Semaphore(limit)))

    async def solve(self, _: object, case: Case) -> dict[str, Any]:
        its_run: RunningSample = case.state[SAMPLE]
        try:
            await its_run.take()
        except SharedWorkFailed as death:
            if trial := current_trial():
                trial.impose("lost", str(death))
            raise
        assert its_run.state, "the solver has ended"
        output = {
            "answer": its_run.state.output.completion,
            "transcript": list(map(_shown, its_run.state.messages)),
        }
        if its_run.limit:
            output["limit"] = its_run.limit
            _excuse_a_limit_spent_waiting(its_run.limit)
        elif its_run.error:  # The task has asked for such a sample to be scored.
            output["error"] = f"{type(its_run.error).__name__}: {its_run.error}"
        return output


def _excuse_a_limit_spent_waiting(limit: str) -> None:
    """Have the sample run again if waits for its provider used up a limit of time, whose clock is Inspect's."""
    trial = current_trial()
    if limit in ("time", "working") and trial and trial.holds:
        own = trial.holds.current
        if own.waited_s >= max(NOTICEABLE_S, (time.monotonic() - own.began_at) / 10):
            reason = (
                f"It reached Inspect's {limit} limit after waiting {own.waited_s:.1f} s for its provider."
            )
            trial.holds.spoil(Spoiled("again", reason), own)


async def _finish(its_run: RunningSample) -> None:
    if (error := await its_run.finish()) and not isinstance(error, SharedWorkFailed):
        raise error


def _shown(message: ChatMessage) -> dict[str, Any]:
    """Return a message in OpenAI's form. Its media are only named, since the model call's span has them."""
    content: Any = message.content
    if not isinstance(content, str):
        parts = [{"type": part.type, "text": _text_of(part)} for part in content]
        content = message.text if all(part.type == "text" for part in content) else parts
    shown = {"role": message.role, "content": content}
    if message.role == "assistant" and message.tool_calls:
        shown["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function, "arguments": json.dumps(call.arguments, default=str)},
            }
            for call in message.tool_calls
        ]
    elif message.role == "tool":
        shown |= {"tool_call_id": message.tool_call_id, "name": message.function}
        if message.error:
            shown["content"] = f"Error: {message.error.message}"
    return shown


def _text_of(part: Any) -> str:
    if part.type == "reasoning":
        return str(part.summary or "" if part.redacted else part.reasoning)
    return str(part.text) if part.type == "text" else f"[{part.type}]"
