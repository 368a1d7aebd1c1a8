"""The agent's part of a trial: judging how it ended, and putting that in a form that can be stored."""

import base64
import copy
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalfleet._runtime.trial import Trial
from evalfleet_core.base.values import clip, real_error, redact, storable, user_traceback
from evalfleet_core.model.results import ToolCall, ToolRequest
from evalfleet_core.model.scalars import Outcome
from evalfleet_core.traces.model_calls import no_usage
from evalfleet_workers.execution.calls import Called
from evalfleet_workers.job import MAX_VALUE_BYTES, AgentRun
from evalfleet_workers.project.left_out import left_out_hint, sought_in_vain

_MAX_TRUNCATED_CALLS = 10_000


class Originals(NamedTuple):
    """What scorers see: the agent's own values, whole."""

    output: Any
    tool_calls: list[ToolCall]
    tool_requests: list[ToolRequest]
    error: str | None


def failed_run(outcome: Outcome, error: str, duration_s: float, tool_calls: Sequence[ToolCall]) -> AgentRun:
    run = _run(None, tool_calls, duration_s)
    run["outcome"], run["error"] = outcome, error
    return run


def agent_run_of(
    trial: Trial,
    called: Called,
    duration_s: float,
    timeout_s: float,
    left_out: Sequence[str],
    asked_for: set[str],
) -> tuple[AgentRun, Originals, bool]:
    """Return the run, its originals, and whether the run holds them exactly. `asked_for` is as the meter has it."""
    trial.agent_running, trial.ended = False, True
    # A thread that was left behind may yet finish a call.
    calls = [call.copy() for call in trial.tool_calls]
    run, error = _run(called.value, calls, duration_s), None
    if called.error is not None:
        run["outcome"], run["traceback"] = "error", user_traceback(called.error)
        error = f"{real_error(called.error)} {left_out_hint(called.error, left_out)}".rstrip()
    if called.timed_out:
        run["outcome"], error = "timeout", overdue("The agent", timeout_s)
        run["traceback"] = called.stack
    if error is None and (error := sought_in_vain(trial)):
        run["outcome"] = "error"
    if trial.imposed:
        run["outcome"], error = trial.imposed
    run["error"] = error and redact(error)
    if run["error"] != error:
        run.setdefault("converted", []).append("error")
    if trial.blocks:
        run["blocks"] = list(trial.blocks)
    if trial.stubs:
        run["uncalled_stubs"] = sorted(trial.stubs.keys() - trial.stubs_called)
    requests, recorded = [], {call["name"] for call in calls}
    # The first test spares most trials reading their replies again.
    if asked_for - recorded and {asked.name for asked in trial.tool_requests} - recorded:
        requests = [asked.as_request() for asked in trial.tool_requests]
        run["tool_requests"] = _stored_requests(requests)
        if run["tool_requests"] != requests:
            run.setdefault("converted", []).append("tool_requests")
    return run, Originals(called.value, calls, requests, error), not ("converted" in run or run["truncated"])


def overdue(who: str, timeout_s: float) -> str:
    return f"{who} did not finish within {timeout_s:g} s."


def with_originals(run: AgentRun, originals: Originals) -> AgentRun | None:
    """Return the run with its originals in it, for another runner, or None if they cannot be pickled."""
    try:
        pickled = pickle.dumps(tuple(originals))
        pickle.loads(pickled)
    except Exception:
        return None
    return {**run, "originals": base64.b64encode(pickled).decode()}


def originals_of(run: AgentRun) -> Originals:
    if run["originals"] is None:
        # Copies, since a scorer may change what it is given.
        stored = run["output"], run["tool_calls"], run.get("tool_requests", []), run["error"]
        return Originals(*copy.deepcopy(stored))
    return Originals(*pickle.loads(base64.b64decode(run["originals"])))


def stored_call(call: ToolCall, limit_bytes: int) -> ToolCall:
    """Cut a call down field by field, so that it keeps its shape."""
    args = storable(call["args"], limit_bytes // 2).value
    result = storable(call["result"], limit_bytes // 2).value
    rest: ToolCall = storable({**call, "args": {}, "result": None}, sys.maxsize).value
    return {**rest, "args": args if isinstance(args, dict) else {"…": args}, "result": result}


def _stored_requests(requests: list[ToolRequest]) -> list[ToolRequest]:
    whole = storable(requests, MAX_VALUE_BYTES)
    if not whole.truncated:
        return list(whole.value)
    share = MAX_VALUE_BYTES // len(requests)
    return [
        {"name": clip(each["name"], 200), "args": storable(each["args"], share).value} for each in requests
    ]


def _run(output: Any, tool_calls: Sequence[ToolCall], duration_s: float) -> AgentRun:
    stored = {
        "output": storable(output, MAX_VALUE_BYTES),
        "tool_calls": storable(list(tool_calls), MAX_VALUE_BYTES),
    }
    calls = stored["tool_calls"].value
    if stored["tool_calls"].truncated:
        kept = tool_calls[:_MAX_TRUNCATED_CALLS]
        calls = [stored_call(call, MAX_VALUE_BYTES // len(kept)) for call in kept]
    run: AgentRun = {
        "outcome": "ok",
        "error": None,
        "traceback": None,
        "output": stored["output"].value,
        "tool_calls": calls,
        "truncated": [name for name, value in stored.items() if value.truncated],
        "duration_s": round(duration_s, 6),
        "usage": {**no_usage(), "tool_calls": len(tool_calls)},
        "printed": "",
        "dropped_spans": 0,
        "originals": None,
    }
    if converted := [name for name, value in stored.items() if not (value.exact or value.truncated)]:
        run["converted"] = converted
    return run
