"""What a child process is told of its eval and its trial, and how it takes that up."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, cast

from evalfleet._boundary import origin
from evalfleet._boundary.children import detour, journal
from evalfleet._boundary.holding.gate import in_this_process
from evalfleet._boundary.holding.holds import Holds, Providers
from evalfleet._boundary.install import install_boundary
from evalfleet._boundary.policy import EVERYTHING, UNAVAILABLE, Policy, is_url_key
from evalfleet._boundary.replaying.recorded import Recorded
from evalfleet._declare.case import Case
from evalfleet._declare.quotas import Quotas
from evalfleet._runtime import guard, trial
from evalfleet._runtime.patches import patches
from evalfleet._runtime.scope import scope
from evalfleet._tools import holds
from evalfleet_core.base.checks import json_fault

_MAX_VALUES_CHARS = 32_000
"""The room for stubs' values. An environment variable holds at most 128 kB."""


class Handover(TypedDict):
    """It is JSON, so that it fits in an environment variable."""

    journal: str | None
    trial: int | None
    policy: int
    """The id of the policy, by which a forked process finds it with its functions."""
    stubs: dict[str, list[Any]]
    """Each stub's value in a list, which is empty if it cannot be handed over."""
    allow: list[str]
    reading: bool
    held: dict[str, list[str]]
    root: str
    providers: tuple[float, Quotas] | None
    """The eval's patience and its quotas."""
    recorded: str | None
    """The folder of the replies that the trial may be given again."""


class _NoTracer:
    """A child's tracer, whose spans reach nobody. OpenTelemetry is imported only if it is used."""

    def __getattr__(self, name: str) -> Any:
        from opentelemetry.trace import NoOpTracer

        return getattr(NoOpTracer(), name)


def for_the_caller(*, on_its_own: bool = False) -> Handover:
    """Describe the caller's situation. A child that is on its own uses the network freely, and reports nothing."""
    policy, current = guard.policy() or Policy(), trial.current_trial()
    stubs: dict[str, list[Any]] = {}
    room = _MAX_VALUES_CHARS
    terms = current.holds.providers if current and current.holds else None
    for key, value in policy.stubs.items():
        is_plain = not (isinstance(value, tuple) or json_fault(value))
        size = len(json.dumps(value)) if is_plain else room + 1
        if not (on_its_own and is_url_key(key)):
            stubs[key], room = ([value], room - size) if size <= room else ([], room)
    return {
        "journal": None if on_its_own else journal.share(),
        "trial": current.number if current else None,
        "policy": id(policy),
        "stubs": stubs,
        "allow": policy.allow.entries + [EVERYTHING] * (on_its_own or scope.get().allowed),
        "reading": policy.reading,
        "held": {reference: sorted(keys) for reference, keys in holds.references.items()},
        "root": str(origin.project_root or Path.cwd()),
        "providers": (terms.patience_s, terms.quotas) if terms else None,
        "recorded": str(current.recorded.folder) if current and current.recorded else None,
    }


def take_up(handover: Handover, case: Case | None = None) -> None:
    """Make all of this process part of the trial that handed over."""
    policy = guard.policy_by_id(handover["policy"])
    if policy is None or policy.allow.entries != handover["allow"]:
        handed = {key: value[0] if value else UNAVAILABLE for key, value in handover["stubs"].items()}
        policy = Policy(policy.stubs if policy else handed, handover["allow"], reading=handover["reading"])
    journal.path, origin.project_root = handover["journal"], Path(handover["root"])
    trial.adopted = trial.Trial(case, policy, cast(Any, _NoTracer()), number=handover["trial"], pid=0)
    if handover["providers"]:
        trial.adopted.holds = Holds(Providers(*handover["providers"], in_this_process()))
    if handover["recorded"]:
        trial.adopted.recorded = Recorded(Path(handover["recorded"]))
    install_boundary()
    holds.hold_when_defined({reference: set(keys) for reference, keys in handover["held"].items()})


def take_up_from_environment() -> None:
    """Guard a Python that is starting, for as long as it runs."""
    patches.retain()
    detour.take_up()
    if (text := os.environ.get(guard.VARIABLE, "")).startswith("{"):
        take_up(json.loads(text))


@contextmanager
def working_for(handover: Handover, case: Case | None) -> Iterator[None]:
    """Be part of a trial for the length of one job, in a process that serves several."""
    before, release = trial.adopted, patches.retain()
    current = trial.current_trial()
    try:
        # A process that was forked within this trial has its case, with the state that it had then.
        take_up(
            handover,
            current.case if current and current.number == handover["trial"] and current.case else case,
        )
        yield
    finally:
        trial.adopted = before
        release()
