"""Reading an eval's `stubs` and `allow` from its file's text, since the import may need them before it gets there.

Nothing of the user's is called. A name means what its module holds by now, or else what the text assigns to it.
"""

import ast
import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import urlparse, urlsplit

from evalfleet._boundary.policy import UNAVAILABLE, Policy
from evalfleet_core.base.checks import json_fault
from evalfleet_core.base.errors import InputError

_PURE: dict[str, Callable[..., Any]] = {
    fn.__name__: fn for fn in (dict, int, list, set, sorted, str, tuple, zip, os.getenv, urlparse, urlsplit)
}
_PURE_METHODS = frozenset({"get", "keys", "values", "items", "fromkeys"})
_MAX_DEPTH = 12


class Declared:
    """The `stubs=` and `allow=` in one file, as far as they can be told without running it."""

    def __init__(self, file: Path, eval_name: str | None) -> None:
        # A stub that turns out not to apply does no harm here, but leave that does not would.
        self._module, self._certain = _Module(file, {}, certain=False), _Module(file, {}, certain=True)
        calls = [node for node in ast.walk(self._module.tree) if isinstance(node, ast.Call)]
        self._stubs = [given.value for call in calls for given in call.keywords if given.arg == "stubs"]
        calls = [node for node in ast.walk(self._certain.tree) if isinstance(node, ast.Call)]
        meant = [call for call in calls if self._certain.declares(call, eval_name)] or calls
        self._allow = [given.value for call in meant for given in call.keywords if given.arg == "allow"]

    def policy(self) -> Policy:
        stubs = {key: value for node in self._stubs for key, value in self._module.entries(node)}
        allow = [entry for node in self._allow for entry, _ in self._certain.entries(node)]
        return Policy(
            {key: value for key, value in stubs.items() if _is_valid(stubs={key: value})},
            [entry for entry in allow if _is_valid(allow=[entry])],
        )


def _is_valid(**given: Any) -> bool:
    """Say whether an entry is well formed. One that is not is refused once the eval has been declared."""
    try:
        Policy(**given)
    except InputError:
        return False
    return True


