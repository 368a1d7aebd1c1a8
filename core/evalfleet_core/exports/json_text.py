"""JSON Lines and JSON, which keep every value as it was stored."""

from collections.abc import Iterable, Iterator

from evalfleet_core.base.figures import document
from evalfleet_core.model.experiments import Experiment, public
from evalfleet_core.model.results import Result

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


def write_document(experiment: Experiment, results: Iterable[Result]) -> Iterator[str]:
    yield document(public(experiment)).removesuffix("\n}") + ',\n  "results": ['
    separator = ""
    for result in results:
        yield f"{separator}\n    {result_line(result)}"
        separator = ","
    yield "\n  ]\n}\n"
