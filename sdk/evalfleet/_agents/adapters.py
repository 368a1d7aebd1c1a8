"""Making a task out of an agent's factory, an agent that holds a conversation, or an agent behind HTTP."""

import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evalfleet._declare.case import Case
from evalfleet._runtime.scope import inside
from evalfleet_core.base.checks import check_count, is_async, is_generator, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import clip, redact, to_json
from evalfleet_core.secrets.known import hide_headers

if TYPE_CHECKING:
    import ssl

Agent = Callable[..., Any]

DEFAULT_MAX_TURNS = 30
_MOST_TURNS = 100_000


def per_trial(factory: Callable[..., Any]) -> Agent:
    """Return a task that calls `factory()` for a fresh agent in each trial, and then calls that agent.

    The factory gets `session_id`, a new UUID as text, and `case`, where it declares them. Either function may
    be async. A factory that gives a context manager has it entered, and left once the agent has ended.
    """
    taken = _taken(factory, "per_trial's factory", 0, "session_id", "case")
    return _AsyncPerTrial(factory, taken) if is_async(factory) else _PerTrial(factory, taken)


def conversation(
    agent: Agent, *, user: Callable[..., Any] | None = None, max_turns: int | None = None
) -> Agent:
    """Return a task that replays a case's input, a list of user turns or a single one, to the agent.

    The agent is called as `agent(messages)`, with role/content messages that end in the new turn, or as
    `agent(text, history=messages)` if it declares `history`. It gets `case` if it declares that. It may come
    from `per_trial`, and then one agent serves all of a trial's turns. The task returns `answer` (the last
    reply's text), `replies` (what the agent returned in each turn) and `transcript`.

    After the input's turns, `user(messages, case)` gives each further one, or None to end. It may be async, and
    runs in the role `user`. It speaks first if the input holds no turn. `max_turns` limits the agent's replies,
    to 30 by default where there is a user. The output's `ended_by` is then `user` or `max_turns`.
    """
    if user is not None:
        _check_user(user)
    most = DEFAULT_MAX_TURNS if user and max_turns is None else max_turns
    if most is not None:
        check_count("max_turns", most, _MOST_TURNS)
    if isinstance(agent, _PerTrial):
        adapt = functools.partial(conversation, user=user, max_turns=max_turns)
        return type(agent)(agent.factory, agent.taken, lambda built: adapt(agent.adapt(built)))
    taken = _taken(agent, "conversation's agent", 1, "history", "case")
    is_on_loop = is_async(agent) or (user is not None and is_async(user))

    def converse(input: Any, case: Case | None = None) -> Any:
        from evalfleet._agents.turns import Turns

        def ask(history: list[dict[str, Any]], turn: dict[str, Any]) -> Any:
            first = turn["content"] if "history" in taken else [*history, turn]
            call = functools.partial(agent, first, **_given(taken, history=history, case=case))
            return _beside_the_loop(call) if is_on_loop and not is_async(agent) else call()

        def hear(messages: list[dict[str, Any]]) -> Any:
            assert user
            call = functools.partial(user, messages, case or Case(input))
            return _beside_the_loop(call) if is_on_loop and not is_async(user) else call()

        return Turns(input, ask, hear if user else None, most, is_async=is_on_loop).play()

    async def converse_async(input: Any, case: Case | None = None) -> Any:
        return await _settled(converse(input, case))

    return converse_async if is_on_loop else converse


def _check_user(user: Any) -> None:
    if not callable(user) or is_generator(user):
        raise InputError(f"conversation's user must be a function that returns a turn, not {quote(user)}.")
    try:
        inspect.signature(user).bind(None, None)
    except TypeError as error:
        raise InputError(f"conversation's user is called as user(messages, case): {error}.") from None


