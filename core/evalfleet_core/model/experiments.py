"""An experiment, what it pins, and what its driver asks for."""

from typing import Annotated, Any, Literal, NamedTuple, NotRequired, cast

from annotated_types import Ge, Gt, Le, MaxLen
from typing_extensions import TypedDict

from evalfleet_core.fresh.model import Explanation, Fresh
from evalfleet_core.model.exclusions import Exclusion
from evalfleet_core.model.scalars import Amount, Count, Driver, Name, Positive, Status, SubjectKind
from evalfleet_core.model.scale import ScaleKeys
from evalfleet_core.model.summary import Summary
from evalfleet_core.model.verdict import Verdict

# The keys under which an experiment's config holds its context manifest.
CONFIG_KEY = "context_manifest"
DIGEST_KEY = "context_manifest_digest"


class ScorerSpec(ScaleKeys):
    """A scorer as an eval declares it."""

    name: Name
    digest: str
    """Of the scorer's code and parameters: a new digest makes a new version."""
    source_digest: str
    """Of its source text alone, which must be the same on every worker."""
    built_in_digest: NotRequired[str]
    """Of evalfleet's own scorer code, or empty if it runs none. The first release did not record it."""


class PinnedScorer(ScorerSpec):
    """A scorer with the version that the registry gave it."""

    scorer_id: str
    version: int


class Code(TypedDict):
    """An experiment's code snapshot, and where its eval is in it."""

    digest: str
    eval_file: str
    """From the project's root, as are the other paths here."""
    eval_name: str
    left_out: list[str]
    """Some of the project's files that the snapshot lacks, so that an error can say so."""
    excluded: NotRequired[list[str]]
    """Those of them that `files=` excludes."""
    more_left_out: NotRequired[list[str]]
    """Patterns that cover the files for which `left_out` had no room. A star matches slashes too."""
    place: NotRequired[str]
    """Where the project's root is in a checkout, if that must have room for something beside it."""
    imports: NotRequired[list[tuple[str, str]]]
    """The name and path of each package that the eval reached through `PYTHONPATH` or an editable install."""
    env_files: NotRequired[list[str]]
    origin: NotRequired[str]
    """Where the project's root was, by which an embedded worker finds the `env_files` and knows a live path."""
    variables: NotRequired[list[str]]
    """The names of the variables that a worker must have."""


class Git(TypedDict):
    """The state of the project's repository when an experiment started."""

    commit: str | None
    branch: str | None
    dirty: bool
    """Whether any file differed from the commit, or was neither tracked nor ignored."""


class Selection(TypedDict, total=False):
    """Which cases to run, as `run`'s flags of these names gave it."""

    tags: list[str]
    case_ids: list[str]
    failing: list[Name]
    regressed: list[Name]
    """The experiments in any of which a case must have failed, or regressed. A sweep has one for each arm."""
    sample: Positive
    seed: int
    limit: Positive


class PinnedDataset(TypedDict):
    """The dataset revision that an experiment's cases came from."""

    dataset_id: str
    name: str
    revision: int


class Gates(TypedDict, total=False):
    """What the experiment must meet for its command to exit 0, beside `max_errors`."""

    baseline: Name | None
    """None where `previous` was asked for and there was none."""
    anchor: list[Name]
    """The runs that drift is measured from. Only `previous` brings them."""
    alarm_share: Annotated[float, Gt(0), Le(1)]
    """Its part of a night's budget of false alarms, from which every test of it spends. By default, all of it."""
    stop_early: Annotated[float, Gt(0)]
    """The drop that a sample must rule out for the run to end on it."""
    order_seed: int
    """What shuffles the cases of a run that may stop early."""
    tolerance: Amount
    per_case: bool
    confirm: bool
    """Whether fresh trials decide on cases that fell, if the test cannot. By default they do."""
    explain: bool
    """Whether the command that sees it end red goes on to find the cause."""
    min_scores: dict[str, float]
    max_scores: dict[str, float]
    max_total_cost_usd: Amount
    max_p90_latency_s: Amount


