"""Digests of a scorer's code, which decide its version."""

import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import linecache
import re
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

from evalfleet_core.base.checks import without_partials
from evalfleet_core.base.values import to_json

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_MUTATORS = re.compile(
    "append(left)?|extend|insert|add|update|setdefault|pop(item|left)?|remove|discard|clear"
)
_CONSTRUCTORS = ("__init__", "__post_init__")
_BUILT_IN = ("evalfleet.scorers.", "evalfleet_core.traces.tool_calls")
"""The modules whose functions count toward the version of any scorer that calls them."""


def source_digest(fn: Callable[..., Any]) -> str:
    """Return a digest of the function's own text, or of its name if it has no source. Any machine gives the same."""
    function = _function_behind(fn)
    if function is None:
        return _hash(_qualified_name(without_partials(fn)))
    found = _source(function)
    return _hash(found[0] if found else function.__code__.co_name)


def digest(fn: Callable[..., Any]) -> str:
    """Return a digest of the function, the helpers of its module that it uses, and the settings that they read.

    State is left out: module-level and closed-over lists and dicts, and whatever this code assigns.
    """
    # What is state is known only once all the code has been seen, hence the two walks.
    state: set[object] = set()
    _Walk(state).describe(fn, given=True)
    return _hash(_Walk(state).describe(fn, given=True))


def _hash(description: object) -> str:
    return hashlib.sha256(to_json(description).encode()).hexdigest()


def _qualified_name(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _function_behind(fn: Any) -> FunctionType | None:
    fn = without_partials(inspect.unwrap(without_partials(fn)))
    for candidate in (fn, getattr(fn, "__func__", None), inspect.unwrap(type(fn).__call__)):
        if isinstance(candidate, FunctionType):
            return candidate
    return None


class _Walk:
    """A walk over a value, which describes it as JSON data and adds to `state` whatever the code changes."""

    def __init__(self, state: set[object]) -> None:
        self.state = state
        self.seen: dict[int, object] = {}
        self.classes: set[type] = set()

    def describe(self, value: Any, given: bool = False) -> Any:
        """Describe a value. `given` marks a scorer's argument or attribute, whose contents count even if mutable."""
        if isinstance(value, enum.Enum):
            return [value.name, self.describe(value.value)]
        if isinstance(value, int):
            return hex(value)
        if value is None or isinstance(value, str | bytes | float | complex | range):
            return repr(value)
        if type(value).__module__ in ("decimal", "fractions", "datetime", "uuid"):
            return str(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, tuple):
            return [self.describe(item, given) for item in value]
        if isinstance(value, frozenset) or (given and isinstance(value, set)):
            return sorted(to_json(self._branch().describe(item)) for item in value)
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, value.co_varnames, self.describe(value.co_consts)]
        if id(value) in self.seen:
            return _qualified_name(value) if callable(value) else None
        if not (given or callable(value) or _is_frozen(value)):
            return None
        self.seen[id(value)] = value
        return self._composite(value, given)

    def _branch(self) -> "_Walk":
        """Return a walk that leaves this one as it is, for items that come in no fixed order."""
        branch = _Walk(self.state)
        branch.seen, branch.classes = dict(self.seen), set(self.classes)
        return branch

    def _composite(self, value: Any, given: bool) -> Any:
        if isinstance(value, list):
            return self.describe(tuple(value), given)
        if isinstance(value, Mapping):
            return self.describe(tuple(value.items()), given)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, functools.partial):
            return [self.describe(value.func, given), self._settings(_partial_arguments(value), given=True)]
        if isinstance(value, MethodType):
            return [self.describe(value.__func__), self._object(value.__self__, value.__func__)]
        if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
            wrapped = getattr(value, "__wrapped__", None)
            return _qualified_name(value) if wrapped is None else self.describe(wrapped)
        if callable(value):
            function = _function_behind(value)
            return [self.describe(function), self._object(value, function)]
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
            if not name.startswith("__") or name in ("__call__", *_CONSTRUCTORS)
        }
        return self._settings(members, given=False)

    def _settings(self, named: Mapping[str, Any], given: bool) -> Any:
        return [[name, self.describe(named[name], given)] for name in sorted(named) if name not in self.state]

    def _function(self, function: FunctionType) -> Any:
        code, found = function.__code__, _source(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        read = set()
        for instruction in _instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.add(name)
            elif instruction.opname == "STORE_GLOBAL":
                self.state.add(("global", name))
            elif instruction.opname == "STORE_DEREF" and name in cells:
                self.state.add(id(cells[name]))
        if code.co_name not in _CONSTRUCTORS:
            self.state.update(_changed_names(found[1]) if found else _maybe_changed_names(code))
        closure = {name: _contents(cell) for name, cell in cells.items() if id(cell) not in self.state}
        wrapped = _function_behind(function) or function
        return [
            found[0] if found else self.describe(code),
            self.describe((function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items())))),
            self.describe(tuple(sorted(closure.items()))),
            # The globals of a decorator from elsewhere belong to its library.
            self._globals(function, read) if wrapped.__globals__ is function.__globals__ else None,
        ]

    def _globals(self, function: FunctionType, names: set[str]) -> Any:
        described = []
        for name in sorted(names & function.__globals__.keys()):
            value = function.__globals__[name]
            if name.startswith("__") or ("global", name) in self.state:
                continue
            if isinstance(value, type) and value.__module__ == function.__module__:
                described.append([name, self._class(value)])
            elif not callable(value) or _is_local(value, function):
                described.append([name, self.describe(value)])
        return described


