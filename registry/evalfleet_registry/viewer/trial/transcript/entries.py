"""The entries of a transcript: each message once, in the order of the calls, with side calls and roles apart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from typing import Any, Literal, NamedTuple

from evalfleet_core.model.results import Result
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.messages import Part, decoded, message
from evalfleet_core.traces.model_calls import BOUNDARY_SCOPE, SCOPE
from evalfleet_registry.viewer.trial.transcript import threads
from evalfleet_registry.viewer.trial.transcript.requests import Request, Said, Step, plain

_MAX_PARTS = 20
_MAX_TEXTS = 1000
_SOME_LEFT_OUT = "From here, requests leave out some of the earlier messages."
_ALL_LEFT_OUT = "From here, requests hold none of the earlier messages. A provider may keep them."


@dataclass(eq=False)
class Aside:
    """Calls that are not the agent's own conversation, and that follow one another."""

    label: str
    about: Said | None
    """The start of its instructions, where the label does not say whose it is."""
    calls: int = 0
    gist: Part | None = None
    """The end of its last answer."""
    failed: bool = False


class Entry(NamedTuple):
    """One row of a transcript. `text` is a message's role, and otherwise all that the row says."""

    kind: Literal["message", "turn", "note", "failure"]
    text: str
    parts: Sequence[Part] = ()
    span_id: str | None = None
    """The span that holds it whole."""
    is_answer: bool = False
    aside: Aside | None = None


def of_messages(stored: Iterable[Any], span_id: str | None = None) -> list[Entry]:
    return [
        Entry("message", role, parts[start : start + _MAX_PARTS], span_id)
        for role, parts in map(message, stored)
        for start in range(0, len(parts) or 1, _MAX_PARTS)
    ]


def of_trace(events: Sequence[Request | Step], result: Result) -> list[Entry]:
    """Return the entries of a trial's requests and steps."""
    sections = _sections(events, result)
    heard = {*_texts(result["input"]), *(text for own in sections for text in _texts(own.asked))}
    for request in (event for event in events if isinstance(event, Request)):
        if request.owner.startswith("Role "):
            heard.update(plain(said.part.value) for said in request.reply)
    stretches = [
        threads.Stretch([request for request in own.requests if not request.owner], _texts(own.returned))
        for own in sections
    ]
    writer = _Writer(threads.conversation(stretches, heard))
    return [entry for section in sections for entry in writer.section(section)]


@dataclass
class _Section:
    """A turn, or what lies outside the turns."""

    opening: Entry | None = None
    asked: Any = None
    returned: Any = None
    error: str | None = None
    span_id: str | None = None
    requests: list[Request] = field(default_factory=list)
    starts_again: bool = False


def _sections(events: Sequence[Request | Step], result: Result) -> list[_Section]:
    """Part the requests by turn and by try, and link those of each owner within a try."""
    sections, tries = [_Section()], 0
    owned: dict[tuple[int, str], list[Request]] = defaultdict(list)
    turn_end_ns = None
    for event in events:
        span = event.span
        if isinstance(event, Request):
            if turn_end_ns is not None and span["start_ns"] > turn_end_ns:
                sections.append(_Section())
                turn_end_ns = None
            sections[-1].requests.append(event)
            owned[tries, event.owner].append(event)
        elif event.is_turn:
            asked, returned = (span["attributes"].get(key) for key in (names.INPUT, names.OUTPUT))
            opening, turn_end_ns = Entry("turn", span["name"].capitalize()), span["end_ns"]
            error = span.get("status_message") if span["status"] == "error" else None
            sections.append(_Section(opening, asked, _answer_in(returned), error, span["span_id"]))
        else:
            tries, turn_end_ns = tries + 1, None
            opening = Entry("turn", f"Try {tries + 1}, after {span.get('status_message', 'a failure')}")
            sections.append(_Section(opening, starts_again=True))
    if not any(section.span_id for section in sections):
        sections[-1].returned = _answer_in(result["output"])
    for requests in owned.values():
        threads.link(requests)
    return sections


def _answer_in(returned: Any) -> Any:
    if isinstance(held := decoded(returned), Mapping):
        return next((held[key] for key in ("answer", "content") if key in held), returned)
    return returned


def _texts(value: Any) -> list[str]:
    """Return a value and the texts within it, each as `plain` writes it."""

    def within(value: Any) -> Iterator[str]:
        pending = [value]
        while pending:
            if isinstance(own := pending.pop(), str):
                yield own
            elif isinstance(own, Mapping | list):
                pending += own.values() if isinstance(own, Mapping) else own

    found = [] if value is None else [value, *islice(within(decoded(value)), _MAX_TEXTS)]
    return list(filter(None, map(plain, found)))


@dataclass(eq=False)
class _Thread:
    """What has been shown of one conversation."""

    last: Request | None = None
    shown: set[Said] = field(default_factory=set)
    leaves_out: str | None = None


