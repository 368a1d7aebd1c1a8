"""How a request that has no recorded reply differs from the one that the stored trial made in its place."""

import json
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from evalfleet._boundary.metering.prompts import SYSTEM_FIELDS, messages_of, parts_of, prompt_of
from evalfleet._boundary.replaying.exact import Miss
from evalfleet_core.base.figures import as_text
from evalfleet_core.base.values import REDACTED, storable
from evalfleet_core.model.results import Span, Trace
from evalfleet_core.recordings import Exchange, Flaw
from evalfleet_core.secrets.headers import without_credentials_in
from evalfleet_core.traces import messages
from evalfleet_core.traces.model_calls import BOUNDARY_SCOPE, SCOPE
from evalfleet_core.traces.pool import Pool
from evalfleet_workers.replay.documents import Difference
from evalfleet_workers.tracing.message_cache import MAX_MESSAGE_BYTES

_CONTEXT_LINES = 2
_MAX_LINES = 60
_LINE_CHARS = 160
_SAME_CHARS = 60
_MAX_RIVALS = 50
_AS_RECORDED: dict[Flaw | None, str] = {
    "secret": "is the same, but its reply held a secret or refused the key, and so was not kept",
    "unkept": "is the same, but its reply was too large or in an unknown encoding, and so was not kept",
    "unanswered": "is the same, but the stored trial never got a reply to it",
}
_REPEATED = "repeats an earlier one more often than the stored trial did"
_UNSHOWN = (
    "differs in something that a trace does not keep, such as an image, the text to embed, or the API's path"
)
_SECRET = "differs only where a secret was redacted. Set the secret's variable as it was in the run"


class _Line(NamedTuple):
    place: str
    text: str


class _Asked(NamedTuple):
    """A request as a trace keeps it."""

    settings: Any
    messages: list[Any]


def difference_of(miss: Miss, exchanges: Sequence[Exchange], trace: Trace) -> Difference:
    own = sorted((one for one in exchanges if one.asker == miss.asker), key=lambda one: one.started_ms)
    left = [one for one in own if one.key in miss.left]
    reason, lines = _explained(miss, own, left, trace)
    return {"asker": miss.asker, "request": len(own) - len(left) + 1, "reason": reason, "lines": lines}


def _explained(
    miss: Miss, own: Sequence[Exchange], left: Sequence[Exchange], trace: Trace
) -> tuple[str, list[str]]:
    same = [one for one in own if one.request == miss.request]
    if same and (reason := _AS_RECORDED.get(same[-1].flaw)):
        return reason, []
    new = _as_kept(miss)
    if not left:
        last = _text_lines(_Asked({}, new.messages))[-_CONTEXT_LINES - 1 :]
        reason = _REPEATED if same else "is one more than the stored trial made"
        return reason, _changes([], last)
    # Requests that were under way together may come in any order.
    rivals = [one for one in left if one.started_ms <= left[0].ended_ms][:_MAX_RIVALS]
    pool, wanted = Pool(trace.get("pool", {})), set(_text_lines(new))
    stored = (_stored(one, trace["spans"], pool) for one in rivals)
    old = min(stored, key=lambda one: len(wanted.symmetric_difference(_text_lines(one))))
    for lines_of in (_text_lines, _json_lines):
        if lines := _changes(lines_of(old), lines_of(new)):
            return "differs from the recorded one", lines
    return _SECRET if REDACTED in json.dumps(old) else _UNSHOWN, []


def _as_kept(miss: Miss) -> _Asked:
    prompt = prompt_of(miss.document if miss.is_prompted else {})
    asked = [one for item in prompt.items for one in messages_of(item)]
    if system := [part for block in prompt.system for part in parts_of(block)]:
        asked.insert(0, {"role": "system", "content": system})
    settings, *kept = (
        storable(one, MAX_MESSAGE_BYTES).value
        for one in (json.loads(without_credentials_in(miss.settings)), *asked)
    )
    return _Asked(settings, kept)