def _is_local(value: Any, user: FunctionType) -> bool:
    """Tell whether a callable is built in, or was defined or given its parameters in the module of `user`."""
    if isinstance(value, functools.partial):
        return True
    function = _function_behind(value)
    return function is not None and (
        function.__globals__ is user.__globals__ or str(function.__module__).startswith(_BUILT_IN)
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


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _changed_names(definition: _Definition) -> Iterator[str]:
    """Yield the attributes that the code assigns, and the variables and attributes that it changes in place."""
    for node in ast.walk(definition):
        stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        target: ast.AST | None = None
        if isinstance(node, ast.Attribute):
            target = node if stored else node.value if _MUTATORS.fullmatch(node.attr) else None
        elif stored and isinstance(node, ast.Subscript):
            target = node
        elif isinstance(node, ast.AugAssign) and isinstance(node.value, ast.List):
            target = node.target
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name | ast.Attribute):
            yield target.id if isinstance(target, ast.Name) else target.attr


def _maybe_changed_names(code: CodeType) -> Iterator[str]:
    """Guess the `_changed_names` of code without source, from the name loaded last before each change."""
    loaded: list[str] = []
    for instruction in _instructions(code):
        name = instruction.argval
        if instruction.opname == "STORE_ATTR":
            yield name
        elif instruction.opname == "STORE_SUBSCR":
            yield from loaded[-2:]
        elif instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST":
            if isinstance(name, str) and _MUTATORS.fullmatch(name):
                yield from loaded[-1:]
            loaded.extend(name if isinstance(name, tuple) else [name])


def _source(function: FunctionType) -> tuple[str, _Definition] | None:
    """Return the function's text and syntax tree. `inspect` gives whole lines, which several lambdas may share."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    nodes = _definitions("".join(lines)).get((code.co_firstlineno, code.co_name), [])
    if len(nodes) > 1:
        spans = [span for span in code.co_positions() if None not in span and span[2:] != (0, 0)]
        nodes = [node for node in nodes if spans and all(_encloses(node, span) for span in spans)]
    if not nodes:
        return None
    innermost = max(nodes, key=lambda node: node.col_offset)
    # `ast.get_source_segment` would split the whole file again, at milliseconds a function.
    own = [line.encode() for line in lines[innermost.lineno - 1 : innermost.end_lineno]]
    own[-1] = own[-1][: innermost.end_col_offset]
    return b"".join(own)[innermost.col_offset :].decode(), innermost


def _encloses(node: Any, span: tuple[Any, ...]) -> bool:
    line, end_line, column, end_column = span
    starts_inside = (node.lineno, node.col_offset) < (line, column)
    return bool(starts_inside and (end_line, end_column) <= (node.end_lineno, node.end_col_offset))


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[int, str], list[_Definition]]:
    """Return a file's functions, by the first line and the name that their code objects have."""
    found: dict[tuple[int, str], list[_Definition]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            first = (getattr(node, "decorator_list", None) or [node])[0]
            found.setdefault((first.lineno, getattr(node, "name", "<lambda>")), []).append(node)
    return found
