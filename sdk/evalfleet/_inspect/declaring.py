"""`from_inspect`, and finding the task that `inspect:` names."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from evalfleet._declare.scale import check_scale
from evalfleet._eval import Eval
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

OLDEST, FIRST_UNTESTED = (0, 3, 298), (0, 4)
"""The versions of Inspect that will do. The `inspect` extra has the same range."""
_THE_TASKS_OWN = ("data", "dataset", "fields", "encoding", "task")


def from_inspect(
    task: Any,
    *,
    name: str | None = None,
    scales: Mapping[str, Mapping[str, Any]] | None = None,
    **eval_arguments: Any,
) -> Eval:
    """Return an `Eval` of an Inspect AI task. The model is `config["model"]`.

    Args:
        task: A `@task` function, whose arguments then come from the config, or the name of an installed one, such
            as `inspect_evals/tau2_airline`, or a `Task`.
        name: The eval's name. The default is the task's.
        scales: By the name of one of the task's scorers, its `better` and `range`.
        eval_arguments: Those of `Eval`, but for the cases and the task. `scores` are added to the task's own.
    """
    require_inspect()
    from evalfleet._inspect import building

    if taken := [key for key in _THE_TASKS_OWN if key in eval_arguments]:
        raise InputError(f"from_inspect takes no {taken[0]}=, since the Inspect task brings its own.")
    given = {} if scales is None else scales
    if not (isinstance(given, Mapping) and all(map(_is_a_scale, given.values()))):
        raise InputError(f'scales is a dict such as {{"rating": {{"range": (1, 10)}}}}, not {quote(scales)}.')
    for scale in given.values():
        check_scale(scale)
    source = building.Source.of(task)
    ev = Eval(source.name if name is None else name, data=(), task=_not_built, **eval_arguments)
    file = sys._getframe(1).f_globals.get("__file__")
    ev.folder = Path(file).absolute().parent if file else Path.cwd()
    # The others may have been iterators, which the declaration has used up.
    kept = {key: getattr(ev, key, value) for key, value in eval_arguments.items() if key != "config"}
    kept.pop("context_manifest", None)
    ev.build = partial(building.build, source, ev, given, kept)
    return ev


def require_inspect() -> None:
    advice = "Install evalfleet with its `inspect` extra: pip install '.[inspect]' in its folder."
    if importlib.util.find_spec("inspect_ai") is None:
        raise InputError(f"Inspect AI is not installed. {advice}")
    from importlib.metadata import version

    found = version("inspect_ai")
    if not OLDEST <= tuple(int(part) for part in found.split(".")[:3] if part.isdecimal()) < FIRST_UNTESTED:
        oldest, limit = (".".join(map(str, parts)) for parts in (OLDEST, FIRST_UNTESTED))
        raise InputError(f"evalfleet needs inspect-ai from {oldest} and below {limit}, not {found}. {advice}")


def tasks_in(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Yield the `@task` functions that a module defines, each with the name that `FILE@TASK` knows it by."""
    from evalfleet._inspect.building import task_name

    for value in list(vars(module).values()):
        if (name := task_name(value)) and value.__module__ == module.__name__:
            yield name, value


def _is_a_scale(given: object) -> bool:
    return isinstance(given, Mapping) and given.keys() <= {"better", "range"}


def _not_built(_: object) -> NoReturn:
    raise InputError("An Inspect task can be run only by `evalfleet run` or `Eval.run()`.")
