"""`evalfleet replay`: fetching a stored trial, and running it again in a child process that has the terminal."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evalfleet._world.folders import HostFolder
from evalfleet_core import recordings
from evalfleet_core.base.errors import EvalfleetError, InputError, RegistryError
from evalfleet_core.base.ids import new_trace_id
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.values import to_json
from evalfleet_core.client.recordings import check_recordings, fetch_case
from evalfleet_core.client.snapshots import Snapshots
from evalfleet_core.model.experiments import Code, Experiment
from evalfleet_core.model.results import Result, Trace
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_workers.project import inspect_targets, variables
from evalfleet_workers.project.cache import Checkout
from evalfleet_workers.project.live.folder import WorkingFolder
from evalfleet_workers.replay.documents import ANSWER_FILE, REQUEST_FILE, Answer, Request
from evalfleet_workers.runners.child import describe_exit, guarded_python

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_TRIALS_PER_PAGE = 20


@dataclass(frozen=True)
class ReplayRequest:
    """The trial that `evalfleet replay` names, and its flags."""

    reference: str
    case_id: str
    trial: int
    target: str | None
    pinned: bool
    live: bool
    pdb: bool


class Replay(NamedTuple):
    """A trial's stored result, and how it went this time."""

    stored: Result
    answer: Answer


def replay(settings: Settings, asked: ReplayRequest, notice: Callable[[str], None]) -> Replay:
    """Run the trial again. The registry is only read, and is left before the trial starts."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalfleet-")))
        cwd = Path.cwd()
        with connect(settings, create=False) as registry:
            request = _fetch(registry, asked, notice)
            if asked.pinned:
                code = _code_of(request["experiment"])
                checkout = Checkout(Snapshots(registry), folder / "code", code, keep=False)
                stack.enter_context(closing(checkout)).link(variables.on_this_machine(code))
                request["checkout"] = str(checkout.root)
                if request["experiment"]["driver"] != "fleet":
                    (working := WorkingFolder(checkout)).share(cwd, time.time())
                    cwd = working.path
            else:
                request["target"] = asked.target or _in_working_tree(request["experiment"])
        stack.callback((trials := HostFolder()).clear)
        (folder / REQUEST_FILE).write_text(to_json(request))
        return Replay(request["stored"], _run(folder, trials, cwd))


def _fetch(registry: Registry, asked: ReplayRequest, notice: Callable[[str], None]) -> Request:
    experiment = registry.experiment(asked.reference, summary=False)
    experiment_id = experiment["experiment_id"]
    try:
        check_recordings(registry, experiment_id)
    except RegistryError as error:
        if not (error.code == "no_recordings" and experiment["plan"]):
            raise
        if not asked.live:
            raise InputError(f"{error} With --live, the trial runs on the provider's replies.") from None
        notice(str(error))
    source = experiment["plan"] and experiment["plan"].get("source")
    if asked.pinned and source and not source["calls_agent"]:
        notice(f"{experiment_id} is a rescore, so its snapshot may not have the agent that ran the trial.")
    results = registry.results(experiment_id, case_id=asked.case_id, page_size=_TRIALS_PER_PAGE)
    if (stored := next((result for result in results if result["trial"] == asked.trial), None)) is None:
        raise InputError(f"Case {asked.case_id!r} has no result for trial {asked.trial} in {experiment_id}.")
    trace: Trace = {"trace_id": "", "spans": []}
    try:
        trace = registry.pooled_trace(experiment_id, stored["case_id"], asked.trial)
    except RegistryError as error:
        if not (asked.live and error.code == "trace_pruned"):
            raise
    if stored["usage"]["llm_calls"] and trace["spans"] and not recordings.parts_in(trace.get("pool", {})):
        notice("This trial has no recording of its model calls.")
    return {
        "experiment": experiment,
        "stored": stored,
        "case": fetch_case(registry, experiment_id, stored["case_id"]),
        "trace": trace,
        "trace_id": new_trace_id(),
        "target": None,
        "checkout": None,
        "is_live": asked.live,
        "opens_debugger": asked.pdb,
    }


def _code_of(experiment: Experiment) -> Code:
    if not (code := experiment["plan"] and experiment["plan"]["code"]):
        raise InputError(
            f"{experiment['experiment_id']} was started by Eval.run(), so its code is not stored. "
            "Name the file that declares its Eval with --file FILE."
        )
    return code


def _in_working_tree(experiment: Experiment) -> str:
    """Find the eval's file from here: in this folder or one above it, or else as the only one below it."""
    code, here = _code_of(experiment), Path.cwd()
    if inspect_targets.is_installed(code["eval_name"]):
        return code["eval_name"]
    found = [file for up in (here, *here.parents) if (file := up / code["eval_file"]).is_file()][:1]
    for depth in (1, 2, 3):
        folders = (folder for folder in here.glob("[!.]*/" * depth)) if not found else ()
        found = found or [file for folder in folders if (file := folder / code["eval_file"]).is_file()]
    if len(found) != 1:
        what = (
            f"There are several {code['eval_file']} below" if found else f"There is no {code['eval_file']} in"
        )
        raise InputError(
            f"{what} this folder. Name the eval with --file FILE, or run the experiment's own code with --pinned."
        )
    return f"{found[0]}:{code['eval_name']}"


def _run(folder: Path, trials: HostFolder, cwd: Path) -> Answer:
    command, environment = guarded_python(trials, "evalfleet_workers.replay.foreground", str(folder))
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=sys.stdout) as child:
        # The terminal sends Ctrl-C to the child as well, where a debugger may take it.
        before = (
            signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.signal(signal.SIGTERM, lambda *_: child.kill()),
        )
        code = child.wait()
        signal.signal(signal.SIGINT, before[0])
        signal.signal(signal.SIGTERM, before[1])
    if not (folder / ANSWER_FILE).exists():
        raise EvalfleetError(f"The process that was running the trial {describe_exit(code)}.")
    answer: Answer = json.loads((folder / ANSWER_FILE).read_bytes())
    if "error" in answer:
        raise InputError(answer["error"])
    if not answer:
        raise KeyboardInterrupt
    return answer
