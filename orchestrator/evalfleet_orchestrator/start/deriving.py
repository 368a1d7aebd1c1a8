"""`evalfleet retry` and `evalfleet rescore`: a new experiment, made from one that has ended."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.model.experiments import Experiment, Gates, Plan
from evalfleet_core.secrets.config import stored_config
from evalfleet_core.secrets.known import hide_variables
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start.labels import relabel
from evalfleet_orchestrator.start.submission import Submission

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_SLOW_COPY_TRIALS = 20_000
_OF_THE_SOURCE = (
    "trials",
    "cases_digest",
    "selection",
    "dataset",
    "max_errors",
    "case_secrets",
    "reuse",
    "sweep_keys",
)
"""What a rescore's plan takes from its source's, and not from the eval that it is given."""


@dataclass(frozen=True)
class DeriveRequest:
    """The experiment to retry, or to rescore with the scorers of the eval that `target` names."""

    reference: str
    target: str | None = None
    max_errors: str | None = None
    as_stored: bool = False


def derive(
    registry: Registry, request: DeriveRequest, loaded: Submission | None, watcher: Watcher
) -> Submission | Experiment:
    """Return the retry, or the rescore by the loaded eval. A source with nothing to retry is returned itself."""
    source = registry.experiment(request.reference, summary=False)
    plan = plan_of(source)
    earlier = plan.get("source")
    calls_agent = not loaded and (not earlier or earlier["calls_agent"])
    submission = _rescore(source, plan, loaded) if loaded else _retry(source, plan, calls_agent, watcher)
    if submission is None:
        return source
    if not loaded and "gates" in plan:
        submission.plan["gates"] = _remaining(registry, source, plan["gates"])
    if (total := source["progress"]["total"]) >= _SLOW_COPY_TRIALS:
        watcher.notice(f"Copying {total:,} trials from {source['experiment_id']}.")
    submission.plan["source"] = {
        "experiment_id": source["experiment_id"],
        "command": "rescore" if loaded else "retry",
        "calls_agent": calls_agent,
        "as_stored": request.as_stored or bool(not loaded and earlier and earlier["as_stored"]),
    }
    if loaded:
        relabel(registry, submission, loaded, watcher)
    if request.max_errors is not None:
        submission.plan["max_errors"] = request.max_errors
    # The config and the subject describe the agent that gave the outputs, so they are always the source's.
    return replace(
        submission,
        config=config_of(registry, source, calls_agent=calls_agent),
        subject_kind=source["subject_kind"],
        subject_id=source["subject_id"],
        concurrency=source["concurrency"],
        dataset=None,
    )


def config_of(registry: Registry, source: Experiment, *, calls_agent: bool) -> dict[str, Any]:
    """Return the source's config for a new experiment. A secret that an earlier release stored is not stored again."""
    hide_variables(os.environ)
    try:
        return stored_config(registry.unmasked(source)["config"])
    except InputError:
        if calls_agent:
            raise
        return source["config"]


def _remaining(registry: Registry, source: Experiment, gates: Gates) -> Gates:
    """Return the source's gates, without stopping early or the runs of its anchor that have been deleted."""

    def remains(experiment_id: str) -> bool:
        try:
            return bool(registry.experiment(experiment_id, summary=False))
        except RegistryError as error:
            if error.status != 404:
                raise
            return False

    if (baseline := gates.get("baseline")) and not remains(baseline):
        raise InputError(
            f"The baseline of {source['experiment_id']} has been deleted, so a retry could not be judged. "
            "Run the eval again."
        )
    gates = cast(
        Gates, {key: value for key, value in gates.items() if key not in ("stop_early", "order_seed")}
    )
    return {**gates, "anchor": list(filter(remains, gates["anchor"]))} if "anchor" in gates else gates


def plan_of(source: Experiment) -> Plan:
    """Return the plan of an experiment that can be retried or rescored."""
    name = source["experiment_id"]
    if source["plan"] is None:
        raise InputError(
            f"{name} was run by an outside harness, so its code, cases and tool calls are not stored as a retry "
            "or a rescore needs them. Run it again with that harness."
        )
    if fresh := source["plan"].get("fresh"):
        raise InputError(f"{name} holds fresh trials of {fresh['of']}, which are only evidence.")
    if source["status"] == "running":
        raise InputError(
            f"{name} has not ended. Finish it with `evalfleet resume {name}`, "
            f"or end it with `evalfleet cancel {name}`."
        )
    if not source["sealed"]:
        raise InputError(f"{name} ended before its cases were stored. Start it again.")
    return source["plan"]


def _retry(source: Experiment, plan: Plan, calls_agent: bool, watcher: Watcher) -> Submission | None:
    name, tally = source["experiment_id"], source["tally"]
    agent_failed = any(outcome != "ok" for outcome in tally["outcomes"])
    is_whole = source["status"] == "completed" and source["progress"]["done"] == source["progress"]["total"]
    if is_whole and not (tally["scorer_errors"] or (calls_agent and agent_failed)):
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
    return Submission(source["name"], source["config"], plan.copy(), list(source["scorers"]))


def _rescore(source: Experiment, plan: Plan, loaded: Submission) -> Submission:
    _require_every_result(source, "Give them one with `evalfleet retry`, and rescore that experiment.")
    for name, arguments in loaded.arguments.items():
        if "env" in arguments:
            raise InputError(
                f"A rescore cannot run the scorer {name!r}: it takes env, and each trial's environment has been "
                "torn down. Leave it out of the eval that rescores, or run the eval again, with --reuse to pay less."
            )
    inherited = {key: value for key, value in plan.items() if key in _OF_THE_SOURCE}
    # Failed trials keep their outcome, which is no reason to stop scoring the rest.
    inherited |= {"early_abort": False, "recorded": plan.get("recorded", False)}
    return replace(loaded, plan=cast(Plan, {**loaded.plan, **inherited}))


def _require_every_result(source: Experiment, advice: str) -> None:
    done, total = source["progress"]["done"], source["progress"]["total"]
    if done < total:
        raise InputError(
            f"{source['experiment_id']} has no result for {total - done:,} of its {total:,} trials. {advice}"
        )
