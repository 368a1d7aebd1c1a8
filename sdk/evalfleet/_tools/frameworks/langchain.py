"""The adapter for LangChain's tools, which LangGraph runs too.

A stub takes the place of `_run` or `_arun`, so validation, callbacks and error handling stay as they are.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._tools.calls import Call
from evalfleet._tools.defaults import schema_defaults
from evalfleet._tools.known import FrameworkTool, recognise
from evalfleet._tools.requested import recording_loops
from evalfleet._tools.signatures import Args, Kwargs, Parameters

_running: ContextVar[tuple[Any, Any] | None] = ContextVar("evalfleet.langchain", default=None)
"""The tool that is about to do its work, and its input."""
_wrapped: set[tuple[type, str]] = set()
_lock = threading.Lock()


def install() -> None:
    base = sys.modules["langchain_core.tools.base"].BaseTool
    patches.wrap(base, "run", _run)
    patches.wrap(base, "arun", _arun)
    patches.on_removal(_wrapped.clear)
    recognise(base, lambda tool: FrameworkTool(tool.name, _functions(tool)))
    recording_loops.update(("langchain.agents.", "langgraph.prebuilt."))


def _functions(tool: Any) -> tuple[Any, ...]:
    return tuple(filter(callable, (getattr(tool, "func", None), getattr(tool, "coroutine", None))))


def _run(run: Callable[..., Any], tool: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    token = _running.set(_prepared(tool, tool_input))
    try:
        return run(tool, tool_input, *args, **kwargs)
    finally:
        _running.reset(token)


async def _arun(arun: Callable[..., Any], tool: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    token = _running.set(_prepared(tool, tool_input))
    try:
        return await arun(tool, tool_input, *args, **kwargs)
    finally:
        _running.reset(token)


def _prepared(tool: Any, tool_input: Any) -> tuple[Any, Any] | None:
    """Wrap the methods that do this kind of tool's work, if that is not yet done."""
    if not guard.is_on():
        return None
    for name, around in (("_run", _work), ("_arun", _work_async)):
        kind = next(kind for kind in type(tool).__mro__ if name in vars(kind))
        # The base class's `_arun` only calls `_run`, and LangChain looks at whether it is overridden.
        if kind.__module__ != "langchain_core.tools.base" and (kind, name) not in _wrapped:
            with _lock:
                if (kind, name) not in _wrapped:
                    patches.wrap(kind, name, around)
                    _wrapped.add((kind, name))
    return tool, tool_input


def _work(work: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (started := _start(tool, args, kwargs)):
        return work(tool, *args, **kwargs)
    call, given = started
    with call.enter():
        if call.stubbed:
            return _with_artifact(tool, call.answer(given, kwargs))
        return call.keep(work(tool, *args, **kwargs), lambda result: _content(tool, result))


async def _work_async(work: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (started := _start(tool, args, kwargs)):
        return await work(tool, *args, **kwargs)
    call, given = started
    with call.enter():
        if call.stubbed:
            return _with_artifact(tool, await call.answer_async(given, kwargs))
        return call.keep(await work(tool, *args, **kwargs), lambda result: _content(tool, result))


def _start(tool: Any, args: Args, kwargs: Kwargs) -> tuple[Call, Kwargs] | None:
    """Return the call and its validated arguments, unless an outer method of the same tool has taken it."""
    running = _running.get()
    if running is None or running[0] is not tool:
        return None
    _running.set(None)  # LangChain runs this method in a copy of the context.
    functions = _functions(tool) or (tool._run,)
    parameters = Parameters(functions[0])
    added = {"run_manager", "callbacks", *parameters.hidden, *_injected(tool, kwargs)}
    if "config" not in parameters.signature.parameters:
        added.add("config")
    names = [name for name in parameters.signature.parameters if name not in added]
    given = dict(zip([*names, "input"], args, strict=False)) | {
        k: v for k, v in kwargs.items() if k not in added
    }
    # A tool with no schema is offered as taking `__arg1`.
    is_by_name = isinstance(running[1], Mapping) and "__arg1" not in running[1]
    passed = {k: v for k, v in running[1].items() if k not in added} if is_by_name else given
    defaults = {
        k: v for k, v in (schema_defaults(tool.args_schema) | parameters.defaults).items() if k not in added
    }
    return Call("framework", tool.name, passed, defaults, functions=functions), given


def _injected(tool: Any, kwargs: Kwargs) -> set[str]:
    """Return the arguments that the model does not see, such as a graph's state."""
    keep = getattr(tool, "_filter_injected_args", dict)
    return kwargs.keys() - keep(kwargs).keys()


def _has_artifact(tool: Any, result: Any) -> bool:
    return tool.response_format == "content_and_artifact" and isinstance(result, tuple) and len(result) == 2


def _content(tool: Any, result: Any) -> Any:
    return result[0] if _has_artifact(tool, result) else result


def _with_artifact(tool: Any, answer: Any) -> Any:
    lacks_one = tool.response_format == "content_and_artifact" and not _has_artifact(tool, answer)
    return (answer, None) if lacks_one else answer
