"""Reading an eval's `stubs` and `allow` from its file's text, since the import may need them before it gets there.

That calls no function of the user's. A name means what its module holds by now, or else what is assigned to it.
"""

import ast
import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import urlparse, urlsplit

from evalfleet._boundary.origin import is_users
from evalfleet._boundary.policy import UNAVAILABLE, Policy
from evalfleet_core.base.errors import InputError

_PURE: dict[str, Callable[..., Any]] = {
    fn.__name__: fn for fn in (dict, int, list, set, sorted, str, tuple, zip, os.getenv, urlparse, urlsplit)
}
_PURE_METHODS = frozenset({"get", "keys", "values", "items", "fromkeys"})
_MAX_DEPTH = 8
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef

_Conditions = tuple[tuple[ast.expr, bool], ...]
"""The tests of the `if`s around a statement, and which way each must go."""


class Declared:
    """The `stubs=` and `allow=` of an eval file, as far as they can be told without running it."""

    def __init__(self, file: Path, eval_name: str | None) -> None:
        self._modules: dict[Path, _Module] = {}
        calls = _Module(file, self._modules).calls()
        if meant := [(module, call) for module, call in calls if module.declares(call, eval_name)]:
            calls = meant + [each for each in calls if not ast.unparse(each[1].func).endswith("Eval")]
        self._stubs, self._allow = _given("stubs", calls), _given("allow", calls)
        self._policy = Policy()
        self._progress: object = None

    def policy(self) -> Policy:
        """Return the policy as it is known by now. It is read again whenever the import has defined more."""
        modules = list(self._modules.values())
        progress = len(sys.modules), len(os.environ), sum(len(module.live()) for module in modules)
        if progress != self._progress:
            self._progress = progress
            for each in modules:
                each.meanings.clear()
            # A stub that turns out not to apply does no harm here, but leave that does not would.
            stubs = {key: value for module, node in self._stubs for key, value in module.entries(node, False)}
            allow = [entry for module, node in self._allow for entry, _ in module.entries(node, True)]
            self._policy = Policy(
                {key: value for key, value in stubs.items() if _is_valid(stubs={key: value})},
                [entry for entry in allow if _is_valid(allow=[entry])],
            )
        return self._policy


def _given(keyword: str, calls: list[tuple["_Module", ast.Call]]) -> list[tuple["_Module", ast.expr]]:
    return [
        (module, given.value) for module, call in calls for given in call.keywords if given.arg == keyword
    ]


def _is_valid(**given: Any) -> bool:
    """Say whether an entry is well formed. One that is not is refused once the eval has been declared."""
    try:
        Policy(**given)
    except InputError:
        return False
    return True


