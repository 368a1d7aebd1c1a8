"""`role`, which sets the model calls of a simulated user or a grader apart from the agent's."""

import re
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from evalfleet._declare.budget import Budget, check_budget
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

_NAME = re.compile(r"[\w-]{1,40}")
_TAKEN = ("agent", "scorers")

_entered: ContextVar[tuple[AbstractContextManager[None], ...]] = ContextVar("evalfleet.roles", default=())
"""The caller's open blocks. They are not kept in the `role`, since concurrent trials may share one."""


class role:
    """A `with` or `async with` block whose model calls are this role's, in `summary.role_usage`.

    Its calls, its tool calls and its time are not the agent's. `budget` limits all that the role uses in a trial.
    If the role passes that, or an exception leaves the block and ends the agent, the trial is `lost`.
    Outside an eval, and in a child process, it does nothing.
    """

    def __init__(self, name: str, *, budget: Budget | None = None) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(f"A role's name is up to 40 letters, digits, `_` and `-`, not {quote(name)}.")
        if name in _TAKEN:
            raise InputError(f"A role cannot be named {name!r}, since reports use that name. Choose another.")
        self.name = name
        self.budget = check_budget(budget)

    def __enter__(self) -> None:
        trial = current_trial()
        block: AbstractContextManager[None] = nullcontext()
        if trial and trial.roles and trial.is_here() and not trial.ended:
            block = trial.roles.entered(trial, self.name, self.budget)
        block.__enter__()
        _entered.set((*_entered.get(), block))

    def __exit__(self, *error: Any) -> None:
        *outer, block = _entered.get()
        _entered.set(tuple(outer))
        block.__exit__(*error)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *error: Any) -> None:
        self.__exit__(*error)
