"""Pausing an experiment whose cap on cost cannot see what a model costs."""

from collections.abc import Iterable

from sqlalchemy import Connection

from evalfleet_core.analysis.usage import usages_in
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Pause
from evalfleet_core.model.results import Measurements
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.scheduling import lifecycle

_MAX_NAMED = 5


def pause_if_blind(conn: Connection, experiment: ExperimentRow, finished: Iterable[Measurements]) -> bool:
    """Pause, once for each model, if a limit on cost has missed a call in these results. Say whether it did."""
    has_cap, sums = experiment.max_cost_usd is not None, experiment.tally
    if not (sums.get("unpriced") and (has_cap or experiment.required_plan.get("budgets_cost"))):
        return False
    told = sums.get("paused_for", [])
    models = sorted(unseen_models(finished, has_cap, sums.get("cost_usd", 0)).difference(told))
    if not models or experiments.get(conn, experiment.id).paused is not None:
        return False
    sums["paused_for"] = told + models[:_MAX_NAMED]
    experiments.change(conn, experiment, tally=sums)
    lifecycle.pause(conn, experiment, *_pause_for(models[:_MAX_NAMED], has_cap))
    return True


def unseen_models(finished: Iterable[Measurements], with_scorers: bool, known_usd: float) -> set[str]:
    """Return the models whose cost was missed in these trials, and would go on being missed.

    A call that was cut off reports no tokens, and no price would help. So a model without tokens counts only where
    the agent ended well, and the experiment has seen no cost at all.
    """
    return {
        name
        for trial in finished
        for usage in (usages_in(trial) if with_scorers else [trial["usage"]])
        for name, own in usage.get("models", {}).items()
        if own["cost_usd"] is None and not own["known_cost_usd"]
        if own["input_tokens"] or own["output_tokens"] or (trial["outcome"] == "ok" and not known_usd)
    }


def _pause_for(models: list[str], has_cap: bool) -> Pause:
    limit = "--max-cost" if has_cap else "Budget(max_cost_usd=...)"
    entries = ", ".join(f'{to_json(name)}: {{"input": ..., "output": ...}}' for name in models)
    message = (
        f"The cost of {', '.join(models)} is unknown, so {limit} cannot limit it. Add prices={{{entries}}} to the "
        "eval, in US dollars for a million tokens, and run it again. Resuming leaves that cost unlimited."
    )
    return Pause(message, "unknown_price")
