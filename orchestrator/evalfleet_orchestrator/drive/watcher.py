"""Whoever follows an experiment while it is driven."""

from typing import Protocol

from evalfleet_core.model.experiments import Experiment


class Watcher(Protocol):
    def started(self, experiment: Experiment) -> None: ...

    def advanced(self, experiment: Experiment, running: int, workers: int) -> None:
        """Called after every dispatch, which may be many times a second."""

    def notice(self, text: str) -> None:
        """Something that the user should know, such as an outage."""


class Unwatched:
    def started(self, experiment: Experiment) -> None:
        pass

    def advanced(self, experiment: Experiment, running: int, workers: int) -> None:
        pass

    def notice(self, text: str) -> None:
        pass
