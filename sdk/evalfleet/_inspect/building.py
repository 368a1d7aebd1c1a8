"""Building an Inspect task for one config, and the `Eval` that runs it."""

import contextvars
import copy
import difflib
import inspect
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy
from inspect_ai import Task, task_with
from inspect_ai.dataset import MemoryDataset
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.util import registry_info

from evalfleet._boundary import origin
from evalfleet._eval import Eval
from evalfleet._inspect import internals, models, sandboxes, scores, settings, tools
from evalfleet._inspect.feed import Feed
from evalfleet._inspect.samples import Samples
from evalfleet._inspect.trials import Trials
from evalfleet._runtime.patches import PatchSet
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.startup import importing
from evalfleet_core.base.values import user_traceback

_DEADLINE_S = 3600
"""Inspect has no deadline of its own, and its benchmarks run long."""
_UNLIMITED = 1_000_000
_MARKUP = re.compile(r"\[/?(bold|blue|red|green|italic)\]")


class Source(NamedTuple):
    """What `from_inspect` was given, as a function that makes the task."""

    name: str
    make: Callable[..., Any]
    folder: Path | None = None
    """Where Inspect would make it, if it is not from an installed package."""

    @classmethod
    def of(cls, given: Any) -> Self:
        if isinstance(given, Task):
            return cls(given.name, lambda: given)
        if isinstance(given, str):
            given = _installed(given)
        if not inspect.isfunction(given):
            raise InputError(f"from_inspect takes a @task function, its name or a Task, not {quote(given)}.")
        file = inspect.unwrap(given).__code__.co_filename
        is_local = Path(file).is_file() and origin.is_users(given.__module__, file)
        return cls(task_name(given) or given.__name__, given, Path(file).parent if is_local else None)


def task_name(value: object) -> str | None:
    """Return the name of a `@task` function, or None for anything else."""
    is_task = inspect.isfunction(value) and internals.is_registry_object(value, "task")
    return registry_info(value).name if is_task else None


def _installed(name: str) -> Any:
    if found := internals.registry_lookup("task", name):
        return found
    package, _, wanted = name.rpartition("/")
    registries = [point for point in entry_points(group="inspect_ai") if point.name == package]
    if not registries:
        raise InputError(
            f"There is no Inspect task {name!r}: no installed package named {package!r} has tasks."
        )
    try:
        offered = [own for value in vars(registries[0].load()).values() if (own := task_name(value))]
    except Exception as error:
        raise InputError(f"Cannot load the tasks of {package}:\n{user_traceback(error).rstrip()}") from None
    near = difflib.get_close_matches(wanted, [own.rpartition("/")[2] for own in offered])
    raise InputError(
        f"{package} has no task named {wanted!r}." + f" Did you mean {' or '.join(near)}?" * bool(near)
    )


def build(
    source: Source,
    declared: Eval,
    scales: Mapping[str, Mapping[str, Any]],
    arguments: Mapping[str, Any],
    config: Mapping[str, Any],
) -> Eval:
    """Make the task and its models, which imports their providers, and return the eval that runs it."""
    parameters = inspect.signature(source.make).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = settings.read(config, parameters, takes_any, GenerateConfig.model_fields)
    tools.install()
    models.install()
    try:
        # Inspect's context variables must not reach the trials, whose own are carried into its samples.
        task = contextvars.copy_context().run(_make, source, given)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        is_told = isinstance(error, internals.PrerequisiteError)
        told = _MARKUP.sub("", str(error)).strip() if is_told else user_traceback(error).rstrip()
        raise InputError(f"Cannot make the Inspect task {source.name}:\n{told}") from None
    if unsupported := _unsupported(task):
        raise InputError(
            f"The Inspect task {source.name} uses {unsupported[0]}, which evalfleet does not support."
        )
    samples, scoring = Samples(task.dataset), scores.Scoring(task, scales)
    for kind in sandboxes.kinds(task):
        sandboxes.adopt(kind)
    trials = Trials(feed := Feed(task, _options(given)), samples, scoring.scorers, declared.environment)
    deadline_s = _DEADLINE_S + (task.time_limit or 0)
    own = {
        "data": samples.as_cases,
        "task": trials.solve,
        "environment": trials.environment,
        "scores": [*scoring.entries(), *arguments.get("scores", ())],
    }
    usual = dict.fromkeys(("timeout_s", "scorer_timeout_s", "environment_timeout_s"), deadline_s)
    ev = Eval(declared.name, **{**usual, "trials": task.epochs or 1, **arguments, **own})
    ev.folder, ev.config = declared.folder, declared.config
    ev.metrics, ev.warm_up, ev.close = partial(scoring.metrics, samples), internals.import_ahead, feed.close
    ev.config_keys = [*settings.MODEL_KEYS, *settings.TASK_OPTIONS, *GenerateConfig.model_fields, *parameters]
    if unread := [key for key in given.unread if key not in declared.config]:
        takes = f"Its arguments are {', '.join(parameters)}." if parameters else "It has no arguments."
        ev.notices = [f"{source.name} makes no use of {', '.join(unread)}. {takes}"]
    return ev


