"""A suite as the registry gives it."""

from typing import Any, NotRequired, TypedDict

from typing_extensions import TypeIs

from evalfleet_core.model.experiments import Experiment, public
from evalfleet_core.model.scalars import Status
from evalfleet_core.suites.verdict import SuiteVerdict

PREFIX = "suite_"


class Suite(TypedDict):
    """A group of ordinary experiments that start, run and are judged as one."""

    suite_id: str
    status: Status
    """`running` until every experiment has ended, and then `failed` if any did."""
    verdict: SuiteVerdict | None
    experiments: list[Experiment]
    """In the order in which they run."""
    rescores_usd: NotRequired[float]
    """What it cost to score their baselines again. This is not public."""


def names_a_suite(reference: str) -> bool:
    """Say whether this is a suite's id, or the start of one."""
    return reference.startswith(PREFIX)


def is_suite(document: Experiment | Suite) -> TypeIs[Suite]:
    return "experiments" in document


def public_suite(suite: Suite) -> dict[str, Any]:
    document = {name: value for name, value in suite.items() if name != "rescores_usd"}
    return document | {"experiments": [public(member) for member in suite["experiments"]]}
