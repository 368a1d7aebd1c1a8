"""What a suite cost in all, with the fresh trials and the rescores that it ran beside its experiments."""

from collections.abc import Sequence
from typing import NamedTuple

from evalfleet_core.base.figures import cost
from evalfleet_core.fresh.model import Confirmation, Explanation
from evalfleet_core.gates.thresholds import metered_costs, total_cost_usd
from evalfleet_core.model.experiments import Experiment, PublicExperiment
from evalfleet_core.suites.model import Suite


class FreshTrials(NamedTuple):
    """The trials that were run to confirm or to explain a drop."""

    trials: int
    cost_usd: float


def fresh_trials_of(experiments: Sequence[PublicExperiment]) -> FreshTrials:
    found: list[Confirmation | Explanation | None] = [one["explanation"] for one in experiments]
    found += [one["verdict"].get("confirmation") for one in experiments if one["verdict"]]
    ran = [one for one in found if one]
    return FreshTrials(sum(one["trials"] for one in ran), sum(one["cost_usd"] for one in ran))


def spent(experiments: Sequence[Experiment], other_usd: float = 0) -> str:
    """Say what the experiments themselves spent, with `other_usd`, or nothing if no call was metered."""
    bills = [bill for one in experiments if (bill := _bill(one))]
    carried_usd = sum(one["tally"].get("carried_usd", 0) for one in experiments)
    known_usd = other_usd + max(0, sum(known_usd for known_usd, _ in bills) - carried_usd)
    is_whole = all(is_whole for _, is_whole in bills)
    written = cost({"cost_usd": known_usd if is_whole else None, "known_cost_usd": known_usd})
    return written if bills or other_usd else ""


def spent_by_suite(suite: Suite) -> str:
    members = suite["experiments"]
    return spent(members, fresh_trials_of(members).cost_usd + suite.get("rescores_usd", 0))


def _bill(experiment: Experiment) -> tuple[float, bool] | None:
    """Return what is known of the cost, and whether that is all of it."""
    summary, tally = experiment["summary"], experiment["tally"]
    known_usd = tally.get("cost_usd", 0)
    if summary is None:
        return (known_usd, not tally.get("unpriced")) if known_usd or tally.get("unpriced") else None
    if not metered_costs(summary):
        return None
    total_usd = total_cost_usd(summary)
    return (known_usd, False) if total_usd is None else (total_usd, True)
