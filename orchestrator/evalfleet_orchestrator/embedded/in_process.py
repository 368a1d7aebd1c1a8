"""`Eval.run()` and `Eval.arun()`: the fleet's dispatch, execution, commit and finalizer, in the caller's process."""

import asyncio
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from evalfleet import Eval, Report
from evalfleet._client.report import Results
from evalfleet._declare.run_options import RunOptions
from evalfleet._programs.commands import check_program
from evalfleet._runtime import guard
from evalfleet._tools.check import policy_of
from evalfleet_core.base.errors import ExperimentFailed, InputError, RegistryError
from evalfleet_core.base.settings import Settings
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.experiments import CONFIG_KEY, DIGEST_KEY, Experiment, ScorerSpec, Takeover
from evalfleet_core.model.results import Result
from evalfleet_core.model.working import DEFAULT_SLOTS
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.embedded.local_fleet import LocalFleet
from evalfleet_orchestrator.start import upgrading
from evalfleet_orchestrator.start.deriving import config_of
from evalfleet_orchestrator.start.launch import Work, launch, new_run
from evalfleet_orchestrator.start.submission import Submission, prepare
from evalfleet_workers.execution import printing
from evalfleet_workers.execution.executor import Executor
from evalfleet_workers.execution.secrets import hide_environment_secrets
from evalfleet_workers.execution.steps import Interrupted
from evalfleet_workers.forwarding import forwarding
from evalfleet_workers.leasing.leases import Leaseholder
from evalfleet_workers.leasing.permits import Permits
from evalfleet_workers.project import variables

_CHANGES: dict[str, Callable[[Any], object]] = {
    "name": lambda pinned: pinned["name"],
    "cases": lambda pinned: pinned["plan"]["cases_digest"],
    "trials": lambda pinned: pinned["plan"]["trials"],
    "config": lambda pinned: pinned["config"] | {CONFIG_KEY: None, DIGEST_KEY: None},
    "context manifest": lambda pinned: pinned["config"].get(DIGEST_KEY),
}


class _Telling(Watcher):
    """A watcher for what a caller must hear: that another experiment takes the place of the one it named."""

    def notice(self, text: str) -> None:
        print(text, file=sys.stderr)


def run(ev: Eval, options: RunOptions) -> Report:
    with _as_raised():
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return _run_beside_a_loop(ev, options)
        return asyncio.run(_run(ev, options))


async def arun(ev: Eval, options: RunOptions) -> Report:
    with _as_raised():
        return await _run(ev, options)


@contextmanager
def _as_raised() -> Iterator[None]:
    """Raise an agent's KeyboardInterrupt as it was, now that it has crossed the event loop."""
    try:
        yield
    except Interrupted as interrupted:
        raise interrupted.__cause__ or interrupted from None


def _run_beside_a_loop(ev: Eval, options: RunOptions) -> Report:
    """Run on a thread of our own, since the caller's already runs a loop, as a notebook's does."""
    interrupted = threading.Event()

    async def until_interrupted() -> Report:
        task = asyncio.create_task(_run(ev, options))
        while not (task.done() or interrupted.is_set()):
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, until_interrupted()).result()
        finally:
            interrupted.set()


async def _run(ev: Eval, options: RunOptions) -> Report:
    if guard.inherited:
        raise InputError(
            'Eval.run() was called inside another eval. Put the call under `if __name__ == "__main__":`.'
        )
    settings = Settings.from_env()
    with ExitStack() as stack:
        guarded = guard.switch_on()
        executor: Executor | None = None
        stack.callback(lambda: executor.caller.close(guarded.release) if executor else guarded.release())
        guarded.follow(policy_of(ev.stubs, ev.allow, reading=True))
        hide_environment_secrets()
        variables.hide_those_of(ev.folder)
        check_program(ev.task)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalfleet-")))
        if options.resume is None:
            ev = ev.configured(options.overrides)
            for notice in ev.notices:
                _Telling().notice(notice)
            loaded = prepare(ev, folder, options.selection, options.overrides)
            registry = stack.enter_context(connect(settings, create=True))
            work = await asyncio.to_thread(_new_run, registry, loaded, options)
            slots = options.concurrency or DEFAULT_SLOTS
        else:
            registry = stack.enter_context(connect(settings, create=False))
            earlier, loaded = _resumable(registry, options.resume, ev, folder, options)
            if earlier["status"] != "running":
                return _report(settings, registry.experiment(earlier["experiment_id"]))
            work, slots = Work(earlier), options.concurrency or earlier["concurrency"] or DEFAULT_SLOTS
            if _digests(earlier["scorers"]) != _digests(loaded.scorers):
                work = await asyncio.to_thread(upgrading.continuation, registry, earlier, loaded, _Telling())
        leases = Leaseholder(registry, slots, standing=False)
        stack.enter_context(forwarding(leases))
        stack.callback(leases.close)
        leases.start()
        guarded.permits = permits = stack.enter_context(closing(Permits(registry)))
        me = Takeover(
            driver="caller", driver_id=leases.id, concurrency=options.concurrency, dead_driver_id=None
        )
        launched = await asyncio.to_thread(launch, registry, work, me, Watcher())
        stack.enter_context(printing.routed())
        with _pausing(registry, launched):
            for experiment in launched:
                if executor:
                    executor.caller.close(lambda: None)
                guarded.ask_about_provider = partial(permits.ask_about_provider, experiment["experiment_id"])
                executor, leases.accepting = (
                    Executor(ev, registry.unmasked(experiment), guarded, worker=None),
                    True,
                )
                try:
                    await LocalFleet(registry, leases, executor, slots).drive(experiment["experiment_id"])
                finally:
                    if executor.eval.close:
                        await executor.eval.close()
        return _report(settings, registry.experiment(launched[-1]["experiment_id"]))


