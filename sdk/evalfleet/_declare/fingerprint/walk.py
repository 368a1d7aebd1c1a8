"""Describing a scorer, with all the code and the settings that it depends on, as JSON data."""

import ast
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from evalfleet._declare.fingerprint.files import Files
from evalfleet._declare.fingerprint.source import (
    Source,
    code_of,
    declared_fields,
    function_behind,
    instructions,
    is_installed,
    namespace_of,
    owner_of,
    qualified_name,
    source_of,
    text_of,
)
from evalfleet._declare.fingerprint.state import CONSTRUCTORS, State
from evalfleet_core.base.values import to_json

_COVERED = ("project", "built-in")
"""The owners whose code counts toward the version of any scorer that uses it."""
_CONTAINERS = (list, dict, set, MappingProxyType)
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_MIN_SECRET_CHARS = 8
_MACHINERY = re.compile(r"_\w+_|_field_defaults|model_\w*(config|fields)")
"""The names under which enums, named tuples and Pydantic keep things of their own in a class."""


class Walk:
    """A walk over a value, which describes it as JSON data and adds to `state` whatever the code changes."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.seen: dict[int, object] = {}
        self.classes: set[type] = set()
        self.files = Files()
        self.file = ""
        """The file of the function that is being described."""

    def describe(self, value: Any, given: bool = False) -> Any:
        """Describe a value. `given` marks a scorer's argument or attribute, whose contents count even if mutable."""
        if isinstance(value, enum.Enum):
            return [value.name, self.describe(value.value)]
        if isinstance(value, int):
            return hex(value)
        if isinstance(value, str):
            return repr(self._portable(value))
        if value is None or isinstance(value, bytes | float | complex | range):
            return repr(value)
        if type(value).__module__ in ("decimal", "fractions", "datetime", "uuid"):
            return str(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, tuple):
            return [self.describe(item, given) for item in value]
        given_or_read = given or (isinstance(value, _CONTAINERS) and id(value) not in self.state.objects)
        if isinstance(value, frozenset) or (given_or_read and isinstance(value, set)):
            return sorted(
                to_json((self if isinstance(item, str | int) else self._branch()).describe(item))
                for item in value
            )
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, value.co_varnames, self.describe(value.co_consts)]
        if id(value) in self.seen:
            return qualified_name(value) if callable(value) else None
        if not (given_or_read or callable(value) or _is_frozen(value) or _is_the_projects(type(value))):
            return None
        self.seen[id(value)] = value
        return self._composite(value, given)

    def _portable(self, text: str) -> str:
        """Return the text, or what is the same on every machine about a credential or a path into the project."""
        if len(text) >= _MIN_SECRET_CHARS and text in self._secrets:
            return "<secret>"
        if (
            text.startswith(os.sep)
            and self.file.startswith(os.sep)
            and f"{text}{os.sep}".startswith(_top(self.file))
        ):
            return os.path.relpath(text, Path(self.file).parent)
        return text

    @functools.cached_property
    def _secrets(self) -> set[str]:
        return {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}

    def _branch(self) -> "Walk":
        """Return a walk that leaves this one as it is, for items that come in no fixed order."""
        branch = Walk(self.state)
        branch.seen, branch.classes, branch.file = dict(self.seen), set(self.classes), self.file
        branch.files = self.files
        return branch

    def _composite(self, value: Any, given: bool) -> Any:
        if isinstance(value, list):
            return self.describe(tuple(value), given)
        if isinstance(value, Mapping):
            return self.describe(tuple(value.items()), given)
        if isinstance(value, FunctionType):
            # The guard's wrappers, and that of `@tool`, stand for what they wrap.
            ours = owner_of(value.__globals__) == "evalfleet" and hasattr(value, "__wrapped__")
            return self.describe(vars(value)["__wrapped__"], given) if ours else self._function(value)
        if isinstance(value, functools.partial):
            return [self.describe(value.func, given), self._settings(_partial_arguments(value), given=True)]
        if isinstance(value, MethodType):
            return [self.describe(value.__func__), self._object(value.__self__, value.__func__)]
        if isinstance(value, type) and _is_the_projects(value):
            return self._class(value)
        if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
            wrapped = getattr(value, "__wrapped__", None)
            return qualified_name(value) if wrapped is None else self.describe(wrapped)
        if callable(value):
            function = function_behind(value)
            return [self.describe(function), self._object(value, function)]
        if _is_the_projects(type(value)):
            return [self._class(type(value)), self._settings(_attributes(value), given=False)]
        return self._settings(_attributes(value), given=False) if _is_frozen(value) else None

    def _object(self, value: Any, method: object) -> Any:
        """Describe the class and settings of the object that a scorer is a method of."""
        if not isinstance(method, FunctionType) or hasattr(value, "__wrapped__"):
            return None
        kind = value if isinstance(value, type) else type(value)
        classes = [self._class(base) for base in kind.__mro__ if base.__module__ == method.__module__]
        return [classes, self._settings(_attributes(value), given=True)]

    def _class(self, kind: type) -> Any:
        if kind in self.classes:
            return kind.__qualname__
        self.classes.add(kind)
        members = {
            name: member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            for name, member in vars(kind).items()
            if not name.startswith("__") or name in ("__call__", *CONSTRUCTORS)
        }
        written = {name: member for name, member in members.items() if _is_written(name, member, kind)}
        bases = [
            self._class(base)
            for base in kind.__bases__
            if base.__module__ != kind.__module__ and _is_the_projects(base)
        ]
        return [*self._settings(written, given=False), *declared_fields(kind), *bases]

    def _settings(self, named: Mapping[str, Any], given: bool) -> Any:
        names = sorted(named.keys() - self.state.names)
        return [[name, self.describe(named[name], given)] for name in names]

    def _function(self, function: FunctionType) -> Any:
        code, source = code_of(function), source_of(function)
        self.state.runs_built_in_code |= owner_of(function.__globals__) == "built-in"
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = {
            name: _contents(cell) for name, cell in cells.items() if id(cell) not in self.state.objects
        }
        wrapped = function_behind(function) or function
        # The globals of a decorator from a library belong to that library.
        own_globals = (
            wrapped.__globals__ is function.__globals__ or owner_of(function.__globals__) == "project"
        )
        reads = dict(self._reads(function, source, closure)) if own_globals else {}
        outside = {
            **closure,
            **_defaults(function),
            **{name.rpartition(".")[2]: value for name, value in reads.items()},
        }
        self.state.note(function, source, outside)
        outer_file = self.file
        if owner_of(function.__globals__) == "project":
            self.file = code.co_filename
            if source:
                self.files.note(source.definition, {**function.__globals__, **closure}, _defaults(function))
        description = [
            source.text if source else self.describe(code),
            self.describe((function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items())))),
            self.describe(tuple(sorted(closure.items()))),
            self._globals(function, reads) if own_globals else None,
        ]
        if wrapped is not function and id(wrapped) not in self.seen:
            description.append(self.describe(wrapped))
        self.file = outer_file
        return description

    def _reads(
        self, function: FunctionType, source: Source | None, closure: dict[str, Any]
    ) -> Iterator[tuple[str, Any]]:
        """Yield the globals that a function reads, and by dotted names what it takes from the project's modules."""
        namespace, imported = function.__globals__, dict(_imports(function, source))
        for is_global, name, *attributes in _loads(code_of(function)):
            scope = namespace if is_global else {**closure, **imported}
            if name not in scope or name.startswith("__") or (id(scope), name) in self.state.variables:
                continue
            value = scope[name]
            if is_global or name in imported:
                yield name, value
            while _is_searched(value):
                if not attributes:  # The module is handed on whole, so any part of it may matter.
                    yield f"{name}.*", text_of(vars(value)) if owner_of(vars(value)) == "project" else None
                    break
                scope, attribute = vars(value), attributes.pop(0)
                if attribute not in scope or (id(scope), attribute) in self.state.variables:
                    break
                name, value = f"{name}.{attribute}", scope[attribute]
                yield name, value

    def _globals(self, function: FunctionType, reads: dict[str, Any]) -> Any:
        described = []
        by_a_user = owner_of(function.__globals__) != "built-in"
        for name, value in sorted(reads.items()):
            if isinstance(value, type):
                if value.__module__ == function.__module__ or owner_of(namespace_of(value)) in _COVERED:
                    described.append([name, self._class(value)])
            elif (
                by_a_user
                and isinstance(value, _CONTAINERS)
                and self.state.holds(value, name.rpartition(".")[2])
            ):
                described.append([name, self.state.first_value(value)])
            elif not callable(value) or _is_covered(value, function):
                described.append([name, self.describe(value)])
        return described