def _stored(exchange: Exchange, spans: Sequence[Span], pool: Pool) -> _Asked:
    """Find the request's messages. A child process's exchange names no span, and ended when its span did."""
    calls = [span for span in spans if span["attributes"].get(SCOPE) == BOUNDARY_SCOPE]
    if exchange.span_id:
        calls = [span for span in calls if span["span_id"] == exchange.span_id]
    span = min(calls, key=lambda span: abs(span["end_ns"] / 1e6 - exchange.ended_ms), default=None)
    asked = (
        messages.exchange(pool.whole(span))[0] if span else ["(The trace was cut, and lacks its messages.)"]
    )
    return _Asked(messages.decoded(exchange.settings), asked)


def _text_lines(asked: _Asked) -> list[_Line]:
    """Lay a request out as a person would read it, without the ids of its tool calls."""
    settings = asked.settings if isinstance(asked.settings, dict) else {}
    lines = [line for key in settings if key not in SYSTEM_FIELDS for line in _lines(key, settings[key])]
    for number, stored in enumerate(asked.messages, 1):
        role, parts = messages.message(stored)
        for part in parts:
            call = f", calling {part.name}" if part.kind == "call" else ""
            lines += _lines(f"message {number} ({role}{call})", part.value)
    return lines


def _json_lines(asked: _Asked) -> list[_Line]:
    """Lay out what `_text_lines` leaves out, but for those ids, which may differ in requests that are the same."""
    numbered = (
        line for number, one in enumerate(asked.messages, 1) for line in _lines(f"message {number}", one)
    )
    return [*_lines("settings", asked.settings), *(line for line in numbered if '"id": ' not in line.text)]


def _lines(place: str, value: Any) -> list[_Line]:
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return [_Line(place, line) for line in as_text(text).split("\n")]


def _changes(old: Sequence[_Line], new: Sequence[_Line]) -> list[str]:
    """Return a diff, in which a line that starts with `@` says where those after it are."""
    shown, place = [], None
    for mark, line in _marked(old, new):
        if line.place != place:
            shown.append(f"@ {(place := line.place)}")
        shown.append(f"{mark} {line.text[:_LINE_CHARS]}{'…' * (len(line.text) > _LINE_CHARS)}")
    more = len(shown) - _MAX_LINES
    return shown[:_MAX_LINES] + ([f"@ and {more:,} more lines"] if more > 0 else [])


def _marked(old: Sequence[_Line], new: Sequence[_Line]) -> Iterator[tuple[str, _Line]]:
    # An added message renumbers those after it, so a line is matched without its number.
    old_keys, new_keys = (
        [(line.place.partition("(")[2] or line.place, line.text) for line in side] for side in (old, new)
    )
    for group in SequenceMatcher(None, old_keys, new_keys).get_grouped_opcodes(_CONTEXT_LINES):
        changed = {
            line.place for kind, a, b, c, d in group if kind != "equal" for line in (*old[a:b], *new[c:d])
        }
        for kind, a, b, c, d in group:
            before, after = list(old[a:b]), list(new[c:d])
            if kind == "equal":
                yield from ((" ", line) for line in after if line.place in changed)
                continue
            for index in range(min(len(before), len(after))):
                before[index], after[index] = _from_where_they_part(before[index], after[index])
            yield from (("-", line) for line in before)
            yield from (("+", line) for line in after)


def _from_where_they_part(old: _Line, new: _Line) -> tuple[_Line, _Line]:
    pairs = enumerate(zip(old.text, new.text, strict=False))
    same = next((index for index, (one, other) in pairs if one != other), min(len(old.text), len(new.text)))
    if same <= _LINE_CHARS - _SAME_CHARS:
        return old, new
    start = same - _SAME_CHARS
    return old._replace(text=f"…{old.text[start:]}"), new._replace(text=f"…{new.text[start:]}")
