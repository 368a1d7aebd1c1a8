"""Playing one conversation."""

import copy
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace

from evalfleet._runtime.role import role
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces import attributes as attrs

Message = dict[str, Any]

_REPLYING = ("assistant", "ai", "model", "tool", "function")
"""The roles of the messages that make up a recorded reply."""


class Turns:
    """One conversation as it is played.

    `ask(history, turn)` gives the agent's reply, and `hear(messages)` the user's next turn. Either may give an
    awaitable of it.
    """

    def __init__(
        self,
        input: Any,
        ask: Callable[[list[Message], Message], Any],
        hear: Callable[[list[Message]], Any] | None = None,
        max_turns: int | None = None,
        *,
        is_async: bool = False,
    ) -> None:
        self._is_async = is_async
        self._script = deque(_opening(input) if hear else _script(input))
        self._ask, self._hear, self._max_turns = ask, hear, max_turns
        self._ended_by: str | None = None
        self._transcript: list[Message] = []
        self._replies: list[Any] = []
        self._answer: Any = None
        trial = self._trial = current_trial()
        self._tracer = trial.tracer if trial else trace.NoOpTracer()

    def play(self) -> Any:
        """Return the output, or a coroutine that gives it if the agent or the user turns out to be async."""
        pending = self._advance()
        return self._play_async(pending) if pending else self._output()

    async def _play_async(self, pending: Awaitable[None] | None) -> dict[str, Any]:
        while pending:
            await pending
            pending = self._advance()
        return self._output()

    def _advance(self) -> Awaitable[None] | None:
        """Go on to the end, or to a turn that must be awaited."""
        while self._script or (self._hear and not self._ended_by):
            if self._trial and self._trial.ended:
                break  # It has timed out on a thread, which could otherwise go on paying for turns.
            if len(self._replies) == self._max_turns:
                self._ended_by = "max_turns"
                break
            if pending := self._agents_turn(self._script.popleft()) if self._script else self._users_turn():
                return pending
        return None

    def _agents_turn(self, message: Message) -> Awaitable[None] | None:
        # The agent may add to the messages that it is given, as a tool loop does.
        *history, turn = copy.deepcopy([*self._transcript, message])
        self._transcript.append(message)
        if message["role"] != "user":
            return None
        attributes = {attrs.TYPE: "task", attrs.INPUT: attrs.payload(message["content"])}
        span = self._tracer.start_span(f"turn {len(self._replies) + 1}", attributes=attributes)
        with _under(span):
            reply = self._ask(history, turn)
            if inspect.isawaitable(reply):
                return self._await_reply(span, reply)
            self._note(span, reply)
        return None

    async def _await_reply(self, span: trace.Span, reply: Awaitable[Any]) -> None:
        with _under(span):
            self._note(span, await reply)

    def _users_turn(self) -> Awaitable[None] | None:
        if self._is_async:
            return self._await_user(None)
        with role("user"):
            said = self._ask_user()
            if inspect.isawaitable(said):
                return self._await_user(said)
            self._note_user(said)
        return None

    async def _await_user(self, asked: Awaitable[Any] | None) -> None:
        with role("user"):
            said = asked or self._ask_user()
            self._note_user(await said if inspect.isawaitable(said) else said)

    def _ask_user(self) -> Any:
        assert self._hear
        return self._hear(copy.deepcopy(self._transcript))

    def _note_user(self, said: Any) -> None:
        if said is None:
            self._ended_by = "user"
            if not self._replies:
                raise InputError("The user ended the conversation before its first turn.")
            return
        content = said.get("content") if isinstance(said, Mapping) else getattr(said, "content", said)
        if not (isinstance(content, str | list) and content):
            raise InputError(
                f"A conversation's user must return its turn's text, or None to end, not {quote(said)}."
            )
        self._script.append({"role": "user", "content": content})

    def _note(self, span: trace.Span, reply: Any) -> None:
        self._answer = _text(reply)
        self._replies.append(reply)
        self._transcript.append({"role": "assistant", "content": self._answer})
        span.set_attribute(attrs.OUTPUT, attrs.payload(reply))
        span.end()

    def _output(self) -> dict[str, Any]:
        output = {"answer": self._answer, "replies": self._replies, "transcript": self._transcript}
        if self._ended_by:
            output["ended_by"] = self._ended_by
        # Where a remote agent reports its calls, the trajectory scorers look for them here.
        reported = (reply.get("tool_calls") for reply in self._replies if isinstance(reply, Mapping))
        if lists := [calls for calls in reported if isinstance(calls, list)]:
            output["tool_calls"] = [call for calls in lists for call in calls]
        return output


@contextmanager
def _under(span: trace.Span) -> Iterator[None]:
    """Make it the current span, and end it if the block fails."""
    try:
        with trace.use_span(span):
            yield
    except BaseException:
        span.end()
        raise


def _opening(input: Any) -> list[Message]:
    """Return what comes before a user's own turns. An input that is no turn, such as a dict, is the user's to read."""
    items = input if isinstance(input, list | tuple) else [input] if input else []
    if not all(isinstance(item, str) or (isinstance(item, Mapping) and "role" in item) for item in items):
        return []
    has_turn = any(isinstance(item, str) or item["role"] == "user" for item in items)
    return _script(items) if has_turn else [dict(item) for item in items]


def _script(input: Any) -> list[Message]:
    items = input if isinstance(input, list | tuple) else [input]
    script = [{"role": "user", "content": item} if isinstance(item, str) else item for item in items]
    for item in script:
        # A recorded turn that only calls tools may have no content.
        if not (
            isinstance(item, Mapping) and "role" in item and ("content" in item or item["role"] in _REPLYING)
        ):
            raise InputError(
                f'A conversation\'s input is a list of texts or of {{"role": ..., "content": ...}} messages, '
                f"and {quote(item)} is neither."
            )
    script = [message for message in script if not _is_tool_result(message)]
    if not any(message["role"] == "user" for message in script):
        raise InputError(f"The conversation {quote(input)} has no user turn.")
    # Before the first user turn is the scene. After it, the agent's own replies take the place of recorded ones.
    first = next(index for index, message in enumerate(script) if message["role"] == "user")
    return [dict(m) for index, m in enumerate(script) if index < first or m["role"] not in _REPLYING]


def _is_tool_result(message: Mapping[str, Any]) -> bool:
    """Tell whether a user's message only answers a recorded turn's tool calls, as one does in Anthropic's format."""
    parts = message["content"] if message["role"] == "user" else None
    kinds = (
        {isinstance(p, Mapping) and p.get("type") == "tool_result" for p in parts}
        if isinstance(parts, list)
        else None
    )
    return kinds == {True}


def _text(reply: Any) -> Any:
    if isinstance(reply, str):
        return reply
    for key in ("answer", "content"):
        if isinstance(reply, Mapping) and key in reply:
            return reply[key]
        if hasattr(reply, key):
            return getattr(reply, key)
    raise InputError(
        f"In a conversation the agent must return text, or something with `answer` or `content`, not {quote(reply)}."
    )
