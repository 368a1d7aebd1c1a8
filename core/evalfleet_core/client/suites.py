"""The client of the registry's routes for suites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from evalfleet_core.model.experiments import Dispatch
from evalfleet_core.suites.model import Suite, names_a_suite

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_SLOW_TIMEOUT_S = 600.0
"""Deriving a summary reads every result."""


def fetch(registry: Registry, reference: str, *, summary: bool = True) -> Suite:
    """Find a suite by its id, or a unique prefix of it that starts with `suite_`."""
    return _suite(registry, "GET", "suite", ref=reference, summary=summary)


def named(registry: Registry, reference: str, *, summary: bool = True) -> Suite | None:
    """Return the suite that a command's argument means, if any. `latest` does if the newest experiment is in one."""
    if reference == "latest":
        reference = registry.experiment(reference, summary=False)["suite_id"] or ""
    return fetch(registry, reference, summary=summary) if names_a_suite(reference) else None


def create(registry: Registry, suite_id: str) -> None:
    """Store an empty suite. None of its experiments is dispatched until it is sealed."""
    registry.call("PUT", _under(suite_id))


def seal(registry: Registry, suite_id: str) -> Suite:
    return _suite(registry, "POST", _under(suite_id, "seal"))


def dispatch(
    registry: Registry,
    suite_id: str,
    driver_id: str,
    wait_s: float,
    broker_error: str | None,
    watched: Sequence[str],
) -> list[Dispatch]:
    """Take what is due of each experiment that is under way. The `watched` are included, even if they have stopped."""
    path, body = _under(suite_id, "dispatch"), {"broker_error": broker_error, "watched": watched}
    dues = registry.call(
        "POST", path, body, fits=lambda answer: isinstance(answer, list), driver_id=driver_id, wait_s=wait_s
    )
    return cast(list[Dispatch], dues)


def pause(registry: Registry, suite_id: str, reason: str) -> Suite:
    return _suite(registry, "POST", _under(suite_id, "pause"), reason=reason)


def cancel(registry: Registry, suite_id: str, reason: str) -> Suite:
    return _suite(registry, "POST", _under(suite_id, "cancel"), reason=reason)


def _suite(registry: Registry, method: str, path: str, **params: Any) -> Suite:
    def fits(answer: object) -> bool:
        return isinstance(answer, dict) and "suite_id" in answer

    return cast(Suite, registry.call(method, path, None, _SLOW_TIMEOUT_S, fits, **params))


def _under(suite_id: str, *path: str) -> str:
    return "/".join(["suites", quote(suite_id, safe=""), *path])
