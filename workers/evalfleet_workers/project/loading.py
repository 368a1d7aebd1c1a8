"""Finding the `Eval` that `FILE[:NAME]` means, and importing its file so that a child process can too."""

import atexit
import importlib
import importlib.util
import re
import shutil
import site
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from evalfleet._boundary import origin
from evalfleet._boundary.blocks import explain
from evalfleet._boundary.policy import is_url_key
from evalfleet._eval import Eval
from evalfleet._inspect.declaring import require_inspect
from evalfleet._runtime import guard
from evalfleet._tools import holds
from evalfleet._tools.check import policy_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import user_traceback
from evalfleet_workers.project import inspect_targets
from evalfleet_workers.project.declared import Declared
from evalfleet_workers.project.left_out import left_out_hint

_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+\.", re.MULTILINE)
_GUARDED_IMPORT = (
    "The guard is on while the eval is imported. Move such work into a function, or write the entry in the "
    "Eval(...) as plain text, or from constants and environment variables, so that it can be read beforehand."
)

_shadowing: set[str] = set()
"""Folders with an eval file that is named like another module."""
searched: set[Path] = set()
"""The folders that importing an eval has put on `sys.path`."""
aliases: set[str] = set()
"""The names under which an eval file or its package was imported in place of its own."""


class SeveralEvals(InputError):
    """A file declares several evals, and none was chosen."""

    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


def split_target(target: str) -> tuple[Path, str | None]:
    """Split `FILE[:NAME]`. Either part may hold colons of its own."""
    if target.startswith(inspect_targets.PREFIX):
        return inspect_targets.split(target)
    file, separator, name = target.partition(".py:")
    if separator and not Path(target).is_file():
        return Path(f"{file}.py"), name or None
    return Path(target), None


def load_eval(eval_file: Path, name: str | None, root: Path, left_out: Sequence[str] = ()) -> Eval:
    """Import the file and give the eval with that name or variable, or else its only one.

    Whatever goes wrong is an `InputError`. `left_out` lists what `root` lacks, if it is a snapshot. The import is
    guarded, and the guard is left as it should be for reading the eval's cases.
    """
    _check_file(eval_file)
    with guard.loading() as run:
        ev = _load(run, eval_file, name, root, left_out)
        holds.let_go()
        run.follow(policy_of(ev.stubs, ev.allow, reading=True))
    return ev


def _load(
    run: guard.GuardedRun, eval_file: Path, name: str | None, root: Path, left_out: Sequence[str]
) -> Eval:
    path, root = eval_file.resolve(), root.resolve()
    shown = str(eval_file.relative_to(root) if eval_file.is_relative_to(root) else eval_file)
    origin.project_root = root
    if is_inspects := name is not None and name.startswith(inspect_targets.PREFIX):
        require_inspect()
    try:
        with chdir(path.parent) if is_inspects else nullcontext():  # Inspect imports a task in its folder.
            module = _import_file(path, root, partial(_guard_import, run, path, name))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        advice = left_out_hint(error, left_out)
        if isinstance(error, SystemExit):
            advice = 'It exits when imported. Put that code under `if __name__ == "__main__":`.'
        told = user_traceback(error).rstrip()
        if run.strays:  # A library may have put an error of its own in the place of the guard's.
            untold = [explain(block) for block in run.strays if block["allow"] and explain(block) not in told]
            advice = "\n".join([*untold, _GUARDED_IMPORT, advice])
        message = f"Cannot load {shown}:\n{told}\n{advice}"
        raise InputError(message.rstrip()) from None
    if name is None or not is_inspects:
        return _choose(list(_declared(module)), name, shown)
    first, *others = inspect_targets.candidates(module, name, shown)
    if others:
        message = f"{shown} defines several Inspect tasks. Choose one with inspect:{shown}@TASK."
        raise SeveralEvals(message, [ev.found_as or "" for ev in (first, *others)])
    return first


def _guard_import(run: guard.GuardedRun, file: Path, name: str | None) -> None:
    declared = Declared(file, name)
    run.follow(policy := declared.policy())
    run.reread = declared.policy
    holds.hold_when_defined(
        {key: {key} for key in (*policy.stubs, *policy.allow.names) if not is_url_key(key)}
    )


def _check_file(file: Path) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give the Python file that declares the Eval.")
    if not file.is_file():
        raise InputError(f"There is no file {file}. Give the Python file that declares the Eval.")
    if file.resolve().suffix != ".py":
        raise InputError(f"{file} is not a .py file. Give the Python file that declares the Eval.")


def _declared(module: ModuleType) -> Iterator[tuple[str | None, Eval]]:
    """Yield each eval with its variable, which one in a list or a dict does not have."""
    for variable, value in list(vars(module).items()):
        # Not isinstance, which would wake a lazy proxy by asking for its class.
        kind = type(value)
        if issubclass(kind, Eval):
            yield variable, value
        elif kind in (list, tuple, dict):
            members = value.values() if kind is dict else value
            yield from ((None, member) for member in members if issubclass(type(member), Eval))


