"""Reading expected and actual tool calls, in a form that can be compared and counted.

The text of these functions, docstrings included, is part of the version of every scorer that calls them.
"""

import copy
import json
import numbers
import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from evalfleet_core.base.checks import name_fault, quote, without_partials
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import jsonable

Recorded = Sequence[Mapping[str, Any]]
Call = tuple[str, Any]
"""A name and its arguments."""
Defaults = Mapping[str, Mapping[str, Any]]
"""By tool, the default of each parameter that has one."""
Normalizer = Callable[[Any], Any]
Normalize = Normalizer | Mapping[str, Normalizer] | None
Rules = tuple[tuple[str, ...], Normalizer | None, tuple[tuple[str, Normalizer], ...]]
"""What is ignored, the normaliser of all text, and those by argument. Tuples count toward a version."""

AS_THEY_ARE: Rules = ((), None, ())
_MAX_OBJECT_BYTES = 100_000_000
_MAX_WRAPPERS = 12
_CALL_TYPES = (
    *("function", "function_call", "tool_use", "tool_call"),
    *("custom_tool_call", "mcp_call", "server_tool_use", "mcp_tool_use"),
)
_CALL_HOLDERS = ("function_call", "functionCall", "toolUse")
_ARGUMENT_KEYS = ("args", "arguments", "input", "kwargs", "parameters")
_OTHER_KEYS = (
    *("name", "id", "call_id", "tool_call_id", "type", "index", "status", "caller"),
    *("result", "output", "error", "stubbed", "defaults"),
)


def field(value: Any, name: str, default: Any = None) -> Any:
    """A key of a dict or an attribute of an object, so that a stored reply reads as the live one did."""
    if isinstance(value, Mapping):
        return value.get(name, default)
    try:
        found = getattr(value, name, default)
    except Exception:
        return default
    return default if callable(found) and not isinstance(found, str) else found


def expected_calls(expected: Any) -> list[Call] | None:
    tools = expected.get("tools") if isinstance(expected, Mapping) else None
    if tools is None:
        return None
    calls = _calls(tools, 'expected["tools"]', strict=True)
    for name, args in calls:
        if not isinstance(args, Mapping):
            raise ValueError(f'In expected["tools"], the args of {name!r} must be a dict, not {quote(args)}.')
    return calls


def recorded_calls(recorded: Recorded) -> list[Call]:
    return _calls(recorded or (), "tool_calls", strict=False)


def reported_calls(output: Any) -> list[Call]:
    """The calls that an output tells of: in its `tool_calls`, or as a provider's reply or messages hold them."""
    return _calls(_reported(output, _MAX_WRAPPERS), 'output["tool_calls"]', strict=False)


def _reported(value: Any, levels: int) -> Any:
    if value is None or isinstance(value, str | numbers.Number) or not levels:
        return []
    if isinstance(value, list | tuple):
        found = [_reported(item, levels - 1) for item in value]
        return [call for calls in found if isinstance(calls, list | tuple) for call in calls]
    if field(value, "type") in _CALL_TYPES and field(value, "name", field(value, "function")) is not None:
        # A definition of a tool has this type too, but it describes parameters where a call gives arguments.
        holder = field(value, "function", value)
        return [value] if any(field(holder, key) is not None for key in _ARGUMENT_KEYS[:3]) else []
    if listed := field(value, "tool_calls"):
        return listed
    if held := [call for name in _CALL_HOLDERS if field(call := field(value, name), "name")]:
        return held
    choices = field(value, "choices") or field(value, "candidates")
    places = [field(value, name) for name in ("message", "messages", "content", "parts", "output")]
    return _reported([*places, *(choices[:1] if isinstance(choices, list) else ())], levels - 1)


def _calls(listed: Any, where: str, *, strict: bool) -> list[Call]:
    if not isinstance(listed, list | tuple):
        raise ValueError(f"{where} must be a list of {{name, args}}, not {quote(listed)}.")
    return [_call(entry, where, strict) for entry in listed]


