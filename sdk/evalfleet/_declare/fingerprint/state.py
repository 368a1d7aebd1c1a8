"""Telling state, which changes as trials run and is no part of a version, from settings, which are only read."""

import ast
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, TypeGuard

from evalfleet._declare.fingerprint.source import (
    Definition,
    Source,
    code_of,
    instructions,
    project_namespaces,
    text_of,
    tree_of,
)

CONSTRUCTORS = ("__init__", "__post_init__")
_EMPTY = {"[]", "{}", "list()", "dict()", "set()"}
_MUTATORS = re.compile(
    "append(left)?|extend|insert|add|update|setdefault|pop(item|left)?|remove|discard|clear"
)


class State:
    """What the code of one scorer has been seen to change."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """The attributes and arguments that are assigned or changed in place."""
        self.variables: set[tuple[int, str]] = set()
        """The globals that are assigned, each after the id of its module's namespace."""
        self.objects: set[int] = set()
        """The ids of the cells that are assigned, and of the lists, dicts and sets that are changed in place."""
        self.runs_built_in_code = False
        self._changed_elsewhere: dict[int, bool] = {}

    def note(self, function: FunctionType, source: Source | None, reads: Mapping[str, Any]) -> None:
        """Note what a function changes. `reads` holds the values that it takes from outside, by their last names."""
        code = code_of(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for instruction in instructions(code):
            if instruction.opname == "STORE_GLOBAL":
                self.variables.add((id(function.__globals__), instruction.argval))
            elif instruction.opname == "STORE_DEREF" and instruction.argval in cells:
                self.objects.add(id(cells[instruction.argval]))
        changed = set(_changed_names(source.definition) if source else _maybe_changed_names(code))
        self.objects.update(id(reads[name]) for name in changed & reads.keys())
        if code.co_name not in CONSTRUCTORS:
            self.names |= changed

    def holds(self, container: object, name: str) -> bool:
        """Tell whether the scorer or any other code of the project, such as the agent's, changes a global."""
        if id(container) not in self.objects and id(container) not in self._changed_elsewhere:
            self._changed_elsewhere[id(container)] = _changed_in_the_project(container, name)
        return id(container) in self.objects or self._changed_elsewhere[id(container)]

    def first_value(self, container: object) -> list[str] | None:
        """Return how the project's modules fill a global that other code changes, since the scorer only reads it."""
        if id(container) in self.objects:
            return None
        written = {
            ast.unparse(statement.value)
            for namespace in project_namespaces()
            if (names := _names_of(container, namespace))
            for statement in tree_of(text_of(namespace)).body
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
            if names & {node.id for node in ast.walk(statement) if _is_assigned(node)}
        }
        return sorted(written - _EMPTY) or None


def _names_of(container: object, namespace: Mapping[str, Any]) -> set[str]:
    return {name for name, value in list(namespace.items()) if value is container}


def _is_assigned(node: ast.AST) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _changed_in_the_project(container: object, name: str) -> bool:
    namespaces = project_namespaces()
    names = {key for namespace in namespaces for key in _names_of(container, namespace)}
    for namespace in namespaces if name in names else ():
        # A module that has another value under one of these names changes that one.
        own = {key for key in names if namespace.get(key, container) is container}
        text = text_of(namespace)
        if any(key in text for key in own) and own & _changed_by_functions(tree_of(text)):
            return True
    return False


def _changed_by_functions(tree: ast.Module) -> set[str]:
    """Return what a module's functions change, apart from their own variables and from setting the module up."""
    setting_up = {node.id for node in _called_at_import(tree) if isinstance(node, ast.Name)}
    changed: set[str] = set()
    for function in _outermost_functions(tree):
        if getattr(function, "name", None) not in setting_up:
            nodes = list(ast.walk(function))
            own = {node.id for node in nodes if _is_assigned(node)}
            own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
            own -= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
            changed |= set(_changed_names(function)) - own
    return changed


def _outermost_functions(node: ast.AST) -> Iterator[Definition]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, Definition) else _outermost_functions(child)


def _called_at_import(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        for decorator in getattr(child, "decorator_list", ()):
            yield decorator.func if isinstance(decorator, ast.Call) else decorator
        if isinstance(child, ast.Call):
            yield child.func
        if not isinstance(child, Definition):
            yield from _called_at_import(child)


def _changed_names(definition: Definition) -> Iterator[str]:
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
    for instruction in instructions(code):
        name = instruction.argval
        if instruction.opname == "STORE_ATTR":
            yield name
        elif instruction.opname == "STORE_SUBSCR":
            yield from loaded[-2:]
        elif instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST":
            if isinstance(name, str) and _MUTATORS.fullmatch(name):
                yield from loaded[-1:]
            loaded.extend(name if isinstance(name, tuple) else [name])