class _Module:
    """A file's assignments and imports. The `certain` ones leave out those under a condition that may not hold."""

    def __init__(self, file: Path, known: dict[Path, "_Module"], *, certain: bool) -> None:
        self.tree = ast.Module([], [])
        with suppress(SyntaxError, ValueError, OSError, RecursionError):  # Its import will say so.
            self.tree = ast.parse(file.read_bytes())
        self._file, self._known, self._is_certain = file, known, certain
        self._assigned: dict[str, list[ast.expr]] = {}
        self._imported: dict[str, tuple[str, str | None]] = {}
        known[file] = self
        self._note_all([self.tree])

    def _note_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self._note(node)
            if not (self._is_certain and isinstance(node, ast.If)):
                self._note_all(part for part in ast.iter_child_nodes(node) if not isinstance(node, ast.expr))
            elif (holds := self._value(node.test)) is not UNAVAILABLE:
                self._note_all(node.body if holds else node.orelse)

    def _note(self, node: ast.AST) -> None:
        match node:
            case (
                ast.Assign([ast.Name(name)], value)
                | ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
                | ast.AugAssign(ast.Name(name), _, value)
                | ast.Call(ast.Attribute(ast.Name(name), "update" | "extend" | "append"), [value])
            ):
                self._assigned.setdefault(name, []).append(value)
            case ast.Assign([ast.Subscript(ast.Name(name), key)], value):
                self._assigned.setdefault(name, []).append(ast.Dict([key], [value]))
            case ast.Import(names):
                self._imported.update({alias.asname or alias.name: (alias.name, None) for alias in names})
            case ast.ImportFrom(module, names, level):
                source = "." * level + (module or "")
                self._imported.update({alias.asname or alias.name: (source, alias.name) for alias in names})

    def declares(self, call: ast.Call, eval_name: str | None) -> bool:
        is_named = any(
            isinstance(first, ast.Constant) and first.value == eval_name for first in call.args[:1]
        )
        return is_named or call in self._assigned.get(eval_name or "", ())

    def entries(self, node: ast.expr, depth: int = 0) -> Iterator[tuple[str, Any]]:
        """Yield what can be told of a dict's items, or of a list's with no values."""
        for module, part in self._parts(node) if depth < _MAX_DEPTH else ():
            yield from module.entries(part, depth + 1)
        match node:
            case ast.Dict(keys, values):
                pairs = [(self._value(k), self._value(v)) for k, v in zip(keys, values, strict=True) if k]
            case ast.Call(ast.Name("dict"), _, keywords):
                pairs = [(given.arg, self._value(given.value)) for given in keywords]
            case ast.DictComp(key, _, loops) if self._value(node) is UNAVAILABLE:
                pairs = _pairs(self._value(ast.ListComp(key, loops)))
            case ast.Call(ast.Attribute(_, "fromkeys"), [names, _]) if self._value(node) is UNAVAILABLE:
                pairs = _pairs(self._value(names))
            case _:
                pairs = _pairs(self._value(node))
        for name, value in pairs:
            if isinstance(name, str) and name:
                yield name, UNAVAILABLE if isinstance(value, tuple) or json_fault(value) else value

    def _parts(self, node: ast.expr) -> list[tuple["_Module", ast.expr]]:
        """Return the expressions that a collection is put together from."""
        match node:
            case ast.Dict(keys, values):
                return [(self, value) for key, value in zip(keys, values, strict=True) if key is None]
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts) | ast.Call(ast.Name("dict"), parts):
                return [(self, part.value if isinstance(part, ast.Starred) else part) for part in parts]
            case ast.BinOp(left, ast.BitOr() | ast.Add(), right) if not self._is_text(node):
                return [(self, left), (self, right)]
            case ast.Name(name) if name in self._assigned:
                return [(self, value) for value in self._assigned[name]]
            case ast.Name(name) if (source := self._source(name)) and (attribute := self._imported[name][1]):
                return [(source, ast.Name(attribute, ast.Load()))]
            case ast.Attribute(ast.Name(name), attribute) if source := self._source(name):
                return [(source, ast.Name(attribute, ast.Load()))]
        return []

    def _is_text(self, node: ast.expr) -> bool:
        sides = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
        return isinstance(self._value(node), str) or any(map(self._is_text, sides))

    def _source(self, name: str) -> "_Module | None":
        """Return the module of the project that a name was imported from, or that it is."""
        module, attribute = self._imported.get(name, ("", None))
        dots = len(module) - len(module.lstrip("."))
        folders = [self._file.parents[dots - 1]] if dots else map(Path, sys.path[:4])
        for base in (folder.joinpath(*module.split(".")) for folder in folders if module):
            for file in (base / f"{attribute}.py", base / "__init__.py", base.with_suffix(".py")):
                if file.is_file() and "site-packages" not in file.parts:
                    if file not in self._known:
                        _Module(file, self._known, certain=self._is_certain)
                    return self._known[file]
        return None

    def _value(self, node: ast.expr, depth: int = 0) -> Any:
        names = {found.id for found in ast.walk(node) if isinstance(found, ast.Name)}
        if depth > _MAX_DEPTH or any(isinstance(found, ast.Lambda) for found in ast.walk(node)):
            return UNAVAILABLE
        known = {
            name: value for name in names if (value := self._meaning(name, depth + 1)) is not UNAVAILABLE
        }
        expression = ast.fix_missing_locations(_CheckedCalls().visit(ast.Expression(copy.deepcopy(node))))
        try:
            return eval(
                compile(expression, "<evalfleet>", "eval"), {**known, "__builtins__": {"_call": _call}}
            )
        except Exception:
            return UNAVAILABLE

    def _meaning(self, name: str, depth: int) -> Any:
        if name in (live := self._live()):
            return live[name]
        if name in self._assigned:
            return self._value(self._assigned[name][0], depth)
        module, attribute = self._imported.get(name, ("", None))
        if source := self._source(name):
            if attribute and source._file.stem != attribute:
                return source._meaning(attribute, depth + 1) if depth < _MAX_DEPTH else UNAVAILABLE
            return _Namespace(lambda attribute: source._meaning(attribute, depth + 1))
        if loaded := sys.modules.get(module):
            return vars(loaded).get(attribute, UNAVAILABLE) if attribute else loaded
        return _PURE.get(name, UNAVAILABLE)

    def _live(self) -> dict[str, Any]:
        modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
        return next((names for names in modules if names.get("__file__") == str(self._file)), {})


class _Namespace(SimpleNamespace):
    """A module of the project, whose names are worked out when they are asked for."""

    def __init__(self, meaning: Callable[[str], Any]) -> None:
        self._meaning = meaning

    def __getattr__(self, name: str) -> Any:
        if (value := self._meaning(name)) is UNAVAILABLE:
            raise AttributeError(name)
        return value


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return [(item, UNAVAILABLE) for item in (value if isinstance(value, list | tuple | set) else [value])]


class _CheckedCalls(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        return ast.Call(ast.Name("_call", ast.Load()), [node.func, *node.args], node.keywords)


def _call(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that only computes."""
    owner = getattr(fn, "__self__", None)
    reads_a_dict = (
        type(owner) is dict or owner is dict or owner is os.environ
    ) and fn.__name__ in _PURE_METHODS
    is_pure = any(fn is pure for pure in _PURE.values()) or type(owner) is str or reads_a_dict
    # It would use up an iterator that the import still needs, or run a key function.
    if not is_pure or "key" in kwargs or any(isinstance(given, Iterator) for given in args):
        raise ValueError(fn)
    return fn(*args, **kwargs)