class _Writer:
    """The writer of one trial's entries."""

    def __init__(self, main: set[Request]) -> None:
        self._main = main
        self._own = _Thread()
        self._threads: dict[Request | None, _Thread] = {}
        """Each side conversation, by its latest request."""

    def section(self, section: _Section) -> Iterator[Entry]:
        if section.opening:
            yield section.opening
        if section.starts_again:
            self._own = _Thread()
        own = [request for request in section.requests if request in self._main]
        # What the user said comes before the guardrail that reads it.
        opening = list(_asking(own[0], self._own)) if own else []
        if section.asked is not None and not _holds(opening, section.asked):
            at = next((at for at, entry in enumerate(opening) if _is_users(entry)), len(opening))
            opening.insert(at, Entry("message", "user", [Part("text", section.asked)], section.span_id))
        yield from opening
        waiting: list[Request] = []
        for request in section.requests:
            if request not in self._main:
                waiting.append(request)
                continue
            yield from self._asides(waiting)
            waiting = []
            if request is not own[0]:
                yield from _asking(request, self._own)
            yield from _answering(request, self._own)
        scoring = [request for request in waiting if request.owner.startswith(("Scorer ", "Tear-down"))]
        yield from self._asides(waiting[: len(waiting) - len(scoring)])
        yield from _ending(section, own)
        yield from self._asides(waiting[len(waiting) - len(scoring) :])

    def _asides(self, requests: Sequence[Request]) -> Iterator[Entry]:
        """Yield side calls, with those of one conversation together though others ran at the same time."""
        asides: dict[_Thread, tuple[Aside, list[Entry]]] = {}
        for request in requests:
            thread = self._threads.pop(request.parent, None) or _Thread()
            self._threads[request] = thread
            fresh = Aside(request.owner or "Side call", None if request.owner else request.voice)
            aside, entries = asides.setdefault(thread, (fresh, []))
            entries += [*_asking(request, thread), *_answering(request, thread)]
            aside.calls += 1
            aside.gist = request.reply[-1].part if request.reply else None
            aside.failed = _failure(request) is not None
        for aside, entries in asides.values():
            yield from (entry._replace(aside=aside) for entry in entries)


def _asking(request: Request, thread: _Thread) -> Iterator[Entry]:
    """Yield what a request adds to its thread."""
    last, parent, span_id = thread.last, request.parent, request.span["span_id"]
    is_same = last and request.system == last.system and request.prompt == last.prompt
    if last and is_same and not _follows(request, last):
        yield Entry("note", "The same request is sent again.")
        return
    new, leaves_out = _news(request, thread)
    thread.shown.update(new)
    results = list(takewhile(lambda said: said.part.kind == "result", new)) if last else []
    yield from _messages(results, span_id)
    if instructions := [said for said in request.system if not (last and said in last.system)]:
        if last:
            yield Entry("note", "The instructions change.")
        yield from _messages(instructions, span_id)
    if parent and not last:
        yield Entry("note", "It goes on from the messages of an earlier call.")
    if last and leaves_out and leaves_out != thread.leaves_out:
        yield Entry("note", leaves_out)
        thread.leaves_out = leaves_out
    if parent and (text := threads.added_text(request, parent)):
        yield Entry("message", "added", [Part("text", text.strip())], span_id)
    yield from _messages(new[len(results) :], span_id)


def _news(request: Request, thread: _Thread) -> tuple[list[Said], str | None]:
    """Return the parts of a prompt that have not been shown, and a note if it leaves out some that have."""
    last, parent, prompt = thread.last, request.parent, request.prompt
    kept, new = prompt[: request.shared], prompt[request.shared :]
    if parent:
        earlier = parent.prompt + parent.reply
        if kept == earlier[: len(kept)] or threads.added_text(request, parent):
            return new, None
        known = set(earlier)
        inserted = [said for said in kept if said not in known and said not in thread.shown]
        return inserted + new, None if known.issubset(prompt) else _SOME_LEFT_OUT
    if last is None:
        return prompt, None
    # Examples come again with each request.
    examples = takewhile(lambda pair: pair[0] is pair[1], zip(prompt[:-1], last.prompt, strict=False))
    return prompt[len(list(examples)) :], _ALL_LEFT_OUT if request.voice is last.voice else None


def _follows(request: Request, last: Request) -> bool:
    """Say whether it takes up the last one's answer. A short window on a repeating history never changes."""
    return request.parent is last and bool(last.reply) and request.shared < len(request.prompt)


def _answering(request: Request, thread: _Thread) -> Iterator[Entry]:
    span_id = request.span["span_id"]
    thread.last = request
    thread.shown.update(request.answer)
    yield from (entry._replace(is_answer=True) for entry in _messages(request.answer, span_id))
    if failure := _failure(request):
        yield Entry("failure", failure, span_id=span_id, is_answer=True)


def _failure(request: Request) -> str | None:
    attributes = request.span["attributes"]
    if request.error:
        return f"This request failed: {request.error}"
    # Another library's span may simply not keep the answer.
    if names.UNFINISHED in attributes or (not request.answer and attributes.get(SCOPE) == BOUNDARY_SCOPE):
        return "Its reply did not end." if request.answer else "This request has no reply."
    return None


def _ending(section: _Section, own: Sequence[Request]) -> Iterator[Entry]:
    """Yield what the agent returned, unless its model's last words were just that, or how its turn failed."""
    last = own[-1] if own else None
    if section.error and not (last and last.error):
        yield Entry("failure", f"This turn failed: {section.error}", span_id=section.span_id)
    if not (section.returned and (section.span_id or (last and isinstance(section.returned, str)))):
        return
    if last is None or last.text != plain(section.returned):
        role = "returned" if last else "assistant"
        yield Entry("message", role, [Part("text", section.returned)], section.span_id)


def _messages(parts: Iterable[Said], span_id: str) -> Iterator[Entry]:
    for role, run in groupby(parts, key=lambda said: said.role):
        own = [said.part for said in run]
        for start in range(0, len(own), _MAX_PARTS):
            yield Entry("message", role, own[start : start + _MAX_PARTS], span_id)


def _is_users(entry: Entry) -> bool:
    return entry.kind == "message" and entry.text == "user"


def _holds(entries: Sequence[Entry], asked: Any) -> bool:
    """Say whether the user's turn is among the entries, as it is or within a template."""
    wanted = _texts(asked)
    shown = (plain(part.value) for entry in filter(_is_users, entries) for part in entry.parts)
    return any(text in wanted or wanted[0] in text for text in shown) if wanted else True
