"""The guard's switch: whether the caller is guarded, and by which eval's policy.

It is process-wide because threads and child processes do not inherit context variables.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalfleet._boundary import origin
from evalfleet._boundary.children import journal
from evalfleet._boundary.policy import UNAVAILABLE, Policy
from evalfleet._runtime.patches import patches
from evalfleet._runtime.trial import MAX_BLOCKS, Trial, current_trial
from evalfleet._world import folders

if TYPE_CHECKING:
    from evalfleet._boundary.holding.gate import Ask
    from evalfleet._runtime.permit_queue import ReservePermits
    from evalfleet_core.model.blocks import Block

VARIABLE = "EVALFLEET_GUARD"
"""The variable that passes the guard on. It holds a `Handover`, or `1` for a process that will load the eval."""
_OWN_TRAFFIC = (
    *("evalfleet_core.client.", "evalfleet_registry.", "evalfleet_workers.forwarding"),
    "opentelemetry.exporter.",
)
_MAX_STRAY_DESTINATIONS = 200

inherited = VARIABLE in os.environ
"""Whether this process was started by an eval, or to load one."""

_lock = threading.Lock()
_hearing = threading.RLock()
_runs: list[GuardedRun] = []
_held: list[folders.HostFolder] = []
"""The host folder of this process's runs, unless its parent holds one for it."""


@dataclass(eq=False)
class GuardedRun:
    """An eval that keeps the guard on, with what a call that has lost its trial's context falls back on."""

    folder: Path
    """The host folder, which all of a process's runs share."""
    policy: Policy = field(default_factory=Policy)
    reread: Callable[[], Policy] | None = None
    """While the eval is being imported, what tells its policy as far as that is known by now."""
    trials: set[Trial] = field(default_factory=set)
    permits: ReservePermits | None = None
    ask_about_provider: Ask | None = None
    pid: int = field(default_factory=os.getpid)
    strays: list[Block] = field(default_factory=list)
    """The blocks that belong to no trial, and that no result has carried yet."""
    stubs_called: set[str] = field(default_factory=set)
    """The stubs that were called outside any trial."""
    _stray_destinations: set[str] = field(default_factory=set)
    _release_patches: Callable[[], None] = field(default_factory=patches.retain)

    def follow(self, policy: Policy) -> None:
        """Hold whatever belongs to no trial to this policy, child processes included."""
        from evalfleet._boundary.children.launching import variables

        self.policy, self.reread = policy, None
        with _lock:
            os.environ.update(variables(os.environ))

    def note_stray(self, block: Block) -> None:
        seen = self._stray_destinations
        if block["destination"] not in seen and len(seen) < _MAX_STRAY_DESTINATIONS:
            seen.add(block["destination"])
            self.strays.append(block)

    def take_strays(self) -> list[Block]:
        taken = self.strays[:MAX_BLOCKS]
        del self.strays[: len(taken)]
        return taken

    def release(self) -> None:
        from evalfleet._boundary.children.launching import withdraw_variables

        hear_from_children()
        with _lock:
            _runs.remove(self)
            if not (_runs or inherited):
                withdraw_variables()
            if not _runs and _held:
                _held.pop().clear()
        self._release_patches()


def switch_on() -> GuardedRun:
    """Switch the guard on, and keep the patches in place, until every such run is released."""
    from evalfleet._boundary.install import install_boundary

    with _lock:
        run = GuardedRun(_host_folder())
        journal.open_here(run.folder)
        _runs.append(run)
    install_boundary()
    run.follow(run.policy)
    return run


def _host_folder() -> Path:
    if _runs and _runs[-1].pid == os.getpid():
        return _runs[-1].folder
    if inherited and (given := os.environ.pop(folders.VARIABLE, None)):
        return Path(given)
    folders.clear_leftovers()
    _held.append(folders.HostFolder())
    return _held[-1].path


def folder() -> Path:
    """Return the host folder of this process's runs, which is cleared whatever becomes of them."""
    return _runs[-1].folder


@contextmanager
def loading() -> Iterator[GuardedRun]:
    """Yield the run that guards an eval's import. In a process that was started for that, it is never released."""
    run = _runs[0] if inherited and _runs else switch_on()
    try:
        yield run
    finally:
        if not inherited:
            run.release()


def is_on() -> bool:
    """Say whether the caller is guarded, as a thread that a trial left behind is after its eval has ended."""
    return inherited or bool(_runs) or current_trial() is not None


def policy() -> Policy | None:
    """Return the policy that the caller is held to, or None if it is not guarded."""
    if trial := current_trial():
        return trial.policy
    policies = [run.reread() if run.reread else run.policy for run in _runs.copy()]
    if len(meant := [each for each in policies if each.reading] or policies) == 1:
        return meant[0]
    # The caller could be any eval's, so it gets nobody's stubs and nobody's leave.
    return Policy({key: UNAVAILABLE for each in policies for key in each.stubs}) if is_on() else None


def policy_by_id(wanted: int) -> Policy | None:
    return next((run.policy for run in _runs if id(run.policy) == wanted), None)


def is_own_traffic() -> bool:
    """Say whether evalfleet is the caller, or an exporter of OpenTelemetry's."""
    return origin.called_through(*_OWN_TRAFFIC)


def likely_trial() -> Trial | None:
    """Return the caller's trial. A thread that no trial started gets the only one that it can mean."""
    if trial := current_trial():
        return trial
    running = [
        trial for run in _runs.copy() for trial in run.trials.copy() if trial.agent_running and not trial.role
    ]
    return running[0] if len(running) == 1 and len(_runs) == 1 else None


def note_block(trial: Trial | None, block: Block, reason: str) -> None:
    if journal.is_a_child():
        journal.write(trial, "block", [block, reason])
    elif trial and not trial.ended:
        trial.note_block(block, reason)
    else:
        for run in _runs.copy():
            run.note_stray(block)


def note_stub_called(trial: Trial | None, key: str) -> None:
    if journal.is_a_child():
        return journal.write(trial, "stub", key)
    for called in (
        [trial.stubs_called] if trial and not trial.ended else [r.stubs_called for r in _runs.copy()]
    ):
        called.add(key)


def hear_from_children() -> None:
    """Hand what child processes have reported to their trials, and wait for a thread that is doing so."""
    if journal.may_have_lines():
        with _hearing:
            _hand_on(journal.take())


def _hand_on(reports: Iterator[tuple[int | None, str, Any]]) -> None:
    for number, kind, content in reports:
        trial = next((t for run in _runs.copy() for t in run.trials.copy() if t.number == number), None)
        if kind == "block":
            note_block(trial, *content)
        elif kind == "stub":
            note_stub_called(trial, content)
        elif kind in ("held", "spoiled"):
            if trial and trial.holds:
                trial.holds.hear_from_child(kind, content)
        elif trial and kind == "model_call":
            if trial.meter:
                trial.meter.call_made_in_child(trial, content)
        elif trial and kind == "exchange":
            if trial.recorder:
                trial.recorder.made_in_child(content)
        elif trial:
            trial.calls_in_children.append(content)


def shared_permits() -> ReservePermits | None:
    """Return where the caller's eval gets its permits. A forked child cannot use its parent's connection."""
    trial = current_trial()
    runs = [run for run in _runs.copy() if run.permits and run.pid == os.getpid()]
    return next((run.permits for run in runs if trial in run.trials), runs[0].permits if runs else None)
