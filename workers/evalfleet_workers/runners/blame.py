"""Deciding what follows a try that gave no result, so that a bad case costs only itself.

When a runner dies, all its trials are suspects. The one that was executing, and any suspected twice, is run
again alone; the rest are run again as usual. Only a failure when run alone is charged, and one that may have
had another cause gets a second try on a new runner. So does a trial that found its runner used up.
"""

from enum import Enum, auto
from typing import NamedTuple

MAX_UNEXPLAINED = 3


class Death(NamedTuple):
    """The end of a runner's process."""

    how: str
    """The rest of the sentence "The runner ..."."""
    overdue: bool = False
    from_outside: bool = False
    """Whether by a signal that the agent is unlikely to have sent: an operator's, or the kernel's."""
    printed: str = ""


class FailedTry(NamedTuple):
    """How a try ended without a result."""

    alone: bool
    death: Death | None
    was_executing: bool
    on_new_runner: bool
    agent_ended: bool
    """Whether the agent ended in this try, and need not run again."""
    step_started: bool
    scorer: str | None
    """The scorer that was running, if one was."""
    exhausted: bool = False
    """Whether the runner had no descriptor, thread or memory left. It has been retired."""


class History(NamedTuple):
    """What an attempt's earlier tries have shown."""

    suspicions: int = 0
    unexplained: int = 0
    """How often it has failed alone outside the user's code."""
    needs_new_runner: bool = False


class Action(Enum):
    """What the worker does next. After a charge, the rest of the trial is run as usual."""

    RUN_AGAIN = auto()
    RUN_ALONE = auto()
    RUN_ON_NEW_RUNNER = auto()
    CHARGE_AGENT = auto()
    CHARGE_SCORER = auto()
    GIVE_UP = auto()


def decide(failed: FailedTry, history: History) -> tuple[Action, History]:
    """Return the next action, and the history with this try in it."""
    if failed.exhausted:
        if failed.alone or history.suspicions:
            return Action.RUN_ON_NEW_RUNNER, history._replace(needs_new_runner=True)
        return Action.RUN_AGAIN, history._replace(suspicions=1)
    if failed.agent_ended or not failed.alone:
        history = history._replace(suspicions=history.suspicions + 1)
        alone = failed.alone or failed.was_executing or history.suspicions > 1
        return Action.RUN_ALONE if alone else Action.RUN_AGAIN, history
    if failed.death is None or not failed.step_started:
        history = history._replace(unexplained=history.unexplained + 1)
        return Action.RUN_ALONE if history.unexplained < MAX_UNEXPLAINED else Action.GIVE_UP, history
    # On a used runner, an earlier trial may have left a thread behind, or the runner near its memory cap.
    doubtful = failed.death.from_outside or not (failed.on_new_runner or failed.death.overdue)
    if doubtful and not history.needs_new_runner:
        return Action.RUN_ON_NEW_RUNNER, history._replace(needs_new_runner=True)
    action = Action.CHARGE_AGENT if failed.scorer is None else Action.CHARGE_SCORER
    return action, history._replace(suspicions=0)
