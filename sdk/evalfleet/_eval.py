"""The declaration of an evaluation."""

import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from evalfleet._client.report import Report
from evalfleet._declare.allow import check_allow
from evalfleet._declare.budget import Budget, Prices, check_budget, check_prices, check_retries
from evalfleet._declare.case import Case, case_files
from evalfleet._declare.environment import check_environment
from evalfleet._declare.fields import Fields, check_fields
from evalfleet._declare.manifest import ContextManifest, check_subject, with_manifest
from evalfleet._declare.quotas import DEFAULT_PATIENCE_S, Quotas, check_quotas
from evalfleet._declare.run_options import RunOptions, check_config
from evalfleet._declare.scale import check_scale
from evalfleet._declare.scorer import Scorer
from evalfleet.scorers import exact_match
from evalfleet_core.base.checks import (
    check_count,
    check_name,
    is_async,
    is_generator,
    quote,
)
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.scalars import SubjectKind
from evalfleet_core.model.summary import TaskMetric

MAX_TRIALS = 10_000
MAX_TIMEOUT_S = 30 * 24 * 3600

Cases = Iterable[Mapping[str, Any] | Case]
Data = str | os.PathLike[str] | Cases | Callable[[], Cases]


class Eval:
    """An agent, its cases and its scorers. Declaring one checks the arguments, and reads and runs nothing.

    Args:
        data: A file path relative to the eval file, an iterable of dicts or `Case`s, or a function that
            returns such an iterable.
        dataset: In place of `data`, the id or exact name of a dataset in the registry.
        task: `task(input)`, sync or async. It also gets the `Case` if it declares a further parameter `case`.
        scores: Functions, or dicts of `scorer` and any of `name`, `better` and `range`. The default is
            `exact_match`.
        fields: The data's own names for `id`, `input`, `expected`, `metadata` or `tags`. None means none.
        encoding: The data file's encoding, such as `cp1252`, if it is not UTF-8.
        environment: `environment(case)`, sync or async: a generator like a pytest fixture, or a context manager.
            It is set up before the agent and torn down after the scorers. What it yields is `case.env`.
        stubs: By tool name or import path, a function or a fixed value that stands in for the tool.
        allow: What may act for real: a tool's name, a host, `host:port`, a URL prefix, or `"*"`.
        trials: How many times each case runs.
        config: Settings that are recorded with the experiment, and given to the task as `case.config`.
        files: Globs of files that the code snapshot would otherwise leave out. One that starts with `!` excludes.
        optional_env: Names or globs of the variables in the project's `.env` that a worker may lack.
        timeout_s: The agent's deadline in each trial.
        scorer_timeout_s: Each scorer's deadline.
        environment_timeout_s: The deadline of the environment's set-up, and again of its tear-down.
        verify_timeout_s: How long the finalizer waits for a missing trace.
        budget: What the agent may use in each trial.
        prices: By model, US dollars for a million tokens: `input`, `output`, and optionally `cached` and
            `cache_write`. They take precedence over the built-in prices.
        provider_patience_s: How long a model's provider may fail before the experiment pauses. Until then its
            refusals and outages are kept from the agent. 0 hands them to the agent.
        quotas: By model, ceilings on `requests_per_min` and `tokens_per_min`, to leave room for others.
        transient_retries: How often the agent, or a scorer, is called again after raising a 429, 5xx or dropped
            connection that was not a model request's, and so was not held.
        context_manifest: The prompts, files and tools that the agent runs with. It is stored in the config.
        subject_kind: `agent`, `harness` or `skill`: the kind of thing under test, which `subject_id` names.
    """

    # What `from_inspect` sets
    build: "Callable[[Mapping[str, Any]], Eval] | None" = None
    """What makes the eval that runs, where the cases and the scorers depend on the config."""
    metrics: Callable[[Iterable[Mapping[str, Any]]], list[TaskMetric]] | None = None
    """What computes the eval's own metrics from its results."""
    warm_up: Callable[[], None] | None = None
    """What a process does before it runs the first trial."""
    close: Callable[[], Awaitable[None]] | None = None
    """What ends the work that its trials share, in a process that goes on after them."""
    config_keys: Sequence[str] = ()
    """The keys that it reads, beside those of its `config`."""
    notices: Sequence[str] = ()
    found_as: str | None = None
    """The name that finds it in its file, if that is not its own."""

    def __init__(
        self,
        name: str,
        *,
        data: Data | None = None,
        dataset: str | None = None,
        task: Callable[..., Any],
        scores: Iterable[Callable[..., Any] | Mapping[str, Any]] | None = None,
        fields: Fields | None = None,
        encoding: str | None = None,
        environment: Callable[[Case], Any] | None = None,
        stubs: Mapping[str, Any] | None = None,
        allow: Iterable[str] | None = None,
        trials: int = 1,
        config: Mapping[str, Any] | None = None,
        files: Iterable[str | os.PathLike[str]] | None = None,
        optional_env: Iterable[str] | None = None,
        timeout_s: float = 600,
        scorer_timeout_s: float = 300,
        environment_timeout_s: float = 600,
        verify_timeout_s: float = 30,
        budget: Budget | None = None,
        prices: Prices | None = None,
        provider_patience_s: float = DEFAULT_PATIENCE_S,
        quotas: Quotas | None = None,
        transient_retries: int = 0,
        context_manifest: ContextManifest | None = None,
        subject_kind: SubjectKind | None = None,
        subject_id: str | None = None,
    ) -> None:
        self.name = check_name("The eval's name", name)
        self.dataset = _dataset(dataset, data, fields)
        self.data = None if self.dataset else _data(data)
        self.task = task
        self.task_takes_case = _takes_case(task)
        self.task_is_async = is_async(task)
        self.scores = [exact_match] if scores is None else _listed("scores", scores)
        self.environment = check_environment(environment)
        self.scorers = _scorers(self.scores, has_env=environment is not None)
        self.names_scorers = scores is not None
        self.fields = check_fields(fields)
        self.encoding = _encoding(encoding, data)
        self.stubs = _named("stubs", stubs)
        self.allow = check_allow(allow)
        self.trials = check_count("trials", trials, MAX_TRIALS)
        self.config = with_manifest(check_config(config), context_manifest)
        self.context_manifest = context_manifest
        check_subject(subject_kind, subject_id)
        self.subject_kind, self.subject_id = subject_kind, subject_id
        self.files = _files(files)
        self.optional_env = _optional_env(optional_env)
        self.timeout_s = _seconds("timeout_s", timeout_s)
        self.scorer_timeout_s = _seconds("scorer_timeout_s", scorer_timeout_s)
        self.environment_timeout_s = _seconds("environment_timeout_s", environment_timeout_s)
        self.verify_timeout_s = _seconds("verify_timeout_s", verify_timeout_s, zero=True)
        self.budget = check_budget(budget)
        self.prices = check_prices(prices)
        self.provider_patience_s = _seconds("provider_patience_s", provider_patience_s, zero=True)
        self.quotas = check_quotas(quotas)
        self.transient_retries = check_retries(transient_retries)
        self.folder = _declaring_folder(self)
        if isinstance(self.data, str | os.PathLike):
            case_files.add(self.folder / self.data)

    def __repr__(self) -> str:
        return f"Eval({self.name!r})"

    def configured(self, overrides: Mapping[str, Any]) -> "Eval":
        """Return the eval that runs with these values in its config, which for most is this one."""
        return self.build({**self.config, **overrides}) if self.build else self

    def run(
        self,
        *,
        cases: Iterable[str | int] | None = None,
        limit: int | None = None,
        config: Mapping[str, Any] | None = None,
        baseline: Report | str | None = None,
        concurrency: int | None = None,
        resume: str | None = None,
    ) -> Report:
        """Run the eval with the agent in this process.

        Args:
            cases: The ids of the cases to run, as `--case` gives them.
            limit: Run only the first so many.
            config: Values that override the eval's config, as `--set` gives them.
            baseline: What `Report.verdict` holds the run against: a report, an experiment's id, or `previous`.
            concurrency: How many trials may run at once.
            resume: The id of an interrupted experiment to go on with, under the choices that it began with.
        """
        options = RunOptions.checked(cases, limit, config, baseline, concurrency, resume)
        from evalfleet_orchestrator.embedded.in_process import run

        return run(self, options)

    async def arun(
        self,
        *,
        cases: Iterable[str | int] | None = None,
        limit: int | None = None,
        config: Mapping[str, Any] | None = None,
        baseline: Report | str | None = None,
        concurrency: int | None = None,
        resume: str | None = None,
    ) -> Report:
        """Do what `run` does, on the running event loop. Cancelling it commits nothing for the interrupted trials."""
        options = RunOptions.checked(cases, limit, config, baseline, concurrency, resume)
        from evalfleet_orchestrator.embedded.in_process import arun

        return await arun(self, options)


