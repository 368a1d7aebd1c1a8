"""A scorer's own copy of what it reads, so that its changes reach neither the next scorer nor the next trial."""

import copy
import enum
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from typing import Any

_IMMUTABLE = frozenset({str, int, float, bool, bytes, complex, frozenset, type(None)})
_LIVE = (Iterator, AbstractContextManager, AbstractAsyncContextManager, enum.Enum)


def own_copy(arguments: dict[str, Any]) -> dict[str, Any]:
    """Copy the data deeply. What is more than data, such as a client, a lock or a file, is shared.

    `copy.deepcopy` would give up on all of an object for one lock in it, and close a connection with its copy.
    """
    copies: dict[int, Any] = {}
    own = dict(arguments)
    for name, value in arguments.items():
        with suppress(RecursionError):
            own[name] = _copied(value, copies)
    return own


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if id(value) in copies:
        return copies[id(value)]
    if kind is list or kind is dict:
        return _filled(value, value.copy(), copies)
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return getattr(kind, "_make", tuple)([_copied(item, copies) for item in value])
    if issubclass(kind, _LIVE) or hasattr(kind, "__del__") or callable(value) or inspect.ismodule(value):
        return value
    try:
        # An array or a table knows best how to copy itself. A Pydantic model would give up as `deepcopy` does.
        if hasattr(kind, "__deepcopy__") and not hasattr(kind, "model_dump"):
            return copies.setdefault(id(value), copy.deepcopy(value))
        attributes = _attributes(value)
        # An object that holds nothing may be a sentinel, known by its identity.
        holds = attributes or issubclass(kind, list | dict | set | deque | bytearray)
        if not holds or (shallow := copy.copy(value)) is value:
            return value
        _filled(value, shallow, copies)
        for name, item in attributes.items():
            # Setting an attribute could run a validator, or be refused by a frozen class.
            if name in getattr(shallow, "__dict__", ()):
                vars(shallow)[name] = _copied(item, copies)
            else:
                object.__setattr__(shallow, name, _copied(item, copies))
    except Exception:
        copies[id(value)] = value
    return copies[id(value)]


def _filled(value: Any, shallow: Any, copies: dict[int, Any]) -> Any:
    """Put copies in place of the items of a shallow copy."""
    copies[id(value)] = shallow
    if isinstance(value, dict | list | deque):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) not in _IMMUTABLE:
                shallow[key] = _copied(item, copies)
    return shallow


def _attributes(value: object) -> dict[str, Any]:
    members = (
        member for kind in type(value).__mro__ if "__slots__" in vars(kind) for member in vars(kind).items()
    )
    slots = [name for name, member in members if inspect.ismemberdescriptor(member) and hasattr(value, name)]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}
