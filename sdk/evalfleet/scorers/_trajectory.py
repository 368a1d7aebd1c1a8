"""Scorers of the tools that the agent called.

All but `tool_used` compare the calls with `expected["tools"]`, a list of `{name, args}`, and abstain on a
case without one. A missing `args` means no arguments. Calls count whether or not they succeeded. Where
nothing was recorded they read `output["tool_calls"]`, which is how a remote agent reports its calls.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from evalfleet._checks import name_fault, quote
from evalfleet._scorer import inline
from evalfleet.errors import InputError

_Recorded = Sequence[Mapping[str, Any]]


class _Call(NamedTuple):
    name: str
    args: Any


@inline
def tool_choice(output: Any, expected: Any, tool_calls: _Recorded = ()) -> bool | None:
    """Whether the agent called the expected names, in order, and no others.

    Calling nothing when nothing is expected scores 1.
    """
    if (wanted := _wanted(expected)) is None:
        return None
    return [call.name for call in wanted] == [call.name for call in _made(output, tool_calls)]


@inline
def tool_recall(output: Any, expected: Any, tool_calls: _Recorded = ()) -> float | None:
    """The share of the distinct expected names that were called, in any order.

    Extra calls cost nothing. Abstains when no call is expected.
    """
    if not (names := {call.name for call in _wanted(expected) or ()}):
        return None
    return len(names & {call.name for call in _made(output, tool_calls)}) / len(names)


@inline
def tool_arguments(output: Any, expected: Any, tool_calls: _Recorded = ()) -> float | None:
    """The share of expected calls made with exactly their arguments, in any order.

    Each actual call matches once, so making one of two equal calls scores 0.5. Arguments compare as JSON
    does: `1` equals `1.0` but not `True`, and a tuple equals a list. Abstains when no call is expected.
    """
    if not (wanted := _wanted(expected)):
        return None
    missing = list(wanted)
    for call in _made(output, tool_calls):
        for index, other in enumerate(missing):
            if call.name == other.name and _same(call.args, other.args):
                del missing[index]
                break
    return (len(wanted) - len(missing)) / len(wanted)


@inline
def step_budget(output: Any, expected: Any, tool_calls: _Recorded = ()) -> float | None:
    """min(1, expected calls / actual calls), each counted as at least 1.

    It only charges for extra calls: an agent that calls nothing scores 1, so pair it with `tool_recall`.
    """
    if (wanted := _wanted(expected)) is None:
        return None
    return min(1.0, max(1, len(wanted)) / max(1, len(_made(output, tool_calls))))


def tool_used(name: str) -> Callable[..., bool]:
    """A scorer, named `tool_used:NAME`, of whether a call to that tool was recorded and succeeded.

    A stubbed call counts. One that raised or was blocked does not, nor does one that the output claims.
    """
    if fault := name_fault(name):
        raise InputError(
            f'tool_used takes a name, as in tool_used("lookup_order"), and {quote(name)} {fault}.'
        )

    def used(tool_calls: _Recorded) -> bool:
        return any(call["name"] == name and call.get("error") is None for call in tool_calls)

    used.__name__ = f"tool_used:{name}"
    return inline(used)


def _wanted(expected: Any) -> list[_Call] | None:
    tools = expected.get("tools") if isinstance(expected, Mapping) else None
    return None if tools is None else _calls(tools, 'expected["tools"]')


def _made(output: Any, recorded: _Recorded) -> list[_Call]:
    if recorded or not isinstance(output, Mapping):
        return _calls(recorded or (), "tool_calls")
    return _calls(output.get("tool_calls") or (), 'output["tool_calls"]')


def _calls(listed: Any, where: str) -> list[_Call]:
    if not isinstance(listed, list | tuple):
        raise ValueError(f"{where} must be a list of {{name, args}}, not {quote(listed)}.")
    calls = []
    for call in listed:
        if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
            raise ValueError(f"{where} must be a list of {{name, args}}, but it holds {quote(call)}.")
        calls.append(_Call(call["name"], call.get("args") or {}))
    return calls


def _same(made: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        return (
            isinstance(made, Mapping)
            and made.keys() == wanted.keys()
            and all(_same(made[key], item) for key, item in wanted.items())
        )
    if isinstance(wanted, list | tuple):
        return isinstance(made, list | tuple) and len(made) == len(wanted) and all(map(_same, made, wanted))
    return isinstance(made, bool) == isinstance(wanted, bool) and bool(made == wanted)
