"""The functions that stubs and `allow` have named, and taking hold of each the moment that it is defined.

A function is referred to by its import path; by `FILE::QUALIFIED_NAME`, which holds whatever its module is called;
or, while the eval is being imported, by its bare name.
"""

import ast
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from evalfleet._boundary.origin import is_users
from evalfleet._runtime.patches import patches
from evalfleet._tools.paths import Found, Target, Unresolved, divert, end_diversions, resolve
from evalfleet._tools.tool import Tool

references: dict[str, set[str]] = {}
"""The keys of `stubs` and the entries of `allow`, by the reference to the function that they name."""


def hold(key: str, target: Target, path: str | None = None) -> Tool:
    """Divert a function that is at hand, and its twins: a file that is loaded under two names defines it twice."""
    home = target.owner or target.fn
    name = home.__qualname__ + (f".{target.fn.__name__}" if target.owner else "")
    tool = divert(key, target)
    file = getattr(sys.modules.get(home.__module__), "__file__", None)
    # A child process may import the function from where it is defined, and never the module that was named.
    known_as = [path, file and f"{os.path.realpath(file)}::{name}"]
    hold_when_defined({reference: {key} for reference in known_as if reference})
    return tool


def hold_when_defined(more: Mapping[str, set[str]]) -> None:
    """Divert these functions: now where they exist, and otherwise before their own module can call them."""
    for reference, keys in more.items():
        if keys <= references.get(reference, set()):
            continue
        _watch_definitions()
        references.setdefault(reference, set()).update(keys)
        file, is_in_file, name = reference.rpartition("::")
        if is_in_file:
            for namespace in _modules_of(file):
                defined(namespace, name)
        # The path may lead through a package that exports the function, or a class that inherits it.
        for end in (end for end, char in enumerate(reference) if char == "." and not is_in_file):
            patches.after_import(reference[:end], lambda path=reference: _hold_path(path))  # type: ignore[misc]


def let_go() -> None:
    references.clear()
    end_diversions()


def is_held(key: str) -> bool:
    return any(key in keys for keys in list(references.values()))


def is_held_file_name(name: str) -> bool:
    return any(f"{os.sep}{name}::" in reference for reference in list(references))


def defined(namespace: dict[str, Any], name: str) -> None:
    """Divert a module's function or method, if anything refers to it. A watched module calls this."""
    module, file = str(namespace.get("__name__")), str(namespace.get("__file__"))
    first, *rest = name.split(".")
    known_as = [f"{module}.{name}", f"{os.path.realpath(file)}::{name}"]
    known_as += [name.rpartition(".")[2]] if is_users(module, file) else []
    found = Found(namespace.get(first), None, first)
    for part in rest:
        found = Found(getattr(found.value, part, None), found.value, part)
    _divert_all(found, {key for reference in known_as for key in references.get(reference, ())})


def _hold_path(path: str) -> None:
    with suppress(Unresolved):
        _divert_all(resolve(path, importing=False), references.get(path, set()))


def _divert_all(found: Found, keys: set[str]) -> None:
    with suppress(Unresolved):
        for key in keys:
            for target in found.targets():
                divert(key, target)


def _modules_of(file: str) -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        own = vars(module).get("__file__") if type(module) is ModuleType else None
        # Following links is slow, and no library is loaded through one.
        if own and file == (os.path.realpath(own) if is_users(module.__name__, own) else own):
            yield vars(module)


@patches.once
def _watch_definitions() -> None:
    patches.wrap(SourceFileLoader, "get_code", _get_code)
    patches.on_removal(references.clear)


def _get_code(get_code: Callable[..., CodeType], loader: SourceFileLoader, module: str) -> CodeType:
    """Compile a module that defines a wanted function with a call of `defined` after the definition."""
    names = {
        reference.rpartition(":")[2].rpartition(".")[2]
        for reference in list(references)
        if reference.startswith((f"{module}.", f"{loader.path}::")) or is_users(module, loader.path)
    }
    source = loader.get_data(loader.path) if names else b""
    if not any(f"def {name}".encode() in source for name in names):
        return get_code(loader, module)
    tree = ast.parse(source, loader.path)
    _announce(tree.body, names)
    return compile(tree, loader.path, "exec", dont_inherit=True)


def definitions(statement: ast.AST, names: set[str]) -> Iterator[str]:
    """Yield the qualified names of the functions with these names that a `def` or a `class` defines."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and statement.name in names:
        yield statement.name
    elif isinstance(statement, ast.ClassDef):
        yield from (
            f"{statement.name}.{name}" for inner in statement.body for name in definitions(inner, names)
        )


def _announce(statements: list[Any], names: set[str]) -> None:
    for index, statement in reversed(list(enumerate(statements))):
        for name in definitions(statement, names):
            call = ast.parse(f"__import__('sys').modules[{__name__!r}].defined(globals(), {name!r})").body[0]
            statements.insert(index + 1, ast.increment_lineno(call, statement.lineno - 1))
        for branch in branches(statement):
            _announce(branch, names)


def branches(statement: ast.AST) -> list[list[Any]]:
    """Return the blocks of an `if`, a `try` or a `with`, whose definitions are the module's own."""
    if not isinstance(statement, ast.If | ast.Try | ast.With | ast.ExceptHandler):
        return []
    return [getattr(statement, block, []) for block in ("body", "orelse", "handlers", "finalbody")]