def http_agent(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    body: Callable[[Any, str], Any] | None = None,
    output: Callable[[Any], Any] | None = None,
) -> Agent:
    """Return a task that posts JSON to a remote agent, with the trial's W3C trace context, and gives its answer.

    The request is `{"input": ..., "session_id": ...}`, or else `body(input, session_id)`. The answer is the
    response's JSON or text, or else `output` of that. Any status but 2xx raises `httpx.HTTPStatusError`.
    The side-effect guard does not reach into a remote agent.
    """
    if not isinstance(url, str) or not url.lower().startswith(("http://", "https://")):
        raise InputError(f"http_agent needs a URL that starts with http:// or https://, not {quote(url)}.")
    for name, fn in {"body": body, "output": output}.items():
        if fn is not None and not callable(fn):
            raise InputError(f"http_agent's {name} must be a function, not {quote(fn)}.")

    hide_headers((headers or {}).items())

    async def connect(session_id: str) -> Agent:
        async def ask(input: Any) -> Any:
            request = body(input, session_id) if body else {"input": input, "session_id": session_id}
            answer = await _post(url, headers or {}, request)
            return output(answer) if output else answer

        return ask

    return per_trial(connect)


@dataclass(eq=False, repr=False)
class _PerTrial:
    """A task that builds its agent anew at each call. `adapt` makes a task of what the factory returns."""

    factory: Callable[..., Any]
    taken: set[str]
    adapt: Callable[[Any], Agent] = lambda built: built

    def __call__(self, input: Any, case: Case | None = None) -> Any:
        built = self._build(case)
        if inspect.isawaitable(built) or _is_entered_on_the_loop(built):
            return self._run_async(built, input, case)
        if not isinstance(built, AbstractContextManager):
            return self._bind(built, input, case)[0]()
        with ExitStack() as stack:
            output = self._bind(_entered(built, stack.enter_context(built)), input, case)[0]()
            return _then_leaving(stack.pop_all(), output) if inspect.isawaitable(output) else output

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
        built = await _settled(building)
        async with AsyncExitStack() as stack:
            if isinstance(built, AbstractAsyncContextManager):
                built = _entered(built, await stack.enter_async_context(built))
            elif isinstance(built, AbstractContextManager):
                built = _entered(built, stack.enter_context(built))
            call, call_is_async = self._bind(built, input, case)
            return await (_settled(call()) if call_is_async else _beside_the_loop(call))


class _AsyncPerTrial(_PerTrial):
    """A `_PerTrial` whose factory is async."""

    async def __call__(self, input: Any, case: Case | None = None) -> Any:
        return await self._run_async(self._build(case), input, case)


def _is_entered_on_the_loop(built: Any) -> bool:
    return isinstance(built, AbstractAsyncContextManager) and not isinstance(built, AbstractContextManager)


def _entered(manager: Any, given: Any) -> Any:
    """Return the agent that a context manager gives. An agent that is its own may give nothing."""
    # What `@contextmanager` returns can be called too, as a decorator.
    return manager if given is None and type(manager).__module__ != "contextlib" else given


async def _then_leaving(stack: ExitStack, output: Any) -> Any:
    with stack:
        return await output


async def _beside_the_loop(call: Callable[[], Any]) -> Any:
    return await _settled(await on_a_thread(call))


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


async def on_a_thread(call: Callable[[], Any]) -> Any:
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


async def _post(url: str, headers: Mapping[str, str], request: Any) -> Any:
    import httpx
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    sent = httpx.Headers({"Content-Type": "application/json"})
    sent.update(headers)
    TraceContextTextMapPropagator().inject(sent)
    # A shared client would be tied to one loop, and carry cookies between trials. The trial has the deadline.
    async with httpx.AsyncClient(verify=_certificates(), timeout=None) as client:
        with inside(allowed=True):
            response = await client.post(url, content=to_json(request), headers=sent)
    if not response.is_success:
        # httpx's own message has the URL's password and query, and not the reply.
        where, reply = response.url.copy_with(userinfo=b"", query=None), clip(redact(response.text), 500)
        message = f"{where} answered {response.status_code} {response.reason_phrase}: {reply}"
        raise httpx.HTTPStatusError(message, request=response.request, response=response)
    kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    return response.json() if response.content and kind.endswith(("/json", "+json")) else response.text


@functools.cache
def _certificates() -> "ssl.SSLContext":
    """Load the certificates once, since that is most of a new client's cost."""
    import httpx

    return httpx.create_ssl_context()
