"""Errors grouped by cause, so that trials which failed in the same way count together."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import lru_cache

from evalfleet_core.model.breakdown import ErrorGroup, Errors
from evalfleet_core.model.results import Measurements

MAX_GROUPS = 20
_TRACKED_GROUPS = 2000
_EXAMPLES = 5
_ERROR_CHARS = 500
_VARYING = re.compile(r"(?<![\w-])[\w-]*\d[\w-]*")


def cause(measurements: Measurements) -> str:
    """Return the outcome and error, less the numbers and ids that differ from one trial to the next."""
    return _cause(measurements["outcome"], (measurements["error"] or "")[:_ERROR_CHARS])


@lru_cache(maxsize=256)
def _cause(kind: str, error: str) -> str:
    exception, colon, message = error.partition(":")
    return f"{kind}: {exception}{colon}{_VARYING.sub('…', message)}"


def errors_in(measurements: Measurements) -> Iterator[tuple[str, str | None, str]]:
    """Yield the kind, scorer and error of a trial's outcome, unless that is `ok`, and of each scorer that failed."""
    if measurements["outcome"] != "ok":
        yield measurements["outcome"], None, measurements["error"] or ""
    for scorer, error in measurements["scorer_errors"].items():
        yield "scorer_error", scorer, error


def cause_id(kind: str, scorer: str | None, error: str) -> str:
    """Return a short name that all the errors of one group share."""
    return hashlib.sha256(json.dumps([scorer, _cause(kind, error[:_ERROR_CHARS])]).encode()).hexdigest()[:12]


class ErrorGroups:
    """A count of errors by cause, in bounded memory. A case's trials must be adjacent."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str | None, str], ErrorGroup] = {}
        self._errors = 0

    def add(self, case_id: str, measurements: Measurements) -> None:
        for error in errors_in(measurements):
            self._count(case_id, *error)

    def document(self) -> Errors:
        groups = [group for _, group in self._largest(MAX_GROUPS)]
        return {"groups": groups, "others": self._errors - sum(group["trials"] for group in groups)}

    def _count(self, case_id: str, kind: str, scorer: str | None, error: str) -> None:
        self._errors += 1
        shared = _cause(kind, error[:_ERROR_CHARS])
        group = self._groups.get((scorer, shared))
        if group is None:
            # Forgetting the rarest leaves room for a common cause that starts late.
            if len(self._groups) >= _TRACKED_GROUPS:
                self._groups = dict(self._largest(_TRACKED_GROUPS // 2))
            group = self._groups[scorer, shared] = {
                "cause": shared,
                "kind": kind,
                "scorer": scorer,
                "error": error[:_ERROR_CHARS],
                "trials": 0,
                "examples": [{"case_id": case_id}],
            }
        group["trials"] += 1
        examples = group["examples"]
        if len(examples) < _EXAMPLES and examples[-1]["case_id"] != case_id:
            examples.append({"case_id": case_id})

    def _largest(self, count: int) -> list[tuple[tuple[str | None, str], ErrorGroup]]:
        return sorted(self._groups.items(), key=lambda item: -item[1]["trials"])[:count]
