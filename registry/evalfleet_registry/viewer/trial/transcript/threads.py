"""Which request goes on from which, and which of them are the agent's own conversation.

Nothing marks a guardrail or a summariser as one. So requests are joined into trees by what they repeat, and the
conversation is the path to the answer that the agent gave, with the requests that have the same instructions.
"""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from evalfleet_registry.viewer.trial.transcript.requests import Request, Said, plain

_CANDIDATES = 50
_RECENT = 8
_MIN_QUOTED_CHARS = 20
_SEARCHED_CHARS = 100_000


class Stretch(NamedTuple):
    """The agent's requests in one turn, or in one try that has no turns."""

    requests: list[Request]
    returned: list[str]
    """The texts in what the agent returned."""


def link(requests: Sequence[Request]) -> None:
    """Give each of one owner's requests its parent, if it has one."""
    by_answer: dict[Said, deque[Request]] = defaultdict(lambda: deque(maxlen=_CANDIDATES))
    by_call_id: dict[str, Request] = {}
    recent: deque[Request] = deque(maxlen=_RECENT)
    continued: set[Request | None] = set()
    for request in requests:
        parent, shared = _quoted(request, by_answer, continued)
        for earlier in recent:
            if len(earlier.prompt) >= shared and _extends(request, earlier):
                parent, shared = earlier, len(earlier.prompt)
                break
        if parent is None and request.prompt and request.prompt[0].part.kind == "result":
            parent = by_call_id.get(request.prompt[0].part.call_id)  # The provider keeps the history.
        if parent is None:
            parent = next((earlier for earlier in recent if added_text(request, earlier)), None)
            shared = len(request.prompt) if parent else 0
        request.parent, request.shared = parent, shared
        continued.add(parent)
        recent.appendleft(request)
        by_call_id |= dict.fromkeys(request.call_ids, request)
        for said in request.reply:
            by_answer[said].appendleft(request)


def added_text(request: Request, earlier: Request) -> str:
    """Return what a request adds to the earlier one's last message, as an agent does that keeps its history in it."""
    own, other = request.prompt, earlier.prompt
    if not (own and len(own) == len(other) and request.voice is earlier.voice and own[:-1] == other[:-1]):
        return ""
    text, start = own[-1].part.value, other[-1].part.value
    if not (isinstance(text, str) and isinstance(start, str) and text.startswith(start) and earlier.reply):
        return ""
    added = text[len(start) :]
    return added if str(earlier.reply[-1].part.value).strip() in added else ""


def _quoted(
    request: Request, by_answer: dict[Said, deque[Request]], continued: Container[Request | None]
) -> tuple[Request | None, int]:
    """Return the request whose answer comes last in this one's prompt, and the place after that answer."""
    prompt = request.prompt
    for end in range(len(prompt), 0, -1):
        # Where both have it at the same place it is an example, which the earlier one happened to echo.
        found = [
            earlier
            for earlier in by_answer.get(prompt[end - 1], ())
            if len(earlier.prompt) < end or earlier.prompt[:end] != prompt[:end] or _is_a_window(earlier)
        ]
        if found:
            ranks = [
                (
                    len(one.prompt) + len(one.reply) == end and one.prompt == prompt[: len(one.prompt)],
                    one.prompt[-1:] == prompt[: max(0, end - len(one.reply))][-1:],
                    one.voice is request.voice,
                    one not in continued,
                )
                for one in found
            ]
            return found[ranks.index(max(ranks))], end
    return None, 0


def _is_a_window(request: Request) -> bool:
    """Say whether it has left out some of its history, so that the places in its prompt mean nothing."""
    return request.parent is not None and len(request.prompt) <= len(request.parent.prompt)


def _extends(request: Request, earlier: Request) -> bool:
    """Say whether it is the earlier one sent again after a failure, or with more at its end."""
    length = len(earlier.prompt)
    return (
        0 < length <= len(request.prompt) - (bool(earlier.reply) and not earlier.error)
        and request.voice is earlier.voice
        and earlier.span["end_ns"] <= request.span["start_ns"]
        and request.prompt[:length] == earlier.prompt
    )