class _Module:
    """A file's assignments and imports."""

    def __init__(self, file: Path, known: dict[Path, "_Module"]) -> None:
        self.tree = ast.Module([], [])
        with suppress(SyntaxError, ValueError, OSError, RecursionError):  # Its import will say so.
            self.tree = ast.parse(file.read_bytes())
        self.meanings: dict[str, Any] = {}
        self._file, self._known = file, known
        self._assignments: dict[str, list[tuple[ast.expr, _Conditions]]] = {}
        self._imported: dict[str, tuple[str, str | None]] = {}
        self._names: dict[str, Any] = {}
        self._modules_seen = 0
        known[file] = self
        self._note(self.tree, ())
        statements = (each for each in self.tree.body if not isinstance(each, _FUNCTIONS | ast.ClassDef))
        nodes = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Name))
        self._module_level = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}

    def _note(self, node: ast.AST, conditions: _Conditions) -> None:
        match node:
            case (
                ast.Assign([ast.Name(name)], value)
                | ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
                | ast.AugAssign(ast.Name(name), _, value)
                | ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "update" | "extend" | "append"), [value]))
            ):
                self._assignments.setdefault(name, []).append((value, conditions))
            case ast.Assign([ast.Subscript(ast.Name(name), key)], value):
                self._assignments.setdefault(name, []).append((ast.Dict([key], [value]), conditions))
            case ast.Import(names):
                self._imported.update({alias.asname or alias.name: (alias.name, None) for alias in names})
            case ast.ImportFrom(module, names, level):
                source = "." * level + (module or "")
                self._imported.update({alias.asname or alias.name: (source, alias.name) for alias in names})
            case ast.If(test, body, orelse):
                for statement in (*body, *orelse):
                    self._note(statement, (*conditions, (test, statement in body)))
            case ast.Module() | ast.stmt() | ast.ExceptHandler():
                for part in ast.iter_child_nodes(node):
                    self._note(part, conditions)

    def _assigned(self, name: str, certain: bool) -> list[ast.expr]:
        """Return what is assigned or added to a name, or only that whose conditions are known to hold."""

        def holds(test: ast.expr, wanted: bool) -> bool:
            return self._value(ast.UnaryOp(ast.Not(), test)) is (not wanted)

        found = self._assignments.get(name, ())
        return [
            value for value, conditions in found if not certain or all(holds(*each) for each in conditions)
        ]

    def calls(self) -> list[tuple["_Module", ast.Call]]:
        """Return the calls in this file, and in those of its imports that could declare an eval for it."""
        sources = {source for name in list(self._imported) if (source := self._source(name))}
        helpers = [each for each in sources if any(m == "evalfleet" for m, _ in each._imported.values())]
        nodes = ((module, node) for module in (self, *helpers) for node in ast.walk(module.tree))
        return [(module, node) for module, node in nodes if isinstance(node, ast.Call)]

    def declares(self, call: ast.Call, eval_name: str | None) -> bool:
        is_named = any(
            isinstance(first, ast.Constant) and first.value == eval_name for first in call.args[:1]
        )
        return is_named or call in self._assigned(eval_name or "", False)

    def entries(self, node: ast.expr, certain: bool, depth: int = 0) -> Iterator[tuple[str, Any]]:
        """Yield what can be told of a dict's items, or of a list's with no values."""
        for module, part in self._parts(node, certain) if depth < _MAX_DEPTH else ():
            yield from module.entries(part, certain, depth + 1)
        match node:
            case ast.Dict(keys, values):
                pairs = [(self._value(k), self._stub(v)) for k, v in zip(keys, values, strict=True) if k]
            case ast.Call(ast.Name("dict"), _, keywords):
                pairs = [(given.arg, self._stub(given.value)) for given in keywords]
            case ast.DictComp(key, _, loops) if self._value(node) is UNAVAILABLE:
                pairs = _pairs(self._value(ast.ListComp(key, loops)))
            case ast.Call(ast.Attribute(_, "fromkeys"), [names, _]) if self._value(node) is UNAVAILABLE:
                pairs = _pairs(self._value(names))
            case _:
                pairs = _pairs(self._value(node))
        for name, value in pairs:
            if isinstance(name, str) and name:
                # A stub that is named like its function is held too during the import, and would call itself.
                is_unusable = isinstance(value, _Namespace) or hasattr(value, "_evalfleet_code")
                yield name, UNAVAILABLE if is_unusable else value

    def _stub(self, node: ast.expr) -> Any:
        """Return a stub's value, or make its function ahead of time if all that it refers to is at hand."""
        functions = {each.name: each for each in self.tree.body if isinstance(each, _FUNCTIONS)}
        source = functions.get(node.id, node) if isinstance(node, ast.Name) else node
        if not isinstance(source, ast.Lambda | _FUNCTIONS):
            return self._value(node)
        used = {found.id for found in ast.walk(source) if isinstance(found, ast.Name)}
        classes = {each.name for each in self.tree.body if isinstance(each, ast.ClassDef)}
        own = used & {*functions, *classes, *self._imported, *self._module_level}
        names = {name: self.meaning(name) for name in own}
        runs_code = [*getattr(source, "decorator_list", ()), *source.args.defaults, *source.args.kw_defaults]
        if any(value is UNAVAILABLE or isinstance(value, _Namespace) for value in names.values()) or not all(
            isinstance(part, ast.Constant | None) for part in runs_code
        ):
            return UNAVAILABLE
        text = f"stub = {ast.unparse(source)}" if isinstance(source, ast.Lambda) else ast.unparse(source)
        exec(f"from __future__ import annotations\n{text}", names)
        return names[getattr(source, "name", "stub")]

    def _parts(self, node: ast.expr, certain: bool) -> list[tuple["_Module", ast.expr]]:
        """Return the expressions that a collection is put together from."""
        match node:
            case ast.Dict(keys, values):
                return [(self, value) for key, value in zip(keys, values, strict=True) if key is None]
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts) | ast.Call(ast.Name("dict"), parts):
                return [(self, part.value if isinstance(part, ast.Starred) else part) for part in parts]
            case ast.BinOp(left, ast.BitOr() | ast.Add(), right) if not self._is_text(node):
                return [(self, left), (self, right)]
            case ast.Name(name) if name in self._assignments:
                return [(self, value) for value in self._assigned(name, certain)]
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
        folders = [self._file.parents[dots - 1]] if dots else list(map(Path, sys.path))
        folders = [folder for folder in folders if is_users("", f"{folder.absolute()}/")]
        for base in (folder.joinpath(*module.split(".")) for folder in folders if module):
            for file in (base / f"{attribute}.py", base / "__init__.py", base.with_suffix(".py")):
                if file.is_file() and is_users(module, str(file)):
                    return self._known.get(file) or _Module(file, self._known)
        return None

    def _value(self, node: ast.expr) -> Any:
        if any(isinstance(found, ast.Lambda) for found in ast.walk(node)):
            return UNAVAILABLE
        names = {found.id for found in ast.walk(node) if isinstance(found, ast.Name)}
        known = {name: value for name in names if (value := self.meaning(name)) is not UNAVAILABLE}
        expression = ast.fix_missing_locations(_CheckedCalls().visit(ast.Expression(copy.deepcopy(node))))
        try:
            return eval(
                compile(expression, "<evalfleet>", "eval"), {**known, "__builtins__": {"_call": _call}}
            )
        except Exception:
            return UNAVAILABLE

    def meaning(self, name: str) -> Any:
        if name not in self.meanings:
            self.meanings[name] = UNAVAILABLE  # What it means within its own definition
            self.meanings[name] = self._look_up(name)
        return self.meanings.get(name, UNAVAILABLE)

    def _look_up(self, name: str) -> Any:
        if name in (live := self.live()):
            return live[name]
        if name in self._assignments:
            return next(map(self._value, self._assigned(name, True)), UNAVAILABLE)
        module, attribute = self._imported.get(name, ("", None))
        if source := self._source(name):
            is_the_module = attribute is None or source._file.stem == attribute
            return _Namespace(source.meaning) if is_the_module else source.meaning(attribute or "")
        if loaded := sys.modules.get(module):
            return vars(loaded).get(attribute, UNAVAILABLE) if attribute else loaded
        return _PURE.get(name, UNAVAILABLE)

    def live(self) -> dict[str, Any]:
        """Return the module's names so far, which are none until its import begins."""
        if not self._names and self._modules_seen != len(sys.modules):
            self._modules_seen, file = len(sys.modules), str(self._file)
            modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
            self._names = next((names for names in modules if names.get("__file__") == file), {})
        return self._names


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
