"""Which tool calls of a trial were parallel, so that their order can be set aside when trials are compared."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from evalfleet_core.gates.differences import same
from evalfleet_core.model.results import Span
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.messages import exchange, message
from evalfleet_core.traces.model_calls import is_model_span
from evalfleet_core.traces.pool import Pool, pooled_values

_REACH = 64
"""How many places a call may move."""
_MAX_UNMATCHED = 16
"""Past this many differences, two trials have gone their own ways."""
_REPLIES_TRIED = 8
_REPLY_KEYS = ("gen_ai.output.", "gen_ai.completion", "llm.output_messages")


class Trajectory:
    """A trial's tool calls, and its trace. Two are parallel if they overlapped, or one reply asked for both.

    A call whose span is gone is parallel to none. Nothing is read from the trace until it is needed.
    """

    def __init__(self, calls: Sequence[Any], spans: Sequence[Span], pool: Pool) -> None:
        self.calls = [call if isinstance(call, Mapping) else {"args": call} for call in calls]
        self._spans, self._pool = spans, pool
        self._asked: dict[str, list[str]] = {}

    def are_parallel(self, one: int, other: int) -> bool:
        if one not in self._own or other not in self._own:
            return False
        # Calls that are made within tools are as parallel as those tools are.
        for first, second in zip(self._within(one), self._within(other), strict=False):
            if first != second:
                a, b = self._own[first], self._own[second]
                if a["start_ns"] < b["end_ns"] and b["start_ns"] < a["end_ns"]:
                    return True
                return (reply := self._reply(first)) is not None and reply == self._reply(second)
        return False

    @cached_property
    def _own(self) -> dict[int, Span]:
        """Each call's span. A framework may have traced a tool that `@tool` traced too."""
        spans, places = defaultdict[str, list[Span]](list), defaultdict[str, list[int]](list)
        for span in sorted(self._spans, key=lambda span: span["start_ns"]):
            attributes = span["attributes"]
            spans[str(attributes.get(names.TOOL_NAME) or attributes.get("tool.name") or span["name"])] += [
                span
            ]
        for index, call in enumerate(self.calls):
            places[str(call.get("name"))].append(index)
        found: dict[int, Span] = {}
        for name, indices in places.items():
            ours = [span for span in spans[name] if names.STUBBED in span["attributes"]]
            if whole := [one for one in (ours, spans[name]) if len(one) == len(indices)]:
                found |= zip(indices, whole[0], strict=True)
        return found

    @cached_property
    def _parents(self) -> dict[str, str | None]:
        return {span["span_id"]: span["parent_span_id"] for span in self._spans}

    @cached_property
    def _places(self) -> dict[str | None, int]:
        return {span["span_id"]: index for index, span in self._own.items()}

    def _within(self, index: int) -> list[int]:
        """Return the calls that this one was made within, the outermost first, and then itself."""
        chain: dict[str, None] = {}
        span_id: str | None = self._own[index]["span_id"]
        while span_id and span_id not in chain:  # An outside harness's spans may form a loop.
            chain[span_id] = None
            span_id = self._parents.get(span_id)
        return [self._places[one] for one in reversed(chain) if one in self._places]

    @cached_property
    def _replies(self) -> list[Span]:
        models = (span for span in self._spans if is_model_span(span["attributes"]))
        return sorted(models, key=lambda span: span["end_ns"])

    def _reply(self, index: int) -> str | None:
        """Return the id of the last reply that asked for the call's tool, if it asked for several calls."""
        stop = bisect_right(self._replies, self._own[index]["start_ns"], key=lambda span: span["end_ns"])
        for span in reversed(self._replies[max(0, stop - _REPLIES_TRIED) : stop]):
            if self.calls[index].get("name") in (asked := self._asked_by(span)):
                return span["span_id"] if len(asked) > 1 else None
        return None

    def _asked_by(self, span: Span) -> list[str]:
        if span["span_id"] not in self._asked:
            # Its prompt may be the whole conversation, and is left in the pool.
            wanted = [value for value in pooled_values(span) if value.key.startswith(_REPLY_KEYS)]
            _, answered = exchange(self._pool.whole({**span, "pooled": wanted}))
            parts = (part for one in answered for part in message(one).parts)
            self._asked[span["span_id"]] = [part.name for part in parts if part.kind == "call"]
        return self._asked[span["span_id"]]


def matched_order(baseline: Trajectory, candidate: Trajectory) -> list[int]:
    """Return the candidate's calls by their places, with parallel ones in the baseline's order.

    A call passes another only if the two were parallel in either trial.
    """
    order = list(range(len(candidate.calls)))

    def twin(index: int, after: int) -> int | None:
        """Return the baseline's next call that is the same as this one of the candidate."""
        later = range(after + 1, min(after + _REACH, len(baseline.calls)))
        return next((one for one in later if _are_alike(baseline.calls[one], candidate.calls[index])), None)

    def may_pass(moved: int, passed: int, place: int) -> bool:
        if candidate.are_parallel(moved, passed):
            return True
        return (other := twin(passed, place)) is not None and baseline.are_parallel(place, other)

    unmatched = 0
    for place, wanted in enumerate(baseline.calls[: len(order)]):
        if _are_alike(wanted, candidate.calls[order[place]]):
            continue
        ahead = order[place : place + _REACH]
        # Failing the same call, one that the baseline lacks is its counterpart, and best one of the same tool.
        alike = [one for one in ahead if _are_alike(wanted, candidate.calls[one])]
        new = [] if alike else [one for one in ahead if twin(one, place) is None]
        new.sort(key=lambda one: candidate.calls[one].get("name") != wanted.get("name"))
        for moved in alike or new:
            if all(may_pass(moved, passed, place) for passed in ahead[: ahead.index(moved)]):
                order.insert(place, order.pop(place + ahead.index(moved)))
                break
        unmatched += not _are_alike(wanted, candidate.calls[order[place]])
        if unmatched == _MAX_UNMATCHED:
            break
    return order


def _are_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.get("name") == other.get("name") and same(one.get("args"), other.get("args"))