def _make(source: Source, given: settings.Settings) -> Task:
    """Call the task's function as `inspect eval` does: in its folder, and with the models already chosen."""
    generation = GenerateConfig(**given.generation)
    try:
        with importing():
            model = get_model(
                given.model or "none", base_url=given.model_base_url, config=generation, **given.model_args
            )
            roles = internals.resolve_model_roles(given.model_roles) or {}
    except ValueError as error:
        raise InputError(f"Inspect cannot use the model: {error}") from None
    internals.init_active_model(model, generation)
    internals.init_model_roles(roles)
    with chdir(source.folder or "."), _seeded():
        made = source.make(**given.arguments)
    if not isinstance(made, Task):
        raise InputError(f"{source.name} must return a Task, and it returned {quote(made)}.")
    if not (given.model or made.model):
        raise InputError(
            f"{source.name} needs a model. Give --set model=PROVIDER/NAME, such as openai/gpt-5-mini, "
            "or model=none if it calls none."
        )
    roles = {**(made.model_roles or {}), **roles}
    # As in Inspect, a model that the task names is not replaced.
    return task_with(copy.copy(made), model=made.model or model, model_roles=roles or None, **given.options)


@contextmanager
def _seeded() -> Iterator[None]:
    """Make a task's shuffles the same in every run, or a run would share few cases with its baseline."""

    def shuffle_choices(original: Any, dataset: MemoryDataset, seed: int | None = None) -> Any:
        return original(dataset, random.getrandbits(32) if seed is None else seed)

    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.callback((own := PatchSet()).retain())
        own.wrap(MemoryDataset, "shuffle_choices", shuffle_choices)
        random.seed(0)
        numpy.random.seed(0)
        yield


def _unsupported(task: Task) -> list[str]:
    """Name what the task uses that needs all its samples in one process, Inspect's log, or a person."""
    approvers = [registry_info(policy.approver).name for policy in task.approval or ()]
    agent = registry_info(task.solver).name if internals.is_registry_object(task.solver) else ""
    used = {
        "a SampleSource as its dataset": task.sample_source is not None,
        "early_stopping": task.early_stopping is not None,
        "checkpoint": any(
            own is not None and getattr(own, "trigger", None) is not None
            for own in (task.checkpoint, *(sample.checkpoint for sample in task.dataset))
        ),
        "sentinel": task.sentinel is not None,
        "a human approver": "inspect_ai/human" in approvers,
        "a human agent": agent.startswith("inspect_ai/human"),
        "the batch API": any(
            own.batch for own in (task.config, *([task.model.config] if task.model else []))
        ),
    }
    return [name for name, is_used in used.items() if is_used]


def _options(given: settings.Settings) -> dict[str, Any]:
    """Return what `eval_async` is given. The slots and the shared quota do the limiting."""
    return {**given.generation, "max_samples": _UNLIMITED, "max_connections": _UNLIMITED}
