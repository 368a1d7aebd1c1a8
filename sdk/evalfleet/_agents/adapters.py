"""Making a task out of an agent's factory, or out of an agent that holds a conversation."""

import contextvars
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evalfleet._declare.case import Case
from evalfleet_core.base.checks import is_async, is_generator, quote
from evalfleet_core.base.errors import InputError

Agent = Callable[..., Any]


def per_trial(factory: Callable[..., Any]) -> Agent:
    """Return a task that calls `factory()` for a fresh agent in each trial, and then calls that agent.

    The factory gets `session_id`, a new UUID as text, and `case`, where it declares them. Either function may
    be async.
    """
    taken = _taken(factory, "per_trial's factory", 0, "session_id", "case")
    return _AsyncPerTrial(factory, taken) if is_async(factory) else _PerTrial(factory, taken)


def conversation(agent: Agent) -> Agent:
    """Return a task that replays a case's input, a list of user turns or a single one, to the agent.

    The agent is called as `agent(messages)`, with role/content messages that end in the new turn, or as
    `agent(text, history=messages)` if it declares `history`. It gets `case` if it declares that. It may come
    from `per_trial`, and then one agent serves all of a trial's turns. The task returns `answer` (the last
    reply's text), `replies` (what the agent returned in each turn) and `transcript`.
    """
    if isinstance(agent, _PerTrial):
        return type(agent)(agent.factory, agent.taken, lambda built: conversation(agent.adapt(built)))
    taken = _taken(agent, "conversation's agent", 1, "history", "case")

    def converse(input: Any, case: Case | None = None) -> Any:
        from evalfleet._agents.turns import Turns

        def ask(history: list[dict[str, Any]], turn: dict[str, Any]) -> Any:
            first = turn["content"] if "history" in taken else [*history, turn]
            return agent(first, **_given(taken, history=history, case=case))

        return Turns(input, ask).play()

    async def converse_async(input: Any, case: Case | None = None) -> Any:
        return await _settled(converse(input, case))

    return converse_async if is_async(agent) else converse


@dataclass(eq=False, repr=False)
class _PerTrial:
    """A task that builds its agent anew at each call. `adapt` makes a task of what the factory returns."""

    factory: Callable[..., Any]
    taken: set[str]
    adapt: Callable[[Any], Agent] = lambda built: built

    def __call__(self, input: Any, case: Case | None = None) -> Any:
        built = self._build(case)
        if inspect.isawaitable(built):
            return self._run_async(built, input, case)
        return self._bind(built, input, case)[0]()

    def _build(self, case: Case | None) -> Any:
        from uuid import uuid4

        return self.factory(**_given(self.taken, session_id=str(uuid4()), case=case))

    def _bind(self, built: Any, input: Any, case: Case | None) -> tuple[Callable[[], Any], bool]:
        """Return the call of the agent, and whether it is async."""
        if not callable(built):
            raise InputError(
                f"per_trial's factory must return a function, not {quote(built)}. "
                "If the agent is an object, return its method, such as `agent.run`."
            )
        agent = self.adapt(built)
        taken = _taken(agent, "The agent that per_trial's factory returned", 1, "case")
        return lambda: agent(input, **_given(taken, case=case)), is_async(agent)

    async def _run_async(self, building: Any, input: Any, case: Case | None) -> Any:
        call, call_is_async = self._bind(await building, input, case)
        return await _settled(call() if call_is_async else await _on_a_thread(call))


class _AsyncPerTrial(_PerTrial):
    """A `_PerTrial` whose factory is async."""

    async def __call__(self, input: Any, case: Case | None = None) -> Any:
        return await self._run_async(self._build(case), input, case)


def _taken(fn: Any, role: str, positional: int, *offered: str) -> set[str]:
    """Check that the function can be called, and say which of the offered arguments it declares."""
    if not callable(fn):
        raise InputError(f"{role} must be a function, not {quote(fn)}.")
    if is_generator(fn):
        raise InputError(f"{role} yields, so calling it would run nothing. Make it return its result.")
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return set()  # Some built-in functions have no signature.
    taken = set(offered).intersection(list(signature.parameters)[positional:])
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(taken))
    except TypeError as error:
        raise InputError(
            f"{role} may take only {'one input, ' * positional}{' and '.join(f'`{name}`' for name in offered)}, "
            f"which does not fit ({', '.join(signature.parameters)}): {error}."
        ) from None
    return taken


def _given(taken: set[str], **offered: Any) -> dict[str, Any]:
    return {name: offered[name] for name in taken}


async def _settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _on_a_thread(call: Callable[[], Any]) -> Any:
    """Call it on a new daemon thread. `asyncio.to_thread` has only a few, and the process waits for a hung one."""
    import asyncio
    from concurrent.futures import Future

    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(future)