def files_holding(ev: Eval) -> list[str]:
    """Return the files in the eval's folder whose modules hold it: its own, and any that imported it."""
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = ((vars(module).get("__file__"), module) for module in modules)
    return [
        str(Path(file).resolve())
        for file, module in files
        if isinstance(file, str) and file.startswith(str(ev.folder))
        if any(found is ev for _, found in _declared(module))
    ]


def _choose(declared: list[tuple[str | None, Eval]], name: str | None, file: str) -> Eval:
    evals = list({id(found): found for _, found in declared}.values())
    if not evals:
        raise InputError(
            f"{file} declares no Eval. Assign one to a variable at the top level: "
            'my_eval = Eval("name", data=..., task=...).'
        )
    names = ", ".join(repr(found.name) for found in evals)
    if name is None:
        if len(evals) > 1:
            message = f"{file} declares several evals: {names}. Choose one with {file}:NAME."
            raise SeveralEvals(message, list(dict.fromkeys(found.name for found in evals)))
        return evals[0]
    matches = [found for found in evals if found.name == name]
    matches += [found for variable, found in declared if variable == name]
    if not matches:
        raise InputError(f"{file} has no eval named {name!r}. It declares {names}.")
    chosen = matches[0]
    # Workers find the eval by its name alone.
    if sum(found.name == chosen.name for found in evals) > 1:
        raise InputError(f"{file} declares several evals named {chosen.name!r}. Give each its own name.")
    return chosen


def _import_file(file: Path, root: Path, before: Callable[[], None]) -> ModuleType:
    """Put the project first on `sys.path`, call `before` and import the file. Both paths must be resolved."""
    top = _top_level(file, root)
    folders = [file.parent, root, root / "src", *([] if top == root else [top.parent])]
    search = [str(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
    searched.update(folders)
    sys.path[:] = [*search, *(entry for entry in sys.path if entry not in search)]
    if _is_taken(file.stem, file, search):
        _shadowing.add(str(file.parent))
    for folder in _shadowing.intersection(search):
        _demote(folder)
    importlib.invalidate_caches()
    before()

    name = top.stem if top == file else top.name
    # The root's name is not the same in a snapshot, and nothing above it is on the path.
    if top == root or "." in name or _is_taken(name, top, search):
        name = _alias("project" if top == root else name, top)
    module = _execute(name, top)
    if top == file:
        return module
    package = ".".join((name, *file.parent.relative_to(top).parts))
    importlib.import_module(package)
    return _execute(f"{package}.{file.stem.replace('.', '_')}", file)


def _top_level(file: Path, root: Path) -> Path:
    """Return the outermost package that the file is part of, or the file itself."""
    folder = file.parent
    below_root = folder != root and folder.is_relative_to(root)
    if below_root and (folder / "__init__.py").is_file() and "." not in folder.name:
        while folder.parent != root and (folder.parent / "__init__.py").is_file():
            folder = folder.parent
        return folder
    if not _RELATIVE_IMPORT.search(file.read_bytes()):
        return file
    if not below_root:
        return folder
    base = root / "src" if root / "src" in folder.parents else root
    return base / folder.relative_to(base).parts[0]


def _is_taken(name: str, path: Path, search: list[str]) -> bool:
    """Say whether the name means another module: a loaded, standard or installed one, or the project's own."""
    if name in sys.modules:
        return not _is_at(getattr(sys.modules[name], "__spec__", None), path)
    if name in sys.stdlib_module_names:
        return True
    # An installed copy of the project's own package is no rival: the project comes first on the path.
    folders = search if path.is_dir() else [*search, *site.getsitepackages()]
    rivals = (PathFinder.find_spec(name, [folder]) for folder in folders)
    return any(spec and spec.origin and not _is_at(spec, path) for spec in rivals)


def _is_at(spec: ModuleSpec | None, path: Path) -> bool:
    return spec is not None and str(path) in (spec.origin, *(spec.submodule_search_locations or ()))


def _demote(folder: str) -> None:
    """Move a folder behind the libraries, so that its `json.py` or `openai.py` cannot stand in for them."""
    sys.path.remove(folder)
    libraries = site.getsitepackages()
    last = max((index for index, entry in enumerate(sys.path) if entry in libraries), default=len(sys.path))
    sys.path.insert(last + 1, folder)


def _alias(name: str, path: Path) -> str:
    """Return a free name for the path. A spawned process inherits only `sys.path`, so a link goes there."""
    alias = "eval_" + re.sub(r"\W", "_", name)
    while alias in sys.modules:
        if _is_at(sys.modules[alias].__spec__, path):
            return alias
        alias += "_"
    aliases.add(alias)
    sys.path.insert(0, link_as(alias, path))
    return alias


def link_as(name: str, path: Path) -> str:
    """Return a new folder in which a package or a module has this name."""
    links = Path(tempfile.mkdtemp(prefix="evalfleet-"))
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    (links / (name if path.is_dir() else f"{name}.py")).symlink_to(path)
    return str(links)


def _execute(name: str, path: Path) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    source = path / "__init__.py" if path.is_dir() else path
    spec = importlib.util.spec_from_file_location(name, source) if source.is_file() else None
    if spec is None:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if source.is_file() and spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    package, _, leaf = name.rpartition(".")
    if package:
        setattr(sys.modules[package], leaf, module)
    return module
