"""What a running case has beside its data: its working folder, and what its environment gave."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from evalfleet_core.base.errors import InputError

if TYPE_CHECKING:
    from evalfleet._world.folders import TrialFolder

WORKDIR = "work"


class WorldGone(BaseException):
    """A scorer has reached for what ended with its trial. It is no `Exception`, or it might be caught for a 0."""


class World:
    """One try's world. Every copy of its `Case` shares it."""

    def __init__(self, folder: "TrialFolder", env: Any = None) -> None:
        self.folder = folder
        self._env = env

    def __deepcopy__(self, _: object) -> "World":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _InAnotherProcess, (self.folder,)

    def workdir(self) -> Path:
        return self.folder.make(WORKDIR)

    def env(self) -> Any:
        return self._env

    def give(self, env: Any) -> None:
        self._env = env


class _InAnotherProcess(World):
    """A world that was pickled. An environment is made of connections and the like, so it stays behind."""

    def env(self) -> NoReturn:
        raise InputError("case.env stays in the trial's own process. Pass on what the other one needs of it.")


class Gone(World):
    """The world of a trial that is scored after it has ended. `why` completes "The scorer reads case.state, "."""

    def __init__(self, folder: "TrialFolder", why: str) -> None:
        super().__init__(folder)
        self._why = why

    def workdir(self) -> NoReturn:
        self.refuse("case.workdir")

    def env(self) -> NoReturn:
        self.refuse("env")

    def refuse(self, what: str) -> NoReturn:
        raise WorldGone(f"The scorer reads {what}, {self._why}")


class GoneState(MutableMapping[Any, Any]):
    """The `case.state` of a world that is gone."""

    def __init__(self, world: Gone) -> None:
        self._world = world

    def __deepcopy__(self, _: object) -> "GoneState":
        return self

    def __getitem__(self, key: Any) -> NoReturn:
        self._world.refuse("case.state")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._world.refuse("case.state")

    def __delitem__(self, key: Any) -> NoReturn:
        self._world.refuse("case.state")

    def __iter__(self) -> Iterator[Any]:
        self._world.refuse("case.state")

    def __len__(self) -> NoReturn:
        self._world.refuse("case.state")
