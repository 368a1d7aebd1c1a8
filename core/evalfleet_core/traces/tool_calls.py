"""Reading expected and actual tool calls, in a form that can be compared and counted.

The text of these functions, docstrings included, is part of the version of every scorer that calls them.
"""

import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from evalfleet_core.base.checks import name_fault, quote, without_partials
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import storable

Recorded = Sequence[Mapping[str, Any]]
Call = tuple[str, Any]
"""A name and its arguments."""
Normalizer = Callable[[Any], Any]
Normalize = Normalizer | Mapping[str, Normalizer] | None
Rules = tuple[tuple[str, ...], Normalizer | None, tuple[tuple[str, Normalizer], ...]]
"""What is ignored, the normaliser of all text, and those by argument. Tuples count toward a version."""

AS_THEY_ARE: Rules = ((), None, ())
_MAX_OBJECT_BYTES = 100_000_000


def expected_calls(expected: Any) -> list[Call] | None:
    tools = expected.get("tools") if isinstance(expected, Mapping) else None
    if tools is None:
        return None
    calls = _calls(tools, 'expected["tools"]')
    for name, args in calls:
        if not isinstance(args, Mapping):
            raise ValueError(f'In expected["tools"], the args of {name!r} must be a dict, not {quote(args)}.')
    return calls


def actual_calls(output: Any, recorded: Recorded) -> list[Call]:
    if recorded or not isinstance(output, Mapping):
        return _calls(recorded or (), "tool_calls")
    return _calls(output.get("tool_calls") or (), 'output["tool_calls"]')


def _calls(listed: Any, where: str) -> list[Call]:
    if not isinstance(listed, list | tuple):
        raise ValueError(f"{where} must be a list of {{name, args}}, not {quote(listed)}.")
    calls = []
    for call in listed:
        if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
            raise ValueError(f"{where} must be a list of {{name, args}}, but it holds {quote(call)}.")
        # Read as a call without arguments, these would match one another whatever they hold.
        if "args" not in call and (other := call.keys() & {"arguments", "kwargs", "parameters"}):
            raise ValueError(f"{where} must be a list of {{name, args}}. Rename {min(other)!r} to 'args'.")
        calls.append((call["name"], call.get("args") or {}))
    return calls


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
            found[key] = _comparable(value if normalizer is None else normalizer(value), of_text)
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
        return value if of_text is None else _comparable(of_text(value), None)
    if isinstance(value, bool):
        return "bool", value
    if value is None or isinstance(value, numbers.Number):
        return value
    if isinstance(value, Mapping):
        return frozenset((key, _comparable(item, of_text)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "list", *(_comparable(item, of_text) for item in value)
    # Frameworks hand tools parsed objects, such as dates and models, where a case can only hold JSON.
    return _comparable(storable(value, _MAX_OBJECT_BYTES).value, of_text)