class Source(TypedDict):
    """The experiment whose results a retry, a rescore or a continuation starts from."""

    experiment_id: Name
    command: Literal["retry", "rescore", "resume"]
    """`resume` goes on with an unfinished experiment whose built-in scorers are gone."""
    calls_agent: bool
    as_stored: bool
    changed_expected: NotRequired[Count]
    """How many cases a rescore gave the eval's present `expected`."""
    own_cases: NotRequired[bool]
    """Whether the cases are sent, since some differ from the source's, and not copied."""
    reads: NotRequired[list[str]]
    """The arguments of the scorers with a new version. A trial runs again unless these were stored whole."""


class Plan(TypedDict):
    """What an experiment pins at its start, beside its cases, config and scorers."""

    trials: Positive
    verify_timeout_s: Annotated[float, Ge(0)]
    cases_digest: str
    code: Code | None
    """None under `Eval.run()`, whose code lives in the calling process."""
    max_errors: NotRequired[str]
    """The `--max-errors` given at the start, which `resume` applies too."""
    early_abort: NotRequired[bool]
    budgets_cost: NotRequired[bool]
    """Whether the eval's `Budget` limits a trial's cost."""
    has_metrics: NotRequired[bool]
    """Whether the eval has metrics of its own, which are computed as the experiment ends."""
    git: NotRequired[Git | None]
    selection: NotRequired[Selection]
    set_keys: NotRequired[list[str]]
    """The keys of the config that `--set` gave."""
    sweep_keys: NotRequired[list[str]]
    """Those that `--sweep` gave. Their values are the experiment's arm."""
    dataset: NotRequired[PinnedDataset]
    gates: NotRequired[Gates]
    source: NotRequired[Source]
    fresh: NotRequired[Fresh]
    recorded: NotRequired[bool]
    """Whether its trials' model exchanges are recorded. The first release's were not."""
    reuse: NotRequired[Name]
    """The experiment whose recordings answer its model requests. A retry or a rescore keeps it only as a mark."""
    case_secrets: NotRequired[list[str]]
    """The variables to which its cases refer, in place of the secrets that they held."""


class NewExperiment(TypedDict):
    """The request that creates an experiment."""

    experiment_id: Annotated[str, MaxLen(64)]
    """Chosen by the client, so that the request can be repeated."""
    name: Name
    config: dict[str, Any]
    plan: Plan
    scorers: list[ScorerSpec]
    subject_kind: NotRequired[SubjectKind | None]
    subject_id: NotRequired[Name | None]
    driver: Literal["fleet", "embedded", "caller"]
    driver_id: Name
    concurrency: Positive | None
    max_cost_usd: NotRequired[Amount | None]
    suite_id: NotRequired[Name | None]


class CaseBatch(TypedDict):
    """Consecutive cases to store, from the position `start`."""

    start: Count
    cases: list[tuple[Name, str]]
    """Each case's id, and its `CaseBody` as JSON text."""


class Progress(TypedDict):
    """How many of an experiment's trials have a result."""

    done: int
    total: int


class Failure(TypedDict):
    """Why an experiment failed, and the cases that it failed on."""

    reason: str
    case_ids: list[str]
    continued_as: NotRequired[Name]
    """The continuation that ended it, by taking its place."""


class Tally(TypedDict):
    """Running figures, kept up with each commit. The summary is derived from the results instead."""

    outcomes: dict[str, int]
    scores: dict[str, float | None]
    scorer_errors: int
    """Trials with at least one."""
    cost_usd: NotRequired[float]
    """What the agent, the scorers and superseded attempts are known to have spent."""
    carried_usd: NotRequired[float]
    """The part of that which a retry or a rescore took from its source."""
    unpriced: NotRequired[list[str]]
    """Models with a call of unknown cost."""


