"""The process that replays a trial. It has the command's terminal, so a debugger works, and it has no deadline."""

import asyncio
import bdb
import json
import os
import pdb
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, cast

from evalfleet import Eval
from evalfleet._boundary import origin
from evalfleet._boundary.replaying.exact import Exact, ReplayStopped
from evalfleet._eval import MAX_TIMEOUT_S
from evalfleet._runtime import guard
from evalfleet._runtime.trial import WaitListener
from evalfleet_core import recordings
from evalfleet_core.analysis.scores import counted
from evalfleet_core.analysis.usage import usages_in
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.ids import new_span_id
from evalfleet_core.base.values import jsonable, redact, to_json
from evalfleet_core.model.cases import case_body
from evalfleet_core.model.experiments import CONFIG_KEY, DIGEST_KEY, Experiment, PinnedScorer
from evalfleet_core.model.results import Result
from evalfleet_core.model.scale import Scale
from evalfleet_core.secrets.references import resolved_config, variables_in
from evalfleet_core.traces import pool
from evalfleet_workers.execution import printing
from evalfleet_workers.execution.calls import Called, Caller
from evalfleet_workers.execution.executor import Executor
from evalfleet_workers.execution.secrets import hide_environment_secrets
from evalfleet_workers.execution.steps import Interrupted
from evalfleet_workers.job import Finished, Job
from evalfleet_workers.project import variables
from evalfleet_workers.project.loading import split_target
from evalfleet_workers.project.pinning import Live, load_pinned
from evalfleet_workers.project.snapshot import project_root
from evalfleet_workers.replay import absent
from evalfleet_workers.replay.difference import difference_of
from evalfleet_workers.replay.documents import ANSWER_FILE, REQUEST_FILE, Answer, Request
from evalfleet_workers.runner_process.subprocesses import end_subprocesses_with_runner
from evalfleet_workers.tracing.sink import start_tracing

_UNWINDING_S = 1.0
_POLL_S = 0.05
_UNRECORDED = "has no reply, since the stored trial's messages were not kept"


class _Debugging(Caller):
    """A caller that opens the debugger at an exception, and takes no step after a replay has stopped."""

    def __init__(self, exact: Exact, opens_debugger: bool) -> None:
        super().__init__()
        self._exact, self._opens_debugger = exact, opens_debugger

    async def call(
        self, fns: Sequence[Callable[[], Any]], timeout_s: float, on_loop: bool, listener: WaitListener | None
    ) -> list[Called]:
        (called,) = await super().call(fns[:1], timeout_s, on_loop, listener)
        if isinstance(error := called.error, bdb.BdbQuit):
            raise Interrupted from error
        if error is not None and self._opens_debugger:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            print(redact("".join(traceback.format_exception_only(error))), end="", file=sys.stderr)
            if isinstance(error, ReplayStopped):
                _end_in_the_project(error.__traceback__)
            pdb.post_mortem(error.__traceback__)
        if self._exact.has_stopped():
            raise Interrupted from ReplayStopped()
        return [called]


def _end_in_the_project(trail: TracebackType | None) -> None:
    """Cut off the frames of the client library, so that the debugger opens where the agent made its request."""
    last = None
    while trail:
        if origin.is_users_frame(trail.tb_frame):
            last = trail
        trail = trail.tb_next
    if last:
        last.tb_next = None


def _load(request: Request) -> Eval:
    """Import the eval. Without `--live`, it needs none of the keys that its trial had."""
    experiment = request["experiment"]
    if target := request["target"]:
        file, name = split_target(target)
        file, root = file.absolute(), project_root(file)
        env_files = variables.env_files(file.resolve(), root)
    else:
        code = experiment["plan"] and experiment["plan"]["code"]
        assert code and request["checkout"]
        root = Path(request["checkout"])
        env_files = [root / own for own in code.get("env_files", ()) if (root / own).is_file()]
    if experiment["driver"] == "fleet":  # That is where a standing worker ran it.
        os.chdir(root)
    if not request["is_live"]:
        absent.stand_in_for_variables(request["trace"], env_files)
    if target:
        return Live(file, name).eval
    assert code
    return load_pinned(root, code)


def _as_it_runs_here(request: Request, ev: Eval) -> tuple[Experiment, str]:
    """Return the experiment with the eval's present scorers, and the case."""
    experiment, case = request["experiment"], request["case"]
    assert experiment["plan"]
    plan, config = experiment["plan"].copy(), experiment["config"]
    if not request["is_live"]:
        config = json.loads(absent.without_absent_secrets(to_json(config)))
        case = absent.without_absent_secrets(case) if plan.get("case_secrets") else case
    plan.pop("source", None)
    plan["case_secrets"] = sorted(variables_in(case).intersection(plan.get("case_secrets", ())))
    if request["target"]:
        plan["code"] = None
        own, pinned = jsonable(ev.config), resolved_config(config)
        settled = {*plan.get("set_keys", ()), CONFIG_KEY, DIGEST_KEY}
        settled |= {key for key, value in experiment["config"].items() if variables_in(to_json(value))}
        if edited := [key for key in own if key not in settled and pinned.get(key, own[key]) != own[key]]:
            print(
                f"The config is the experiment's, not the eval's present {', '.join(edited)}.",
                file=sys.stderr,
            )
        config = own | config
    versions = {scorer["digest"]: scorer["version"] for scorer in experiment["scorers"]}
    specs = [scorer.spec() for scorer in ev.scorers]
    scorers = [PinnedScorer(**spec, scorer_id="", version=versions.get(spec["digest"], 0)) for spec in specs]
    return {**experiment, "plan": plan, "config": config, "scorers": scorers}, case