def _call(entry: Any, where: str, strict: bool) -> Call:
    """Read one call. Unless `strict`, keys that we do not know may stand beside its arguments."""
    call = entry if isinstance(entry, Mapping) else jsonable(entry, _MAX_OBJECT_BYTES)
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        call = {**{key: call[key] for key in call if key != "function"}, **call["function"]}
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise ValueError(f"{where} must be a list of {{name, args}}, but it holds {quote(entry)}.")
    given = [key for key in _ARGUMENT_KEYS if key in call]
    if len(given) > 1:
        raise ValueError(f"In {where}, a call has both {given[0]!r} and {given[1]!r}. Keep only 'args'.")
    # Read as a call without arguments, it would match any other call of that tool.
    unknown = [key for key in call if key not in (*given, *_OTHER_KEYS) and call[key] is not None]
    if unknown and (strict or not given):
        raise ValueError(
            f"In {where}, the call of {call['name']!r} has the unknown key {quote(unknown[0])}. "
            'A call is {"name": ..., "args": {...}}, or is in the shape of OpenAI or Anthropic.'
        )
    args = call[given[0]] if given else None
    if isinstance(args, str):
        with suppress(ValueError, RecursionError):
            args = json.loads(args.strip() or "{}")
    return call["name"], {} if args is None or args in ([], ()) else args


def defaults_of(*records: Recorded) -> Defaults:
    return {call["name"]: call["defaults"] for calls in records for call in calls or () if "defaults" in call}


def with_defaults(calls: Sequence[Call], defaults: Defaults) -> list[Call]:
    """The calls, each with the arguments that it left to its tool's defaults."""
    return [
        (name, {**defaults[name], **args} if name in defaults and isinstance(args, Mapping) else args)
        for name, args in calls
    ]


def describe(call: Call) -> str:
    name, args = call
    if not isinstance(args, Mapping):
        return f"{name}({quote(args)})"
    return f"{name}({', '.join(f'{key}={quote(value)}' for key, value in args.items())})"


def read_rules(ignore: Any, normalize: Any) -> Rules:
    ignored = [ignore] if isinstance(ignore, str) else ignore
    if not isinstance(ignored, list | tuple | set | frozenset) or any(map(name_fault, ignored)):
        raise InputError(f'ignore lists arguments, as in ["note", "search.page"], not {quote(ignore)}.')
    names = tuple(sorted(set(ignored)))
    if normalize is None or callable(normalize):
        return names, normalize, ()
    if not isinstance(normalize, Mapping) or any(
        name_fault(key) or not callable(fn) for key, fn in normalize.items()
    ):
        raise InputError(
            'normalize is a function of text, such as str.lower, or functions by argument, as in {"amount": '
            f"float}}, not {quote(normalize)}."
        )
    return names, None, tuple(sorted(normalize.items()))


def rule_labels(rules: Rules) -> list[str]:
    ignored, of_text, by_argument = rules
    normalizers = [_title(of_text)] if of_text else [f"{_title(fn)}({key})" for key, fn in by_argument]
    return [f"ignore={','.join(ignored)}" if ignored else "", ",".join(normalizers)]


def _title(fn: Normalizer) -> str:
    inner = without_partials(fn)
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def arguments(call: Call, rules: Rules, *, trusted: bool = False) -> dict[Any, Hashable]:
    """Each argument that counts, as a value that equals another where JSON would have them equal.

    If a normaliser refuses a value, that is an error in a `trusted` call, and a wrong value in the agent's.
    """
    name, args = call
    if not isinstance(args, Mapping):
        return {None: _comparable(args, None)}
    ignored, of_text, by_argument = rules
    normalizers = dict(by_argument)
    found = {}
    for key, value in args.items():
        qualified = f"{name}.{key}"
        if key in ignored or qualified in ignored:
            continue
        normalizer = normalizers.get(qualified, normalizers.get(key))
        try:
            found[key] = _comparable(
                value if normalizer is None else normalizer(copy.deepcopy(value)), of_text
            )
        except Exception as error:
            if trusted:
                raise ValueError(
                    f"Cannot normalize the expected {qualified}={quote(value)}: {error}"
                ) from error
            found[key] = ("refused", _comparable(value, None))
    return found


def identity(call: Call, rules: Rules, *, trusted: bool = False) -> Hashable:
    return call[0], frozenset(arguments(call, rules, trusted=trusted).items())


def _comparable(value: Any, of_text: Normalizer | None) -> Hashable:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value) if of_text is None else _comparable(of_text(value), None)
    if isinstance(value, bool):
        return "bool", value
    if value is None or isinstance(value, numbers.Number):
        return value
    if isinstance(value, Mapping):
        return frozenset((key, _comparable(item, of_text)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "list", *(_comparable(item, of_text) for item in value)
    # Frameworks hand tools parsed objects, such as dates and models, where a case can only hold JSON.
    return _comparable(jsonable(value, _MAX_OBJECT_BYTES), of_text)
