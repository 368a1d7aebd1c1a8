"""The requests to models in a trace: whose each is, and what it said.

An agent sends its whole history with each call, so a long trial's prompts add up to gigabytes. Here each message is
decoded once, and equal parts are one object, so that prompts are compared by identity.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from evalfleet_core.base.figures import as_text
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.messages import ASKED, Part, decoded, exchange, has_messages, message
from evalfleet_core.traces.model_calls import is_model_span
from evalfleet_core.traces.pool import Pool
from evalfleet_core.traces.repeats import Folded, is_tool, tool_name
from evalfleet_core.traces.tree import Node

_TURN = re.compile(r"turn \d+")
_ENVIRONMENT = {names.SET_UP: "Set-up", names.TEAR_DOWN: "Tear-down"}
_RECENT_PROMPTS = 8
_SUCCESSORS = 4

_read_value = json.JSONDecoder().raw_decode


@dataclass(eq=False, frozen=True)
class Said:
    """One part of a message, with its speaker."""

    role: str
    part: Part


@dataclass(eq=False)
class Request:
    """One call of a model."""

    span: Span
    owner: str
    """Empty for the agent itself. Otherwise the label of a role, a scorer, a tool or the environment."""
    model: str | None
    system: list[Said]
    prompt: list[Said]
    """What follows the instructions, less any reasoning, which clients send back or not as they please."""
    answer: list[Said]
    call_ids: list[str]
    """The ids of the tool calls in its answer."""
    error: str | None
    parent: "Request | None" = None
    """The request that it goes on from."""
    shared: int = 0
    """How much of its prompt comes before what it adds to its parent's."""
    reply: list[Said] = field(init=False)
    """The answer as a later prompt would have it."""

    def __post_init__(self) -> None:
        self.reply = [said for said in self.answer if said.part.kind != "reasoning"]

    @cached_property
    def text(self) -> str:
        """The words of its answer, as `plain` writes them."""
        return plain("".join(as_text(said.part.value) for said in self.reply if said.part.kind == "text"))

    @property
    def voice(self) -> Said | None:
        """The first of its instructions, which tells one agent from another."""
        return self.system[0] if self.system else None


class Step(NamedTuple):
    """A turn of a `conversation`, or the wait before the agent is started again."""

    span: Span
    is_turn: bool


def events_in(nodes: Sequence[Node], trace: Folded, pool: Pool) -> list[Request | Step]:
    """Return the requests that kept their messages, and the agent's steps, in the order of their starts."""
    steps: list[Step] = []
    spoken: list[tuple[Span, Span, str]] = []
    above: list[tuple[Span, str]] = []
    for span, depth, _, _ in nodes:
        del above[depth:]
        parent, owner = above[-1] if above else (None, "")
        above.append((span, owner := _owner(span, owner)))
        if not owner and _TURN.fullmatch(span["name"]) and span["attributes"].get(names.TYPE) == "task":
            steps.append(Step(pool.whole(span), is_turn=True))
        elif span["name"] == names.RETRY and parent and parent["name"] == names.AGENT:
            steps.append(Step(span, is_turn=False))
        elif source := next(filter(has_messages, (span, *trace.repeats.get(span["span_id"], ()))), None):
            spoken.append((span, source, owner))
    # A framework's span of a whole agent has messages too, which serve where no call's are kept.
    called = {owner for span, _, owner in spoken if is_model_span(span["attributes"])}
    spoken = [each for each in spoken if each[2] not in called or is_model_span(each[0]["attributes"])]
    reader = _Reader()
    requests = [
        reader.request(span, pool.whole(source), owner, trace)
        for span, source, owner in sorted(spoken, key=lambda each: each[0]["start_ns"])
    ]
    events: list[Request | Step] = [*steps, *requests]
    return sorted(events, key=lambda event: event.span["start_ns"])


def _owner(span: Span, outer: str) -> str:
    """Say whose the calls at and beneath a span are. A scorer's and the environment's stay theirs."""
    name = span["name"]
    if outer.startswith("Scorer ") or outer in _ENVIRONMENT.values():
        return outer
    if name.startswith("scorer."):
        return f"Scorer {name.removeprefix('scorer.')}"
    if name in _ENVIRONMENT:
        return _ENVIRONMENT[name]
    if role := span["attributes"].get(names.ROLE):
        return f"Role {role}"
    return outer or (f"Within the tool {tool_name(span)}" if is_tool(span) else "")


class _Reader:
    """The reader of one trace's requests."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, ...], Said] = {}
        self._recent: deque[tuple[str, str, list[Said]]] = deque(maxlen=_RECENT_PROMPTS)
        """Prompts' texts without their closing bracket, each with its last message's text and its parts."""
        self._after: dict[str, deque[tuple[str, list[Said]]]] = defaultdict(lambda: deque(maxlen=_SUCCESSORS))
        """By a message's text, the text and parts of those that have followed it."""
        self._messages: dict[str, tuple[str, list[Said]]] = {}

    def request(self, span: Span, source: Span, owner: str, trace: Folded) -> Request:
        attributes, history = source["attributes"], []
        if isinstance(text := attributes.get(ASKED), str) and text.startswith("["):
            with suppress(ValueError, IndexError, RecursionError):  # It was cut, and is then read as a text.
                history, attributes = self._history(text), {**attributes, ASKED: []}
        asked, answered = exchange({**source, "attributes": attributes})
        prompt = self._in_prompt(asked) + history
        system = list(takewhile(lambda said: said.role == "system", prompt))
        replies = list(map(message, answered))
        call = trace.calls.get(span["span_id"])
        return Request(
            span,
            owner,
            call.model if call else None,
            system,
            prompt[len(system) :],
            [self._said(role or "assistant", part) for role, parts in replies for part in parts],
            [part.call_id for _, parts in replies for part in parts if part.call_id],
            span.get("status_message", "error") if span["status"] == "error" else None,
        )

    def _history(self, text: str) -> list[Said]:
        """Read a JSON array of messages. As a rule it starts as a recent one did, or with a run of known messages."""
        at, last, parts = 1, "", list[Said]()
        if known := next((each for each in self._recent if text.startswith(each[0])), None):
            self._recent.remove(known)
            at, last, parts = len(known[0]), known[1], known[2].copy()
        while True:
            while text[at] in ", \n\t\r":
                at += 1
            if text[at] == "]":
                break
            successors = self._after[last]
            for found in successors:
                if text.startswith(found[0], at):
                    break
            else:
                stored, end = _read_value(text, at)
                own = text[at:end]
                found = self._messages.get(own) or (own, self._in_prompt([stored]))
                self._messages[own] = found
                successors.appendleft(found)
            last, at = found[0], at + len(found[0])
            parts += found[1]
        if last:
            self._recent.appendleft((text[:at], last, parts))
        return parts

    def _in_prompt(self, stored: Iterable[Any]) -> list[Said]:
        return [
            self._said(role, part)
            for role, parts in map(message, stored)
            for part in parts
            if part.kind != "reasoning"
        ]

    def _said(self, role: str, part: Part) -> Said:
        # A client may give a call an id that the model did not.
        key = role, part.kind, part.name, part.call_id if part.kind == "result" else "", plain(part.value)
        return self._parts.get(key) or self._parts.setdefault(key, Said(role, part))


def plain(value: object) -> str:
    """Write a value so that the spacing and the order of keys, which clients change, make no difference."""
    value = decoded(value.strip()) if isinstance(value, str) else value
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