def _loads(code: CodeType) -> Iterator[list[Any]]:
    """Yield, for each variable that the code loads, whether it is global, its name, and the attributes that follow."""
    chain: list[Any] = []
    for instruction in instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += [name] if chain else []
        elif operation != "EXTENDED_ARG":
            yield from [chain] if chain else []
            chain = []
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                chain = [True, name]
            elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
                chain = [False, name[-1] if isinstance(name, tuple) else name]


def _imports(function: FunctionType, source: Source | None) -> Iterator[tuple[str, Any]]:
    """Yield the names that a user's function imports from the project or from evalfleet, with their values."""
    if source is None or "import" not in source.text or owner_of(function.__globals__) == "built-in":
        return
    for node in ast.walk(source.definition):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            with suppress(Exception):  # The scorer's own call will report it.
                if isinstance(node, ast.ImportFrom):
                    relative = "." * node.level + (node.module or "")
                    name = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
                    if _may_import(name):
                        module = __import__(name, fromlist=[alias.name])
                        yield alias.asname or alias.name, getattr(module, alias.name)
                elif _may_import(alias.name):
                    module, top = importlib.import_module(alias.name), alias.name.partition(".")[0]
                    yield (alias.asname, module) if alias.asname else (top, sys.modules[top])


def _may_import(name: str) -> bool:
    return name.partition(".")[0] == "evalfleet" or not is_installed(name)


