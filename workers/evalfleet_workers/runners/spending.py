"""What an attempt has spent on models that no result of it accounts for, so that a cost cap still holds."""

from evalfleet_core.model.results import Usage
from evalfleet_workers.leasing.leases import Lease
from evalfleet_workers.runners.runner import SentJob


class Spending:
    """The tries of one attempt, as far as their runners have reported what they used."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._tries: list[SentJob] = []

    def add(self, sent: SentJob) -> None:
        self._tries.append(sent)

    def unaccounted(self) -> list[Usage]:
        """Leave out, if the attempt has a result, the agent's last run and the scorers' last, which are in it."""
        agent = [sent.agent_usage for sent in self._tries if sent.runs_agent]
        scorers = [sent.scorer_usage for sent in self._tries]
        if self._lease.finished:
            agent, scorers = agent[:-1], scorers[:-1]
        return [usage for usage in (*agent, *scorers) if usage]
