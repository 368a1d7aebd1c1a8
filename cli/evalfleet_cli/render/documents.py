"""The JSON that commands print. Its fields are public, so each one is listed here on purpose."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from evalfleet_cli.render.text import UNSAFE

if TYPE_CHECKING:
    from evalfleet._wire import Experiment, Result

_EXPERIMENT_FIELDS = (
    *("experiment_id", "workspace_id", "name", "status", "paused", "failure", "progress", "summary"),
    *("subject_kind", "subject_id"),
    *("config", "plan", "scorers", "driver", "concurrency", "max_cost_usd", "started_at", "finished_at"),
)
_LEADING_RESULT_FIELDS = (
    *("case_id", "trial", "outcome", "input", "expected", "output"),
    *("scores", "tool_calls", "error", "attempts", "trace_id"),
)


def public(experiment: Experiment) -> dict[str, Any]:
    fields: Mapping[str, Any] = experiment
    return {name: fields[name] for name in _EXPERIMENT_FIELDS}


def document(value: object, indent: int | None = 2) -> str:
    """Strict JSON that reads well in any script, and is as harmless to a terminal as our other output."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)
    # json escapes every newline within a string, so those that remain are the indentation's.
    return UNSAFE.sub(lambda match: "\n" if match[0] == "\n" else f"\\u{ord(match[0]):04x}", text)


def result_line(result: Result) -> str:
    return document({**dict.fromkeys(_LEADING_RESULT_FIELDS), **result}, indent=None)
