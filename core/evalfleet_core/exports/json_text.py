"""JSON Lines and JSON, which keep every value as it was stored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from evalfleet_core.base.figures import document
from evalfleet_core.exports.members import Member
from evalfleet_core.model.experiments import Experiment, public
from evalfleet_core.model.results import Result
from evalfleet_core.suites.arms import arm_of

_LEADING_FIELDS = dict.fromkeys(
    (
        *("case_id", "trial", "outcome", "input", "expected", "output"),
        *("scores", "tool_calls", "error", "attempts", "trace_id"),
    )
)


def result_line(result: Result) -> str:
    return document({**_LEADING_FIELDS, **result}, indent=None)


def write_lines(experiment: Experiment, results: Iterable[Result]) -> Iterator[str]:
    return (f"{result_line(result)}\n" for result in results)


def write_suite_lines(suite: Mapping[str, Any], members: Sequence[Member]) -> Iterator[str]:
    return (f"{line}\n" for line in _member_lines(members))


def write_document(experiment: Experiment, results: Iterable[Result]) -> Iterator[str]:
    return _with_results(public(experiment), map(result_line, results))


def write_suite_document(suite: Mapping[str, Any], members: Sequence[Member]) -> Iterator[str]:
    return _with_results(suite, _member_lines(members))


def _member_lines(members: Sequence[Member]) -> Iterator[str]:
    """Yield each result, after the fields that say whose it is."""
    for experiment, results in members:
        whose = {
            "experiment_id": experiment["experiment_id"],
            "name": experiment["name"],
            "arm": arm_of(experiment),
        }
        yield from (document({**whose, **_LEADING_FIELDS, **result}, indent=None) for result in results)


def _with_results(head: Mapping[str, Any], lines: Iterable[str]) -> Iterator[str]:
    yield document(head).removesuffix("\n}") + ',\n  "results": ['
    separator = ""
    for line in lines:
        yield f"{separator}\n    {line}"
        separator = ","
    yield "\n  ]\n}\n"
