"""The adapter for the OpenAI Agents SDK. It leans on the function through which the SDK runs every function tool."""

import copy
import inspect
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evalfleet._runtime import guard
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet._tools.calls import Call
from evalfleet._tools.defaults import schema_defaults
from evalfleet._tools.known import FrameworkTool, recognise
from evalfleet._tools.requested import recording_loops
from evalfleet._tools.signatures import Parameters
from evalfleet_core.base.values import jsonable, real_error

_INVOKE = "_invoke_function_tool_with_metadata"
_HANDLE_FAILURE = "maybe_invoke_function_tool_failure_error_function"


def install() -> None:
    tool = sys.modules["agents.tool"]
    for module in (tool, sys.modules["agents.run_internal.tool_execution"]):
        patches.wrap(module, _INVOKE if hasattr(tool, _INVOKE) else "invoke_function_tool", _invoke)
    patches.wrap(tool, _HANDLE_FAILURE, _handle_failure)
    recognise(tool.FunctionTool, lambda each: FrameworkTool(each.name, _functions(each)))
    recording_loops.update(("agents.models.", "agents.extensions.models."))
    patches.replace(tool.CustomTool, "on_invoke_tool", property(_custom_invoker, _set_custom_invoker))
    recognise(tool.CustomTool, lambda each: FrameworkTool(each.name))


def _functions(tool: Any) -> tuple[Any, ...]:
    return (fn,) if inspect.isroutine(fn := getattr(tool, "__wrapped__", None)) else ()


async def _invoke(invoke: Callable[..., Any], *, function_tool: Any, arguments: str, **others: Any) -> Any:
    if not guard.is_on():
        return await invoke(function_tool=function_tool, arguments=arguments, **others)
    tool, given = function_tool, _parsed(arguments)
    keys = [tool.name, getattr(tool, "qualified_name", tool.name)]
    defaults = schema_defaults(tool.params_json_schema)
    for fn in _functions(tool):  # A strict schema leaves them out.
        defaults |= Parameters(fn).defaults

    async def answer(context: Any, _: str) -> Any:
        try:
            value = await call.answer_async(*_validated(tool, context, arguments, given))
        except Exception as error:
            handle = getattr(sys.modules["agents.tool"], _HANDLE_FAILURE)
            if (message := await handle(function_tool=tool, context=context, error=error)) is None:
                raise
            return message
        is_mcp = getattr(getattr(tool, "_tool_origin", None), "type", None) == "mcp"
        return json.dumps(jsonable(value)) if is_mcp and not isinstance(value, str) else value

    with Call("framework", tool.name, given, defaults, keys, _functions(tool)).enter() as call:
        if call.stubbed:
            function_tool = copy.copy(tool)
            function_tool.on_invoke_tool = answer
        result = await invoke(function_tool=function_tool, arguments=arguments, **others)
        return call.keep(result, lambda result: getattr(result, "output", result))


def _parsed(arguments: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(arguments or "{}"), dict):
            return given
    return {"input": arguments}


def _validated(
    tool: Any, context: Any, arguments: str, given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments as the tool's function would get them, and its context by the name that it has there."""
    prepare = getattr(tool.on_invoke_tool, "prepare_arguments", None)
    if not (prepare and _functions(tool) and (prepared := prepare(arguments, tool.name))):
        return given, {}
    parameters = Parameters(*_functions(tool))
    named = parameters.named((*[context] * len(parameters.hidden), *prepared.args), prepared.kwargs)
    return parameters.visible(named), named


def _handle_failure(handle: Callable[..., Any], *, error: BaseException, **others: Any) -> Any:
    """Record a tool's error, which the SDK is about to turn into a message for the model."""
    if call := scope.get().call:
        call.fail(real_error(error))
    return handle(error=error, **others)


def _custom_invoker(tool: Any) -> Any:
    original = vars(tool)["on_invoke_tool"]

    async def invoke(context: Any, text: str) -> Any:
        with Call("framework", tool.name, {"input": text}, {}, functions=[original]).enter() as call:
            result = call.answer_async({"input": text}, {}) if call.stubbed else original(context, text)
            return call.keep(await result if inspect.isawaitable(result) else result)

    is_running_it = sys._getframe(1).f_globals.get("__name__", "").startswith("agents.run_internal.")
    return invoke if is_running_it and guard.is_on() else original


def _set_custom_invoker(tool: Any, value: Any) -> None:
    vars(tool)["on_invoke_tool"] = value
