"""Finding a function's text, and whose code it is."""

import ast
import dis
import functools
import importlib.util
import inspect
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from evalfleet_core.base.checks import without_partials

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Owner = Literal["project", "built-in", "evalfleet", "library"]

_BUILT_IN = ("evalfleet.scorers.", "evalfleet_core.traces.tool_calls.")
_OUR_PACKAGES = {
    "evalfleet",
    *(f"evalfleet_{part}" for part in ("cli", "core", "orchestrator", "registry", "workers")),
}
_STANDARD_LIBRARY = str(Path(os.__file__).parent) + os.sep


class Source(NamedTuple):
    """A function's text and syntax tree."""

    text: str
    definition: Definition


def owner_of(namespace: Mapping[str, Any]) -> Owner:
    """Say whose module has these globals. The project is whatever is not installed, wherever it has been put."""
    name = str(namespace.get("__name__"))
    if name.partition(".")[0] in _OUR_PACKAGES:
        return "built-in" if f"{name}.".startswith(_BUILT_IN) else "evalfleet"
    file = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    return "project" if isinstance(file, str) and _in_the_project(file) else "library"


def _in_the_project(file: str) -> bool:
    return not (file.startswith(_STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file)


def is_installed(module: str) -> bool:
    """Tell, without importing it, whether a module is a library's."""
    top = module.partition(".")[0]
    if top in sys.modules:
        return owner_of(vars(sys.modules[top])) != "project"
    if (spec := importlib.util.find_spec(top)) is None:
        return False
    places = [*(spec.submodule_search_locations or ()), *([spec.origin] * spec.has_location)]
    return not any(_in_the_project(str(place)) for place in places)


def project_namespaces() -> list[dict[str, Any]]:
    """Return the globals of each of the project's modules that has been imported."""
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return [namespace for namespace in modules if owner_of(namespace) == "project"]


def namespace_of(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def qualified_name(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def function_behind(fn: Any) -> FunctionType | None:
    fn = without_partials(inspect.unwrap(without_partials(fn)))
    for candidate in (fn, getattr(fn, "__func__", None), inspect.unwrap(type(fn).__call__)):
        if isinstance(candidate, FunctionType):
            return candidate
    return None


def code_of(function: FunctionType) -> CodeType:
    """Return the function's own code, even while the guard has put a stub's in its place."""
    stub, own = vars(function).get("_evalfleet_code", (None, None))
    return own if function.__code__ is stub else function.__code__


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def source_of(function: FunctionType) -> Source | None:
    """Return the function's text and syntax tree. `inspect` gives whole lines, which several lambdas may share."""
    code = code_of(function)
    lines = lines_of(code.co_filename, function.__globals__)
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
    return Source(b"".join(own)[innermost.col_offset :].decode(), innermost)


def _encloses(node: Any, span: tuple[Any, ...]) -> bool:
    line, end_line, column, end_column = span
    starts_inside = (node.lineno, node.col_offset) < (line, column)
    return bool(starts_inside and (end_line, end_column) <= (node.end_lineno, node.end_col_offset))


def lines_of(file: str, namespace: dict[str, Any] | None = None) -> list[str]:
    linecache.checkcache(file)
    return linecache.getlines(file, namespace)


def text_of(namespace: Mapping[str, Any]) -> str:
    """Return the text of the module that has these globals, or nothing if it has none."""
    file = namespace.get("__file__")
    return "".join(lines_of(file)) if isinstance(file, str) and file.endswith(".py") else ""


def declared_fields(kind: type) -> list[str]:
    """Return the class's annotated lines, which are all the code that a dataclass or a model may have."""
    if not (text := text_of(namespace_of(kind))):
        return []
    lines = text.split("\n")
    classes = (node for node in _nodes(text) if isinstance(node, ast.ClassDef) and node.name == kind.__name__)
    fields = (line for node in classes for line in node.body if isinstance(line, ast.AnnAssign))
    return ["\n".join(lines[field.lineno - 1 : field.end_lineno]) for field in fields]


@functools.lru_cache(maxsize=64)
def tree_of(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=64)
def _nodes(text: str) -> list[Definition | ast.ClassDef]:
    return [node for node in ast.walk(tree_of(text)) if isinstance(node, Definition | ast.ClassDef)]


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[int, str], list[Definition]]:
    """Return a file's functions, by the first line and the name that their code objects have."""
    found: dict[tuple[int, str], list[Definition]] = {}
    for node in _nodes(text):
        if isinstance(node, Definition):
            first = (getattr(node, "decorator_list", None) or [node])[0]
            found.setdefault((first.lineno, getattr(node, "name", "<lambda>")), []).append(node)
    return found
