"""`evalfleet retry` and `evalfleet rescore`: a new experiment, made from one that has ended."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.model.experiments import Experiment, Plan
from evalfleet_orchestrator import runs
from evalfleet_orchestrator.drive.watcher import Watcher
from evalfleet_orchestrator.start.loader import loading
from evalfleet_orchestrator.start.submission import Submission, on_the_fleet, submit

_SLOW_COPY_TRIALS = 20_000
_OF_THE_SOURCE = ("trials", "cases_digest", "selection", "dataset", "max_errors")
"""What a rescore's plan takes from its source's, and not from the eval that it is given."""


@dataclass(frozen=True)
class DeriveRequest:
    reference: str
    target: str | None = None
    """The eval whose scorers rescore the source. None for a retry."""
    concurrency: int | None = None
    max_errors: str | None = None
    max_cost_usd: float | None = None
    as_stored: bool = False
    detach: bool = False


@contextmanager
def derive(settings: Settings, request: DeriveRequest, watcher: Watcher) -> runs.Driven:
    """Start the experiment, and drive it unless detached. A source with nothing to retry is given as it is."""
    (runs.check_detachable if request.detach else runs.check_fleet)(settings)
    with ExitStack() as connected:
        with ExitStack() as driving:
            loader = (
                driving.enter_context(loading(request.target, None)) if request.target is not None else None
            )
            with importing():
                from evalfleet_orchestrator.drive.connection import connect
                from evalfleet_orchestrator.drive.drivers import open_driver

            registry = connected.enter_context(connect(settings, create=False))
            experiment = registry.experiment(request.reference)
            plan = _plan_of(experiment)
            if loader:
                submission: Submission | None = _rescore(experiment, plan, loader.result(), request)
            else:
                submission = _retry(experiment, plan, request, watcher)
            if submission:
                if (total := experiment["progress"]["total"]) >= _SLOW_COPY_TRIALS:
                    watcher.notice(f"Copying {total:,} trials from {experiment['experiment_id']}.")
                concurrency = request.concurrency or experiment["concurrency"]
                opening = open_driver(settings, registry, concurrency, watcher)
                driver = None if request.detach else driving.enter_context(opening)
                identity = driver.identity if driver else on_the_fleet(concurrency)
                folder = loader.folder if loader else Path()
                experiment = submit(registry, submission, folder, runs.capped(identity, request.max_cost_usd))
                if driver:
                    runs.drive_to_end(registry, experiment, driver, watcher)
                else:
                    watcher.started(experiment)
        yield registry, registry.experiment(experiment["experiment_id"])


def _plan_of(source: Experiment) -> Plan:
    name = source["experiment_id"]
    if source["plan"] is None:
        raise InputError(
            f"{name} was run by an outside client, so its code, cases and tool calls are not stored as a retry "
            "or a rescore needs them. Run it again with that client."
        )
    if source["status"] == "running":
        raise InputError(
            f"{name} has not ended. Finish it with `evalfleet resume {name}`, "
            f"or end it with `evalfleet cancel {name}`."
        )
    if not source["sealed"]:
        raise InputError(f"{name} ended before its cases were stored. Start it again.")
    return source["plan"]


def _retry(source: Experiment, plan: Plan, request: DeriveRequest, watcher: Watcher) -> Submission | None:
    name, tally = source["experiment_id"], source["tally"]
    calls_agent = "source" not in plan or plan["source"]["calls_agent"]
    agent_failed = any(outcome != "ok" for outcome in tally["outcomes"])
    if source["status"] == "completed" and not (tally["scorer_errors"] or (calls_agent and agent_failed)):
        why = "is a rescore, which calls no agent, and no scorer failed" if agent_failed else "has no errors"
        watcher.notice(f"Nothing to retry: {name} {why}.")
        return None
    if plan["code"] is None:
        raise InputError(
            f"{name} was started by Eval.run(), so its code is not stored. Run the eval again, "
            f"or score its outputs again with `evalfleet rescore {name} FILE`."
        )
    if not calls_agent:
        _require_every_result(source, "It is a rescore, which calls no agent, so rescore its source again.")
    as_stored = request.as_stored or ("source" in plan and plan["source"]["as_stored"])
    submission: Submission = {
        "name": source["name"],
        "config": source["config"],
        "plan": plan,
        "scorers": list(source["scorers"]),
        "subject_kind": None,
        "subject_id": None,
        "case_count": 0,
        "dataset": None,
    }
    return _derived(submission, source, "retry", request, calls_agent=calls_agent, as_stored=as_stored)


def _rescore(source: Experiment, plan: Plan, loaded: Submission, request: DeriveRequest) -> Submission:
    _require_every_result(source, "Give them one with `evalfleet retry`, and rescore that experiment.")
    inherited = {key: value for key, value in plan.items() if key in _OF_THE_SOURCE}
    # Failed trials keep their outcome, which is no reason to stop scoring the rest.
    loaded["plan"] = cast(Plan, {**loaded["plan"], **inherited, "early_abort": False})
    return _derived(loaded, source, "rescore", request, calls_agent=False, as_stored=request.as_stored)


def _derived(
    submission: Submission,
    source: Experiment,
    command: Literal["retry", "rescore"],
    request: DeriveRequest,
    *,
    calls_agent: bool,
    as_stored: bool,
) -> Submission:
    """The config and the subject describe the agent that gave the outputs, so they are always the source's."""
    plan = submission["plan"].copy()
    plan["source"] = {
        "experiment_id": source["experiment_id"],
        "command": command,
        "calls_agent": calls_agent,
        "as_stored": as_stored,
    }
    if request.max_errors is not None:
        plan["max_errors"] = request.max_errors
    return {
        **submission,
        "plan": plan,
        "config": source["config"],
        "subject_kind": cast(Any, source["subject_kind"]),
        "subject_id": source["subject_id"],
        "dataset": None,
    }


def _require_every_result(source: Experiment, advice: str) -> None:
    done, total = source["progress"]["done"], source["progress"]["total"]
    if done < total:
        raise InputError(
            f"{source['experiment_id']} has no result for {total - done:,} of its {total:,} trials. {advice}"
        )
