"""One trial of an agent that is a program."""

from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Any

from evalfleet._agents.adapters import on_a_thread
from evalfleet._programs.program import CannotRun, Program
from evalfleet._programs.running import Run
from evalfleet._runtime.trial import Trial, current_trial
from evalfleet._tools.calls import Call
from evalfleet_core.base.values import jsonable, redact, to_json

_SHOWN_CHARS = 800
"""Of each stream. An error is stored up to 2,000 characters."""
_MAX_INPUT_BYTES = 1_000_000_000


class ProgramFailed(Exception):
    """The agent's program did not exit with 0."""


async def run_as_agent(program: Program, input: Any, folder: Path) -> dict[str, Any]:
    trial = current_trial()
    text = input if isinstance(input, str) else to_json(jsonable(input, _MAX_INPUT_BYTES))
    run = Run(program.with_files_beside(folder), folder, is_agent=True)
    if trial:
        run.on_replies = _ToolCalls(trial).record
    try:
        ended = await on_a_thread(lambda: run.finish(text, None))
    except CannotRun as error:
        if trial:
            trial.impose("lost", str(error))
        raise
    finally:
        run.kill()
    if code := ended.returncode:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        ends = [_end_of(stream) for stream in (ended.stdout, ended.stderr) if stream.strip()]
        raise ProgramFailed("\n".join([f"{Path(program.argv[0]).name} {how}.", *ends]))
    return {"answer": ended.stdout.rstrip("\r\n"), "exit_code": code, "stderr": ended.stderr}


def _end_of(stream: str) -> str:
    shown = redact(stream).strip()  # Before the cut, which could leave half of a secret.
    return shown if len(shown) <= _SHOWN_CHARS else f"…{shown[-_SHOWN_CHARS:]}"


class _ToolCalls:
    """The tools that a program's model asks for, as the trial's calls. Nothing else shows what the program runs."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._recorded = sum(1 for _ in trial.tool_requests)
        self._lock = Lock()

    def record(self) -> None:
        """Record those that are new. This raises `BudgetExceeded` at one too many."""
        with self._lock:
            for asked in islice(self._trial.tool_requests, self._recorded, None):
                self._recorded += 1
                given = asked.as_request()["args"]
                args = given if isinstance(given, dict) else {"input": given}
                with Call("framework", asked.name, args, asked.defaults).enter() as call:
                    call.keep(None)