def _declaring_folder(ev: Eval) -> Path:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is ev:
        frame = frame.f_back
    file = frame.f_globals.get("__file__")
    return Path(file).absolute().parent if file else Path.cwd()


def _dataset(dataset: str | None, data: object, fields: object) -> str | None:
    if (dataset is None) == (data is None):
        raise InputError(
            "Give an eval either data, its own cases, or dataset, the name of one in the registry."
        )
    if dataset is not None:
        check_name("dataset must be a dataset's id or name, and", dataset)
        if fields:
            raise InputError("fields is for data. A dataset's columns are named by `dataset push --field`.")
    return dataset


def _data(data: Any) -> Data:
    if isinstance(data, Mapping | bytes) or not (isinstance(data, os.PathLike | Iterable) or callable(data)):
        raise InputError(
            f"data must be a file path, a list of cases or a function that returns one, not {quote(data)}."
        )
    if callable(data) and is_async(data):
        raise InputError("data cannot be an async function. Wrap it: data=lambda: asyncio.run(load()).")
    return cast(Data, data)


def _takes_case(task: Any) -> bool:
    """Check that the task can take one input, and say whether it wants the case too."""
    if not callable(task):
        raise InputError(f"task must be a function that takes a case's input, not {quote(task)}.")
    if is_generator(task):
        raise InputError("task yields, so calling it would run nothing. Collect its output and return that.")
    try:
        signature = inspect.signature(task)
    except (TypeError, ValueError):
        return False  # Some built-in functions have no signature.
    # The first parameter is the input, whatever it is called.
    takes_case = "case" in list(signature.parameters)[1:]
    try:
        signature.bind(None, **({"case": None} if takes_case else {}))
    except TypeError as error:
        raise InputError(
            f"task is called as task(input) or task(input, case=case), which does not fit "
            f"({', '.join(signature.parameters)}): {error}. Wrap it in a function that takes one input."
        ) from None
    return takes_case


