"""Replaying one conversation."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace

from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces import attributes as attrs

Message = dict[str, Any]
_Pending = tuple[trace.Span, Awaitable[Any]]

_REPLYING = ("assistant", "ai", "model", "tool", "function")
"""The roles of the messages that make up a recorded reply."""


class Turns:
    """One conversation as it is replayed. `ask(history, turn)` gives the agent's reply, or an awaitable of it."""

    def __init__(self, input: Any, ask: Callable[[list[Message], Message], Any]) -> None:
        self._script = iter(_script(input))
        self._ask = ask
        self._transcript: list[Message] = []
        self._replies: list[Any] = []
        self._answer: Any = None
        trial = current_trial()
        self._tracer = trial.tracer if trial else trace.NoOpTracer()

    def play(self) -> Any:
        """Return the output, or a coroutine that gives it if the agent turns out to be async."""
        pending = self._advance()
        return self._play_async(pending) if pending else self._output()

    async def _play_async(self, pending: _Pending | None) -> dict[str, Any]:
        while pending:
            span, awaited = pending
            with _under(span):
                self._note(span, await awaited)
            pending = self._advance()
        return self._output()

    def _advance(self) -> _Pending | None:
        """Go on to the end, or to a reply that must be awaited."""
        for message in self._script:
            # The agent may add to the messages that it is given, as a tool loop does.
            *history, turn = copy.deepcopy([*self._transcript, message])
            self._transcript.append(message)
            if message["role"] != "user":
                continue
            attributes = {attrs.TYPE: "task", attrs.INPUT: attrs.payload(message["content"])}
            span = self._tracer.start_span(f"turn {len(self._replies) + 1}", attributes=attributes)
            with _under(span):
                reply = self._ask(history, turn)
                if inspect.isawaitable(reply):
                    return span, reply
                self._note(span, reply)
        return None

    def _note(self, span: trace.Span, reply: Any) -> None:
        self._answer = _text(reply)
        self._replies.append(reply)
        self._transcript.append({"role": "assistant", "content": self._answer})
        span.set_attribute(attrs.OUTPUT, attrs.payload(reply))
        span.end()

    def _output(self) -> dict[str, Any]:
        output = {"answer": self._answer, "replies": self._replies, "transcript": self._transcript}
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
