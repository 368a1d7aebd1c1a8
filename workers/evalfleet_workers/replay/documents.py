"""What the command and the process that replays a trial tell each other, as files in a folder of their own."""

from typing import TypedDict

from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Result, Trace
from evalfleet_core.recordings import Asker

REQUEST_FILE = "request.json"
ANSWER_FILE = "answer.json"


class Request(TypedDict):
    """A stored trial, and how to run it again."""

    experiment: Experiment
    stored: Result
    case: str
    trace: Trace
    """It is pooled, and its pool holds the recording."""
    trace_id: str
    """The replay's own, which names the folder of its replies."""
    target: str | None
    """The eval as `FILE[:NAME]`, or None for the pinned one."""
    checkout: str | None
    is_live: bool
    opens_debugger: bool


class Difference(TypedDict):
    """The first request that the recording could not answer."""

    asker: Asker
    request: int
    """Its place among the asker's requests, from 1."""
    reason: str
    """The rest of a sentence of which the request is the subject."""
    lines: list[str]


class Answer(TypedDict, total=False):
    """How a replay ended. One that stopped at a difference has no result."""

    result: Result
    trace: Trace
    difference: Difference
    error: str
    """Why the eval cannot be run."""
