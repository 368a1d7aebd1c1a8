"""Where a trial's transcript is read from: its trace, one of its spans, or its output or input."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces.messages import exchange
from evalfleet_registry.viewer.trial.transcript import entries, stored
from evalfleet_registry.viewer.trial.transcript.entries import Entry
from evalfleet_registry.viewer.trial.transcript.requests import Request, Step

PER_PAGE = 100
OUTPUT = "output"
"""What the address names in place of a span, for the conversation that the output holds."""


class Transcript(NamedTuple):
    """A conversation, and the part of the trial that it is from."""

    entries: list[Entry]
    part: Literal["output", "spans", "input"]
    span: Span | None = None
    has_another: bool = False
    """Whether the output holds one too."""

    @property
    def failed_at(self) -> int | None:
        """The index of the agent's last failure, if no answer came after it."""
        for at in reversed(range(len(self.entries))):
            if (entry := self.entries[at]).kind == "failure" and not entry.aside:
                return at
            if entry.is_answer and not entry.aside:
                break
        return None


def of_span(span: Span) -> Transcript:
    asked, answered = exchange(span)
    return Transcript(entries.of_messages([*asked, *answered], span["span_id"]), "spans", span)


def of_output(result: Result) -> Transcript:
    return Transcript(entries.of_messages(stored.of_output(result)), "output")


def of_trial(result: Result, events: Sequence[Request | Step]) -> Transcript:
    """Return the conversation in the agent's requests, or else in its output, its turns or its input."""
    traced, in_output = entries.of_trace(events, result), stored.of_output(result)
    owners = {event.owner for event in events if isinstance(event, Request)}
    has_turns = any(entry.kind == "message" and not entry.aside for entry in traced)
    # Only the turns' spans say between which of them a simulated user spoke.
    if "" in owners or (has_turns and (owners or not in_output)):
        return Transcript(traced, "spans", has_another=bool(in_output))
    asides = [entry for entry in traced if entry.aside]
    if found := in_output or stored.of_input(result):
        return Transcript(entries.of_messages(found) + asides, "output" if in_output else "input")
    return Transcript(asides, "spans")
