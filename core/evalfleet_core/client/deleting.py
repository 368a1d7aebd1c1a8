"""The client of the registry's routes for deleting an experiment or a suite."""

from typing import TYPE_CHECKING, cast

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.model.deletion import Deletion
from evalfleet_core.suites.model import names_a_suite

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_TIMEOUT_S = 3600.0
"""Each may have to go through the whole store."""


def plan(registry: "Registry", experiment_id: str) -> Deletion:
    return cast(Deletion, registry.call("POST", f"experiments/{experiment_id}/deletion", None, _TIMEOUT_S))


def remove(registry: "Registry", stored_id: str) -> None:
    """Delete an experiment, or a suite with all its experiments."""
    kind = "suites" if names_a_suite(stored_id) else "experiments"
    try:
        registry.call("DELETE", f"{kind}/{stored_id}", None, _TIMEOUT_S)
    except RegistryError as error:
        if error.status != 404:  # The answer to a first try may have been lost.
            raise


def scrub(registry: "Registry") -> None:
    registry.call("POST", "scrub", None, _TIMEOUT_S)