def conversation(stretches: Sequence[Stretch], heard: Container[str]) -> set[Request]:
    """Return the requests that are the agent's own conversation. `heard` has the texts that its user gave it."""
    requests = [request for stretch in stretches for request in stretch.requests]
    depths: dict[Request | None, int] = {}
    for request in requests:
        depths[request] = 1 + (depths.get(request.parent, 0) if _goes_on(request) else 0)
    main: set[Request] = set()
    voices: set[Said | None] = set()

    def take(request: Request) -> None:
        path = list(_path(request, main))
        main.update(path)
        voices.update(one.voice for one in path if one.voice)

    def hears(request: Request) -> bool:
        return bool(request.prompt) and plain(request.prompt[-1].part.value) in heard

    def best_of(requests: Sequence[Request], returned: Sequence[str]) -> tuple[tuple[int, ...], Request]:
        def rank(request: Request) -> tuple[int, ...]:
            text = request.text
            resembles = bool(text) and any(_is_in(text, own) or own in text for own in returned[:1])
            return (
                request.voice in voices,
                depths[request],
                hears(request),
                resembles,
                not request.reply,
                len(text),
            )

        return max(((rank(request), request) for request in reversed(requests)), key=itemgetter(0))

    unanswered = []
    for stretch in stretches:
        if giving := [request for request in stretch.requests if _gave(request, stretch.returned)]:
            take(best_of(giving, stretch.returned)[1])
        elif stretch.requests:
            unanswered.append(stretch)
    for stretch in sorted(unanswered, key=lambda stretch: best_of(*stretch)[0], reverse=True):
        _, best = best_of(*stretch)
        # A turn may have been refused by a guardrail alone.
        if not (voices and stretch.returned) or best.voice in voices or depths[best] > 1:
            take(best)
    judged = set(main)
    for last in sorted(requests, key=lambda request: -depths[request]):
        if last not in judged and depths[last] > 1:
            judged.update(path := list(_path(last, main)))
            if _is_a_stage(path, main):
                take(last)
    models, parallel = {request.model for request in main}, _parallel(requests)
    for request in requests:
        if request.voice:
            belongs = request.voice in voices
        else:
            belongs = (request.model in models and hears(request) and not voices) or (
                request.parent in main and _goes_on(request) and not request.reply
            )
        if belongs and request not in parallel:
            take(request)
    return main


def _goes_on(request: Request) -> bool:
    """Say whether it is its parent's next step, and no outsider that is shown the history. A handoff is a tool call."""
    parent = request.parent
    return parent is not None and (parent.voice is request.voice or _calls_tools(parent))


def _calls_tools(request: Request) -> bool:
    return any(said.part.kind == "call" for said in request.reply)


def _path(request: Request | None, known: Container[Request]) -> Iterator[Request]:
    while request and request not in known:
        yield request
        request = request.parent


def _gave(request: Request, returned: Sequence[str]) -> bool:
    """Say whether the agent returned this answer, as it is or within a longer text."""
    text = request.text
    arguments = [plain(said.part.value) for said in request.reply if said.part.kind == "call"]
    return any(
        own == text or own in arguments or (len(text) >= _MIN_QUOTED_CHARS and _is_in(text, own))
        for own in returned
    )


def _is_in(text: str, returned: str) -> bool:
    return returned.find(text, 0, _SEARCHED_CHARS) >= 0


def _is_a_stage(path: Sequence[Request], main: set[Request]) -> bool:
    """Say whether these calls are a loop of the agent's before or after the rest, and not one amid it."""
    if len(path) < 2 or not any(map(_calls_tools, path)):
        return False
    start_ns, end_ns = path[-1].span["start_ns"], path[0].span["start_ns"]
    return not any(
        (request.parent or request).span["start_ns"] <= end_ns and request.span["start_ns"] >= start_ns
        for request in main
    )


def _parallel(requests: Sequence[Request]) -> set[Request]:
    """Return those that ran at the same time as another with the same instructions."""
    found: set[Request] = set()
    latest: dict[Said | None, Request] = {}
    for request in requests:
        other = latest.get(request.voice)
        if other and other.span["end_ns"] > request.span["start_ns"] and other is not request.parent:
            found |= {other, request}
        if other is None or other is request.parent or other.span["end_ns"] < request.span["end_ns"]:
            latest[request.voice] = request
    return found