def _top(file: str) -> str:
    """Return the outermost folder of the project that a file is in, with a slash at its end."""
    folders = Path(file).parents
    root = next((folder for folder in folders if (folder / "pyproject.toml").is_file()), None)
    searched = [folder for folder in folders[:-1] if str(folder) in sys.path]
    return f"{root or (searched or folders)[-1 if searched else 0]}{os.sep}"


def _defaults(function: FunctionType) -> dict[str, Any]:
    code = code_of(function)
    names = reversed(code.co_varnames[: code.co_argcount])
    return dict(zip(names, reversed(function.__defaults__ or ()), strict=False)) | (
        function.__kwdefaults__ or {}
    )


def _is_searched(value: object) -> bool:
    """Tell whether this is a module in which a scorer may find code that counts."""
    return type(value) is ModuleType and (value.__name__ == "evalfleet" or owner_of(vars(value)) in _COVERED)


def _is_the_projects(kind: type) -> bool:
    return kind.__module__ != "builtins" and owner_of(namespace_of(kind)) == "project"


def _is_written(name: str, member: object, kind: type) -> bool:
    """Tell whether a class's member is its author's, and not generated by a library that may differ elsewhere."""
    if isinstance(member, FunctionType):
        function = function_behind(member) or member
        generated = code_of(function).co_filename.startswith("<") and bool(text_of(namespace_of(kind)))
        own = (
            function.__globals__.get("__name__") == kind.__module__
            or owner_of(function.__globals__) in _COVERED
        )
        return own and not generated
    return not _MACHINERY.fullmatch(name)


def _is_covered(value: Any, user: FunctionType) -> bool:
    """Tell whether a callable is built in or the project's, or was given its parameters in the module of `user`."""
    if isinstance(value, functools.partial):
        return True
    function = function_behind(value)
    return function is not None and (
        function.__globals__ is user.__globals__ or owner_of(function.__globals__) in _COVERED
    )


def _is_frozen(value: object) -> bool:
    return dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for name, member in vars(type(value)).items() if inspect.ismemberdescriptor(member)]
    names = [*getattr(value, "__dict__", ()), *slots]
    return {name: getattr(value, name, None) for name in names if not name.startswith("__")}


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _partial_arguments(partial: functools.partial[Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(partial.func).bind_partial(*partial.args, **partial.keywords).arguments)
    except (TypeError, ValueError):
        return {"*": partial.args, **partial.keywords}