def _new_run(registry: Registry, loaded: Submission, options: RunOptions) -> Work:
    with _as_bad_input():
        return new_run(registry, loaded, options.gates, Watcher())


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """Raise the registry's refusal of an experiment's name as the caller's mistake that it is."""
    try:
        yield
    except RegistryError as error:
        raise InputError(str(error)) if error.status in (404, 422) else error from None


@contextmanager
def _pausing(registry: Registry, launched: Sequence[Experiment]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for experiment in launched:
            with suppress(RegistryError):
                registry.pause(experiment["experiment_id"], "Eval.run() was interrupted.")
        (error.__cause__ or error).add_note(
            f"Go on from here with run(resume={launched[-1]['experiment_id']!r})."
        )
        raise


def _resumable(
    registry: Registry, reference: str, ev: Eval, folder: Path, options: RunOptions
) -> tuple[Experiment, Submission]:
    """Return the experiment, unless the eval has changed. It keeps its gates, and any choices that are not given."""
    with _as_bad_input():
        experiment = upgrading.latest(registry, registry.experiment(reference, summary=False), _Telling())
    experiment_id = experiment["experiment_id"]
    if experiment["driver"] != "caller":
        raise InputError(
            f"{experiment_id} was not started by Eval.run(). Use `evalfleet resume {experiment_id}`."
        )
    plan = experiment["plan"]
    assert plan is not None
    experiment["config"] = config_of(registry, experiment, calls_agent=True)
    overrides = {key: experiment["config"][key] for key in plan.get("set_keys", ())} | options.overrides
    submission = prepare(
        ev.configured(overrides), folder, options.selection or plan.get("selection", {}), overrides
    )
    if (pinned := plan.get("dataset")) and submission.dataset in (pinned["dataset_id"], pinned["name"]):
        # The records stay as they were pinned, whatever has become of the dataset.
        submission.plan["cases_digest"] = plan["cases_digest"]
    elif upgrading.has_the_cases(registry, experiment, submission):
        submission.plan["cases_digest"] = plan["cases_digest"]
    changed = [what for what, read in _CHANGES.items() if read(experiment) != read(vars(submission))]
    if upgrading.edited(experiment["scorers"], submission):
        changed.append("scorer versions")
    if changed:
        raise InputError(
            f"Cannot resume {experiment_id}: the eval's {' and '.join(changed)} changed since it started. "
            "Undo that, or start a new experiment."
        )
    return experiment, submission


def _digests(scorers: Sequence[ScorerSpec]) -> dict[str, str]:
    return {scorer["name"]: scorer["digest"] for scorer in scorers}


def _report(settings: Settings, experiment: Experiment) -> Report:
    experiment_id = experiment["experiment_id"]
    if experiment["failure"]:
        raise ExperimentFailed(f"{experiment_id} failed. {experiment['failure']['reason']}", experiment_id)
    if experiment["status"] != "completed" or experiment["summary"] is None:
        advice = f"Go on with run(resume={experiment_id!r})."
        raise ExperimentFailed(f"{experiment_id} is paused. {experiment['paused']} {advice}", experiment_id)
    results = Results(partial(_read_results, settings, experiment_id), experiment["progress"]["done"])
    return Report(experiment_id, experiment["summary"], results, experiment)


def _read_results(settings: Settings, experiment_id: str) -> Iterator[Result]:
    with connect(settings, create=False) as registry:
        yield from registry.results(experiment_id)