PauseKind = Literal[
    "asked",
    "cost_cap",
    "disk_nearly_full",
    "disk_full",
    "worker_disk_full",
    "outdated_scorers",
    "baseline",
    "finalizer",
    "no_able_worker",
    "provider",
    "unknown_price",
]
"""`asked` is any pause that a client requested, and `baseline` a wait for a paused rescore of the baseline.

The two that name a disk and no worker are about the store's.
"""


class Pause(NamedTuple):
    """Why a running experiment starts no more trials: a message for people, and a kind for code."""

    message: str
    kind: PauseKind


class ProviderWait(TypedDict):
    """The model that an experiment's trials are waiting for."""

    origin: str
    model: str
    requests_per_min: float | None
    """The rate that was found, or the eval's own ceiling if that is lower."""
    tokens_per_min: float | None
    error: str | None
    """What the provider says, if it takes nothing at all. Otherwise the run goes on, at that rate."""


class Stall(TypedDict):
    """What keeps a running experiment from advancing. Unlike a pause, it ends by itself once that is mended."""

    kind: Literal["no_workers", "no_able_worker", "no_driver", "no_broker", "no_registry", "provider"]
    message: str
    provider: NotRequired[ProviderWait]


class PublicExperiment(TypedDict):
    """An experiment as users read it. A field that is added here becomes public."""

    experiment_id: str
    workspace_id: str
    suite_id: str | None
    name: str
    status: Status
    paused: str | None
    failure: Failure | None
    verdict: Verdict | None
    """None unless it is completed, and has results."""
    explanation: Explanation | None
    accepted_at: float | None
    progress: Progress
    summary: Summary | None
    """None only where the request asked to leave a running experiment's summary out."""
    subject_kind: str | None
    subject_id: str | None
    config: dict[str, Any]
    plan: Plan | None
    """None for an outside harness's experiment."""
    scorers: list[PinnedScorer]
    driver: Driver
    concurrency: int | None
    max_cost_usd: float | None
    started_at: float
    finished_at: float | None
    excluded_workers: list[Exclusion]


class Experiment(PublicExperiment):
    """An experiment as evalfleet's own processes read it."""

    pause_kind: PauseKind | None
    tally: Tally
    driver_id: str | None
    sealed: bool


def public(experiment: Experiment) -> PublicExperiment:
    """Return the experiment without the fields that only evalfleet's own processes read."""
    fields = cast(dict[str, Any], experiment)
    return cast(PublicExperiment, {name: fields[name] for name in PublicExperiment.__annotations__})


class Takeover(TypedDict):
    """The request with which a driver resumes an experiment."""

    driver: Literal["fleet", "embedded", "caller"]
    driver_id: Name
    concurrency: Positive | None
    dead_driver_id: Name | None
    """A driver that the caller knows to be dead, whose lease therefore need not run out."""
    max_cost_usd: NotRequired[Amount | None]
    """A new cap on the experiment's cost."""


class TrialRef(TypedDict):
    """The ids that name one trial."""

    experiment_id: Name
    case_id: Name
    trial: Count


class SentTrial(NamedTuple):
    """A trial that a dispatch hands to the broker."""

    case_id: str
    trial: int
    urgent: bool


class Dispatch(TypedDict):
    """The registry's answer to a driver that asks what is due."""

    trials: list[SentTrial]
    shards: list[tuple[int, int]]
    """Ranges of trial numbers to read back. Not empty only when the caller is to launch the finalizer."""
    experiment: Experiment
    running: int
    spare: int
    """How many more of its trials are out than the workers have slots."""
    workers: int
    stall: Stall | None
    waiting_for: NotRequired[list[str]]
    """The fresh trials that must end before it can be judged."""
    fresh: NotRequired[list["Dispatch"]]
    """What is due of those, unless they are dispatched with a suite."""
    followed_by: NotRequired[str]
    """The next experiment of its suite, which the workers get ready for."""