def _scorers(scores: list[Any], *, has_env: bool) -> list[Scorer]:
    scorers: dict[str, Scorer] = {}
    for entry in scores:
        scorer = _scorer(entry, has_env)
        if scorers.setdefault(scorer.name, scorer) is not scorer:
            raise InputError(
                f'Two scorers are named {scorer.name!r}. Rename one with {{"name": ..., "scorer": ...}}.'
            )
    return list(scorers.values())


def _scorer(entry: Any, has_env: bool) -> Scorer:
    if not isinstance(entry, Mapping):
        return Scorer(entry, has_env=has_env)
    if not {"scorer"} <= entry.keys() <= {"scorer", "name", "better", "range"}:
        raise InputError(
            f'A named scorer is {{"name": ..., "scorer": ...}}, and may have "better" and "range", '
            f"not {quote(entry)}."
        )
    return Scorer(entry["scorer"], entry.get("name"), check_scale(entry), has_env=has_env)


def _listed(argument: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{argument} must be a list, not {quote(value)}. Write {argument}=[...].")
    return list(value)


def _named(argument: str, value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{argument} must be a dict, not {quote(value)}.")
    for key in value:
        check_name(f"In {argument}, the name", key)
    return dict(value)


def _encoding(value: str | None, data: object) -> str | None:
    if value is not None and not isinstance(data, str | os.PathLike):
        raise InputError("encoding is for a data file, and this eval has none. Leave it out.")
    return value


def _files(value: object) -> list[str]:
    globs = [] if value is None else _listed("files", value)
    for glob in globs:
        if not isinstance(glob, str | os.PathLike) or glob in ("", "!"):
            raise InputError(f'files holds paths or globs, such as "prompts/*.txt", not {quote(glob)}.')
    return [os.fspath(glob) for glob in globs]


def _optional_env(value: object) -> list[str]:
    names = [] if value is None else _listed("optional_env", value)
    for name in names:
        if not isinstance(name, str) or not name or "=" in name:
            raise InputError(f'optional_env holds names of variables, such as "DEBUG", not {quote(name)}.')
    return names


def _seconds(argument: str, value: float, *, zero: bool = False) -> float:
    is_number = isinstance(value, int | float) and value is not True
    if is_number and 0 <= value <= MAX_TIMEOUT_S and (zero or value):
        return value
    least = "0 or more" if zero else "above 0"
    raise InputError(
        f"{argument} must be a number of seconds, {least} and up to 30 days, not {quote(value)}."
    )
