"""One row of a dataset."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from evalfleet._world.world import World
from evalfleet_core.base.errors import InputError

case_files: set[Path] = set()
"""The data files of the evals that this process has declared. They hold the answers, so a sandbox hides them."""


class _InAWorld:
    """The place for a case's world. It is no field, so that `dataclasses.asdict` gives only data."""

    __slots__ = ("_world",)
    _world: World


@dataclass(frozen=True, slots=True)
class Case(_InAWorld):
    """A case, as given in `Eval(data=...)` and as passed to a task or scorer that declares `case`.

    `trial` (from 0) and `config` are filled in when the case runs; in `data` they are ignored.
    """

    input: Any
    expected: Any = None
    id: str | int | None = None
    """The id is always text when the case runs. If none is given, it is derived from the input."""
    metadata: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    trial: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    state: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Data that one try's environment, stubs, task and scorers share. It starts empty, and is not stored."""

    @property
    def workdir(self) -> Path:
        """An empty folder of the trial's own, which is made on first use and removed after scoring."""
        return self._running("workdir").workdir()

    @property
    def env(self) -> Any:
        """What the eval's `environment` gave this trial, or None if it has none."""
        return self._running("env").env()

    def _running(self, wanted: str) -> World:
        if (world := world_of(self)) is None:
            raise InputError(f"Only the case that a running trial is given has case.{wanted}.")
        return world

    def __reduce__(self) -> tuple[Any, ...]:
        given = [getattr(self, each.name) for each in fields(self) if each.init]
        return _rebuilt, (type(self), given, self.state, world_of(self))


def world_of(case: Case) -> World | None:
    return getattr(case, "_world", None)


def placed(case: Case, world: World | None, state: Any = None) -> Case:
    """Put a new case in a world, with that world's state if it has one already."""
    if world:
        object.__setattr__(case, "_world", world)
    if state is not None:
        object.__setattr__(case, "state", state)
    return case


def _rebuilt(kind: type[Case], given: list[Any], state: Any, world: World | None) -> Case:
    return placed(kind(*given), world, state)
