"""What an experiment knows of its workers. It is a column of its row, so that a commit needs no query for it."""

from typing import Literal, NamedTuple, NotRequired, TypedDict

from evalfleet_core.model.exclusions import Trouble


class LoadFailure(Trouble):
    """A worker's trouble with loading the eval, which is kept until it next ends a trial."""

    since: float
    retry_at: float | None
    """When it may claim a trial again. None once it has, since it may well be running it."""


class Held(NamedTuple):
    """A provisional failure. The result itself waits in the trial's lease."""

    number: int
    trace_id: str
    symptom: str


class Streak(TypedDict):
    """A worker's trials from a failure on, for as long as they fail much more often than its peers' do."""

    runs: int
    failures: int
    case_ids: list[str]
    """The first few that failed."""
    held: list[Held]
    failed_at: float
    error: str
    """The latest."""


class Check(TypedDict):
    """Some of a suspect's failed trials being run again in rounds, each first elsewhere and then on the suspect."""

    since: float
    side: Literal["elsewhere", "here"]
    numbers: list[int]
    pending: list[int]
    pairs: int
    """How many runs each side has been given."""
    elsewhere: dict[str, int]
    here: dict[str, int]
    """The failures on each side, by symptom."""
    helpers: list[str]
    """The workers that may run the trials elsewhere."""


class Sickness(TypedDict):
    """The finding that a worker's failures are its own."""

    since: float
    evidence: str
    symptoms: list[str] | None
    """The failures that are its own, or None for all."""
    run_again: int


class Record(TypedDict):
    """How one worker's trials have gone."""

    runs: float
    failures: float
    """Both are of its recent trials, and leave out checks."""
    trusted: bool
    """Whether it has succeeded, or its failures were found to be the agent's."""
    symptoms: NotRequired[list[str]]
    """The first few ways in which its trials have failed."""
    streak: NotRequired[Streak]
    check: NotRequired[Check]
    sick: NotRequired[Sickness]


class Health(TypedDict, total=False):
    """The column itself."""

    load_failures: dict[str, LoadFailure]
    records: dict[str, Record]
    """Only an experiment of the standing fleet has any."""
    has_peers: bool
    """Whether it has had several workers at once. Until then, there is nowhere else to try a failure."""
    crashing: list[str]
    """The cases that crashed last, whose other trials run alone."""
