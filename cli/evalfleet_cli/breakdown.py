"""Fetching an experiment's breakdown for a report."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.comparisons import fetch_breakdown

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry
    from evalfleet_core.model.experiments import Experiment


def fetch(registry: Registry, experiment: Experiment, by: str | None) -> dict[str, Any]:
    """A key that gives no slice is refused, since it is most likely misspelt."""
    found = fetch_breakdown(registry, experiment["experiment_id"], by)
    if by is None or found["slices"] or not experiment["progress"]["done"]:
        return found
    if found["unsliced"]:
        raise InputError(f"--by cannot slice by {quote(by)}, whose values are objects or long text.")
    whole = fetch_breakdown(registry, experiment["experiment_id"])
    keys = ", ".join(map(quote, whole["slices"] | whole["unsliced"]))
    choices = f"The keys are {keys}." if keys else "Give the cases `tags` or `metadata` to slice by."
    raise InputError(f"No case with a result has {quote(by)}, so --by has nothing to show. {choices}")
