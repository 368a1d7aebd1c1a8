"""Choosing the calls that a tool scorer takes as the agent's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from evalfleet._declare.scorer import Score
from evalfleet.scorers._declaring import Noted
from evalfleet.scorers._expected import part
from evalfleet.scorers._tools.known import declared_defaults, known_names
from evalfleet_core.traces.tool_calls import (
    Call,
    Defaults,
    Recorded,
    defaults_of,
    expected_calls,
    recorded_calls,
    reported_calls,
)

FROM_REQUESTS = "Scored on the calls that the model asked for, since their execution was not recorded."


class Made(NamedTuple):
    """The calls that an agent made, and the defaults of their tools."""

    calls: list[Call]
    defaults: Defaults
    are_requests: bool

    def score(self, value: float, comment: str | None = None) -> Score:
        """A score that says so if it rests on the model's requests."""
        comments = filter(None, (comment, FROM_REQUESTS if self.are_requests else None))
        return Score(value, comment=" ".join(comments) or None)

    def bare(self, value: float) -> float | Score:
        """The value alone, unless there is that to say."""
        return Noted(value, comment=FROM_REQUESTS) if self.are_requests else value


def wanted_calls(expected: Any) -> list[Call] | None:
    return None if part(expected, "tools") is None else expected_calls(expected)


def made_calls(output: Any, recorded: Recorded, requests: Recorded, wanted: Sequence[Call] = ()) -> Made:
    """The recorded calls, else those that the output reports, else those that the model asked for.

    A record gives way to the requests if they hold an expected tool whose calls nothing would have recorded.
    """
    defaults = {**declared_defaults(), **defaults_of(requests, recorded)}
    calls = recorded_calls(recorded) or reported_calls(output)
    asked = recorded_calls(requests)
    unseen = {name for name, _ in asked} & {name for name, _ in wanted} - {name for name, _ in calls}
    if asked and (not calls or (recorded and unseen and unseen - known_names())):
        return Made(asked, defaults, True)
    return Made(calls, defaults, False)