def _job(request: Request, case: str, exact: Exact) -> Job:
    return {
        "experiment_id": request["experiment"]["experiment_id"],
        "case_id": request["stored"]["case_id"],
        "trial": request["stored"]["trial"],
        "trace_id": request["trace_id"],
        "worker_id": "replay",
        "attempt": 1,
        "case": case,
        "root_span_id": new_span_id(),
        "started_ns": time.time_ns(),
        "queue_span": None,
        "alone": True,
        "on_new_runner": True,
        "agent_run": None,
        "scorer_errors": {},
        "rescoring": None,
        "recorded": recordings.parts_in(request["trace"].get("pool", {})),
        "reusable": [],
        "exact": exact,
    }


async def _replay(request: Request, ev: Eval, run: guard.GuardedRun, exact: Exact) -> Answer:
    if ev.build:
        config = to_json(request["experiment"]["config"])
        ev = ev.configured(resolved_config(json.loads(absent.without_absent_secrets(config))))
    ev.timeout_s = ev.scorer_timeout_s = ev.environment_timeout_s = MAX_TIMEOUT_S
    ev.provider_patience_s = 0  # Someone is watching, and would rather see the provider's error than wait.
    experiment, case = _as_it_runs_here(request, ev)
    executor = Executor(ev, experiment, run, worker=None)
    executor.caller = _Debugging(exact, request["opens_debugger"])
    job = _job(request, case, exact)
    executing = asyncio.create_task(executor.execute(job, lambda *_: None))
    try:
        while not (executing.done() or exact.has_stopped()):
            await asyncio.wait([executing], timeout=_POLL_S)
    except asyncio.CancelledError:
        await _stop(executing, ev)
        raise
    # A framework may wait for ever on the task in which the request was stopped.
    await asyncio.wait([executing], timeout=_UNWINDING_S)
    answer = Answer()
    if miss := exact.miss():
        if job["recorded"] or not any(usage["llm_calls"] for usage in usages_in(request["stored"])):
            exchanges = recordings.exchanges_in(job["recorded"])
            answer["difference"] = difference_of(miss, exchanges, request["trace"])
        elif exact.has_stopped():
            answer["difference"] = {"asker": miss.asker, "request": 1, "reason": _UNRECORDED, "lines": []}
    if exact.has_stopped():
        await _stop(executing, ev)
        return answer
    finished = executing.result()
    spans, entries = pool.split(finished["spans"])
    in_order = sorted(map(json.loads, spans), key=lambda span: span["start_ns"])
    answer["trace"] = {"trace_id": job["trace_id"], "spans": in_order, "pool": entries}
    answer["result"] = _result(request, finished, experiment["scorers"])
    return answer


async def _stop(executing: asyncio.Task[Finished], ev: Eval) -> None:
    """Stop the trial, and let it tear its environment down."""
    executing.cancel()
    await asyncio.wait([executing], timeout=None if ev.environment else _UNWINDING_S)


def _result(request: Request, finished: Finished, scorers: Sequence[PinnedScorer]) -> Result:
    stored, measurements = cast(dict[str, Any], request["stored"]), finished["marks"]
    names = {
        key: stored[key] for key in ("case_id", "case_alias", "trial", "dataset_record_id") if key in stored
    }
    scales = {scorer["name"]: Scale.of(scorer) for scorer in scorers}
    scales |= {name: scales[owner] for name, owner in finished["score_owners"].items()}
    rest = {"attempts": 1, "trace_id": None, "worker_id": None}
    rest["counted"] = {name: counted(measurements, name, scale) for name, scale in scales.items()}  # type: ignore[assignment]
    evidence = json.loads(finished["evidence"])
    return cast(Result, {**names, **case_body(request["case"]), **measurements, **evidence, **rest})


def _main(folder: Path) -> None:
    request: Request = json.loads((folder / REQUEST_FILE).read_bytes())
    run = guard.switch_on()
    start_tracing()
    hide_environment_secrets()
    end_subprocesses_with_runner()
    try:
        with printing.routed():
            ev, runner = (
                _load(request),
                asyncio.Runner(),
            )  # It is not closed, since that waits for every task.
            answer = runner.run(_replay(request, ev, run, Exact(str(folder), request["is_live"])))
    except InputError as error:
        answer = {"error": redact(str(error))}
    except (Interrupted, KeyboardInterrupt):
        answer = {}
    (folder / ANSWER_FILE).write_text(to_json(answer))


if __name__ == "__main__":
    try:
        _main(Path(sys.argv.pop(1)))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # An orderly exit would wait for the agent's threads.
