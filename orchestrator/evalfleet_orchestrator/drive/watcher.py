"""Whoever follows an experiment while it is driven."""

from evalfleet_core.model.experiments import Experiment


class Watcher:
    """A listener to an experiment's progress. This one ignores it all."""

    def started(self, experiment: Experiment) -> None:
        """Note that the experiment is stored, and about to be driven."""

    def advanced(self, experiment: Experiment, running: int, workers: int) -> None:
        """Note the experiment's state after a dispatch, which may be many times a second."""

    def notice(self, text: str) -> None:
        """Tell the user something that they should know, such as an outage."""
