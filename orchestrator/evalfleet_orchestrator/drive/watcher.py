"""Whoever follows an experiment while it is driven."""

from typing import Protocol

from evalfleet_core.model.experiments import Experiment


class Watcher(Protocol):
    """A listener to an experiment's progress."""

    def started(self, experiment: Experiment) -> None:
        """Note that the experiment is stored, and about to be driven."""
        return

    def advanced(self, experiment: Experiment, running: int, workers: int) -> None:
        """Note the experiment's state after a dispatch, which may be many times a second."""
        return

    def notice(self, text: str) -> None:
        """Tell the user something that they should know, such as an outage."""
        return


class Unwatched(Watcher):
    """A watcher that ignores everything."""
