"""One call of a tool: its record and span, and whether a stub answers it.

A call may pass several layers, as when a framework runs a marked function or an MCP tool. They share one record.
It keeps its secrets, for the scorers, and is redacted when it is stored.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from evalfleet._boundary.blocks import block
from evalfleet._boundary.children import journal
from evalfleet._boundary.policy import Policy
from evalfleet._runtime import guard
from evalfleet._runtime.scope import scope
from evalfleet._runtime.trial import ToolSpan, Trial
from evalfleet._tools import stubs
from evalfleet_core.base.checks import is_async
from evalfleet_core.base.values import jsonable, real_error

if TYPE_CHECKING:
    from evalfleet_core.model.results import ToolCall

Layer = Literal["framework", "mcp", "marked", "held"]

aliases: dict[str, dict[str, tuple[Any, ...]]] = {}
"""By a framework's tool's name, the import paths that stubs have named it by, each with that tool's functions."""


@dataclass(eq=False)
class _Record:
    """What the layers of one call share."""

    call: ToolCall
    names: set[str] = field(default_factory=set)
    layers: set[Layer] = field(default_factory=set)
    settled: bool = False
    """Whether a layer has given the result or the error. The innermost comes first, and knows best."""
    blocked: bool = False
    span: ToolSpan | None = None


class Call:
    """A call as one layer sees it. Make it only while the guard is on, and `enter` it around the tool's work.

    Args:
        keys: What `stubs` and `allow` may know the tool by, if that is not just its name.
        functions: The functions that do the tool's work, so that a call of one is known to be this call.
    """

    def __init__(
        self,
        layer: Layer,
        name: str,
        args: Mapping[str, Any],
        defaults: Mapping[str, Any],
        keys: Iterable[str] = (),
        functions: Iterable[object] = (),
    ) -> None:
        keys = list(keys) or [name]
        functions = tuple(functions)
        paths = [item for key in keys for item in aliases.get(key, {}).items() if layer == "framework"]
        keys += [path for path, its_functions in paths if its_functions in ((), functions)]
        own = [name, *keys]
        self.trial = guard.likely_trial()
        self._policy = guard.policy() or Policy()
        self._functions = [inspect.unwrap(fn) for fn in functions if inspect.isroutine(fn)]
        self._defaults = defaults
        outer = scope.get().call
        self._is_outermost = not (outer and outer._continues_in(layer, own, self._functions))
        call: ToolCall = {
            "name": name,
            "args": jsonable(dict(args)) if self.trial else {},
            "result": None,
            "error": "The call had not returned when the agent ended.",
            "stubbed": False,
        }
        if defaults and self.trial:
            call["defaults"] = jsonable(dict(defaults))
        self._record: _Record = outer._record if outer and not self._is_outermost else _Record(call)
        if layer == "marked":
            self._record.call.update(call)
        self._record.layers.add(layer)
        self._record.names.update(own)
        self._key = next((key for key in keys if key in self._policy.stubs), None)
        self.stubbed = self._key is not None
        self._record.call["stubbed"] |= self.stubbed
        self.is_allowed = not self._record.names.isdisjoint(self._policy.allow.names)
        """Whether `allow` names this very tool."""

    @property
    def name(self) -> str:
        return self._record.call["name"]

    def goes_by(self, name: str) -> bool:
        return name in self._record.names

    def _continues_in(self, layer: Layer, names: list[str], functions: list[Any]) -> bool:
        return layer not in self._record.layers and (
            any(map(self.goes_by, names))
            or any(fn in self._functions for fn in functions)
            # A framework may put the server's name before an MCP tool's.
            or (layer == "mcp" and self.name.endswith(f"_{names[0]}"))
        )

    @property
    def span(self) -> ToolSpan | None:
        return self._record.span

    @contextmanager
    def enter(self) -> Iterator[Call]:
        trial, record, outer = self.trial if self._is_outermost else None, self._record, scope.get()
        started_ns, index, error = time.time_ns(), None, None
        if trial and trial.is_here():
            record_calls_in_children(trial)
            index = trial.record(record.call)
            record.span = trial.start_tool_span(record.call, started_ns)
        allowed = outer.allowed or (self.is_allowed and not self.stubbed)
        token = scope.set(outer._replace(call=self, allowed=allowed))
        try:
            yield self
        except BaseException as raised:
            self.fail(real_error(error := raised))
            raise
        finally:
            scope.reset(token)
            if trial and not trial.is_here():
                journal.write(trial, "call", [record.call, record.blocked, started_ns, time.time_ns()])
            elif trial:
                if record.span:
                    record.span.end(record.blocked, error, time.time_ns())
                if index is not None:
                    trial.on_call(index, record.call)

    def keep(self, result: Any, shown: Callable[[Any], Any] = lambda result: result) -> Any:
        """Record the result, or what is to be shown of it, and return it."""
        if self.trial and not self._record.settled:
            self._record.settled = True
            self._record.call["result"] = jsonable(shown(result))
            if not self._record.blocked:
                self._record.call["error"] = None
        return result

    def fail(self, error: str) -> None:
        if not self._record.settled:
            self._record.settled, self._record.call["error"] = True, error

    def note_block(self, reason: str) -> None:
        if not (self._record.blocked or self._record.settled):
            self._record.blocked, self._record.call["error"] = True, f"SideEffectBlocked: {reason}"

    def refuse(self, kind: str, name: str) -> None:
        """Block a tool that has side effects, and neither a stub nor leave."""
        block(f"{kind} {name}", tool=name, allow=name)

    def stub(self) -> tuple[Any, str]:
        """Return the stub and its key."""
        assert self._key, "the caller has looked at `stubbed`"
        return stubs.take(self._policy, self._key), self._key

    def _bound_stub(self, given: Mapping[str, Any], hidden: Mapping[str, Any]) -> Callable[[], Any]:
        stub, key = self.stub()
        if not callable(stub):
            return lambda: stub
        case = {} if "case" in {**self._defaults, **given} else stubs.case_for(stub, key)
        return functools.partial(stub, **stubs.arguments_for(stub, given, self._defaults, hidden), **case)

    def answer(self, given: Mapping[str, Any], hidden: Mapping[str, Any]) -> Any:
        """Return and record the stub's answer to these arguments. `hidden` is what a framework has added."""
        answer = self._bound_stub(given, hidden)()
        return self.keep(stubs.wait_for(answer) if inspect.isawaitable(answer) else answer)

    async def answer_async(self, given: Mapping[str, Any], hidden: Mapping[str, Any]) -> Any:
        """Do what `answer` does. A sync function gets a thread, as the frameworks give a sync tool."""
        import asyncio

        stub = self._bound_stub(given, hidden)
        on_thread = isinstance(stub, functools.partial) and not is_async(stub)
        answer = await asyncio.to_thread(stub) if on_thread else stub()
        return self.keep(await answer if inspect.isawaitable(answer) else answer)


def record_calls_in_children(trial: Trial) -> None:
    """Hear from child processes, and record the calls that this trial's have made. Call it within the trial."""
    guard.hear_from_children()
    while trial.calls_in_children:
        try:
            call, blocked, started_ns, ended_ns = trial.calls_in_children.pop(0)
        except IndexError:  # Another of the trial's threads took it.
            return
        if trial.agent_running:
            trial.enter(call)
        if span := trial.start_tool_span(call, started_ns):
            span.end(blocked, None, ended_ns)
