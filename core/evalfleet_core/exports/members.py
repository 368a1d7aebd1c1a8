"""What an export of a suite reads."""

from collections.abc import Iterable
from typing import NamedTuple

from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Result


class Member(NamedTuple):
    """An experiment of a suite, with its results, which are fetched as they are read."""

    experiment: Experiment
    results: Iterable[Result]
