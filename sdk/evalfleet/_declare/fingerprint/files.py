"""The files that a scorer reads when it is called, such as a rubric, where its code spells out their paths.

A part of a path that is known only then, such as the case's id, stands for any name.
"""

import ast
import functools
import glob
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from evalfleet._declare.fingerprint.source import owner_of

_ANY = "\0"
"""Stands in a path for a part that is not known."""
_READS = ("read_text", "read_bytes")
_WRITES = ("write_text", "write_bytes")
_PURE = frozenset(
    {"Path", "path", "parent", "parents", "with_name", "with_suffix", "joinpath", "resolve", "absolute"}
    | {"join", "dirname", "abspath", "realpath"}
)
"""The attributes by which a path is built."""
_SYNTAX = (
    *(ast.Constant, ast.BinOp, ast.Div, ast.Add, ast.Call, ast.Subscript, ast.Load),
    *(ast.JoinedStr, ast.FormattedValue),
)


class Files:
    """The files that some functions read. One that the project writes, such as a cache or a log, is left out."""

    def __init__(self) -> None:
        self._read: set[Path] = set()

    def note(self, definition: ast.AST, outside: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Look through a function, given the values of the names that it takes from outside."""
        self._read.update(path for path, writes in _uses(definition, outside, defaults) if not writes)

    def digests(self) -> list[str]:
        found = []
        for path in self._read and self._read.difference(_written_by_the_project()):
            with suppress(OSError, ValueError):
                if path.is_file() and not path.is_relative_to("/proc"):
                    with path.open("rb") as file:
                        found.append(hashlib.file_digest(file, "sha256").hexdigest())
        return sorted(found)


def _written_by_the_project() -> Iterator[Path]:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and owner_of(namespace := vars(module)) == "project":
            with suppress(OSError, SyntaxError, ValueError, KeyError, TypeError):
                for node in _writers_in(Path(namespace["__file__"]).read_bytes()):
                    yield from (path for path, writes in _uses(node, namespace, {}) if writes)


@functools.lru_cache(maxsize=4096)
def _writers_in(source: bytes) -> list[ast.AST]:
    """Return a module's functions that write a file. Each scorer that reads one asks about every module."""

    def writes(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and (use := _use(node)) is not None and use[1]

    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    return [
        one
        for one in ast.walk(ast.parse(source))
        if isinstance(one, kinds) and any(map(writes, ast.walk(one)))
    ]


def _uses(
    definition: ast.AST, outside: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Iterator[tuple[Path, bool]]:
    """Yield each file that a function is seen to use, and whether it writes it."""
    nodes = list(ast.walk(definition))
    if not (uses := [use for node in nodes if isinstance(node, ast.Call) and (use := _use(node))]):
        return
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    given = {name: value for name, value in outside.items() if name not in parameters} | dict(defaults)
    known = {name: value for name, value in given.items() if _builds_paths(value)}
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(name)], value=value):
                known[name] = _path(value, known)
    for expression, writes in uses:
        if path := _path(expression, known):
            yield from ((file, writes) for file in _files(os.fspath(path), outside))


def _files(path: str, module: Mapping[str, Any]) -> list[Path]:
    """Return the files that a path may mean.

    Only the project's own are guessed at, by a path from `__file__`. Elsewhere, they may be what the agent made.
    """
    if _ANY not in path:
        return [Path(os.path.abspath(path))]  # noqa: PTH100
    folder, name = os.path.split(path := os.path.normpath(path))
    if not (isinstance(file := module.get("__file__"), str) and path.startswith("/")):
        return []
    above = Path(file).absolute().parents
    top = above[min(str(module.get("__name__")).count("."), len(above) - 1)]
    root = next((up for up in above if (up / "pyproject.toml").is_file()), top)
    # A name of which nothing is known would take in the agent's code and prompts too.
    if not Path(folder).is_relative_to(root) or (not name.strip(_ANY) and Path(folder) in (root, *above)):
        return []
    pattern = re.sub(f"{_ANY}+", "*", glob.escape(path))
    return [Path(found) for found in glob.glob(pattern)]  # noqa: PTH207


def _use(call: ast.Call) -> tuple[ast.expr, bool] | None:
    """Return the expression for the file that a call opens or replaces, and whether it writes."""
    match call:
        case ast.Call(func=ast.Attribute(path, name)) if name in (*_READS, *_WRITES):
            return path, name in _WRITES
        case ast.Call(func=ast.Name("open"), args=[path, *rest]) | ast.Call(
            ast.Attribute(path, "open"), [*rest]
        ):
            modes = [*rest[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
            return path, not all(
                isinstance(mode, ast.Constant) and mode.value in ("r", "rb", "rt") for mode in modes
            )
        case ast.Call(func=ast.Attribute(attr="replace" | "rename" | "move"), args=[*_, path]):
            return path, True
    return None


def _builds_paths(value: object) -> bool:
    return issubclass(type(value), str | PurePath) or any(value is one for one in (Path, os, os.path))


def _path(expression: ast.expr, known: dict[str, Any]) -> str | PurePath | None:
    """Work out an expression that builds a path, with `_ANY` for each part that is not known."""
    if (exact := _exact_path(expression, known)) is not None:
        return exact

    def texts(parts: Iterable[ast.expr]) -> list[str]:
        return [os.fspath(_path(part, known) or _ANY) for part in parts]

    match expression:
        case ast.BinOp(left, ast.Div(), right):
            return Path(*texts([left, right]))
        case ast.BinOp(left, ast.Add(), right):
            return "".join(texts([left, right]))
        case ast.JoinedStr(parts):
            return "".join(
                texts(part.value if isinstance(part, ast.FormattedValue) else part for part in parts)
            )
        case ast.Call(ast.Attribute(folder, "joinpath"), parts):
            return Path(*texts([folder, *parts]))
        case ast.Call(ast.Attribute(file, "with_name"), parts):
            return Path(*texts([file])).parent.joinpath(*texts(parts))
        case ast.Call(ast.Name("Path") | ast.Attribute(ast.Attribute(attr="path"), "join"), parts):
            return Path(*texts(parts))
    return None


def _exact_path(expression: ast.expr, known: dict[str, Any]) -> str | PurePath | None:
    """Work out an expression, if it only builds a path from what is known."""
    for node in ast.walk(expression):
        is_known = isinstance(node, ast.Name) and known.get(node.id) is not None
        if not (
            is_known or isinstance(node, _SYNTAX) or (isinstance(node, ast.Attribute) and node.attr in _PURE)
        ):
            return None
    with suppress(Exception):  # The scorer's own call will report it.
        value = eval(compile(ast.Expression(expression), "<path>", "eval"), {"__builtins__": {}, **known})
        return value if isinstance(value, str | PurePath) else None
    return None
