"""Reading an experiment's config as the model, the roles, the task's arguments and Inspect's own options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.experiments import CONFIG_KEY, DIGEST_KEY

MODEL_KEYS = ("model", "model_base_url", "model_args", "model_roles")
TASK_OPTIONS = (
    *("sandbox", "message_limit", "token_limit", "turn_limit"),
    *("time_limit", "working_limit", "cost_limit", "max_samples"),
)
_ROLE, _ARGUMENT = "role.", "task."
_REPLACED = {
    "epochs": "--trials",
    "limit": "--limit",
    "sample_id": "--case",
    "max_connections": "--concurrency",
    "retry_on_error": "`evalfleet retry`",
    "fail_on_error": "--max-errors",
    "solver": "from_inspect(task_with(TASK, solver=...))",
}
"""Options of `inspect eval` that a user may try to set, and what does their job here."""


@dataclass
class Settings:
    """A config, sorted by who reads each key."""

    model: str | None = None
    model_base_url: str | None = None
    model_args: dict[str, Any] = field(default_factory=dict)
    model_roles: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)


def read(
    config: Mapping[str, Any], parameters: Collection[str], takes_any: bool, generation: Collection[str]
) -> Settings:
    """Sort the config. The task's own `parameters` come before Inspect's options, but not before the model's keys."""
    found = Settings()
    for key, value in config.items():
        if key in (CONFIG_KEY, DIGEST_KEY):
            continue
        if key == "model_roles":
            found.model_roles = {**_checked(key, value, dict), **found.model_roles}
        elif key in MODEL_KEYS:
            setattr(found, key, _checked(key, value, dict if key == "model_args" else str))
        elif key.startswith(_ROLE):
            found.model_roles[key.removeprefix(_ROLE)] = value
        elif key in parameters:
            found.arguments[key] = value
        elif key.startswith(_ARGUMENT) and (takes_any or key.removeprefix(_ARGUMENT) in parameters):
            found.arguments[key.removeprefix(_ARGUMENT)] = value
        elif key in _REPLACED:
            raise InputError(f"Inspect's option {key!r} is not supported. Use {_REPLACED[key]}.")
        elif key in TASK_OPTIONS:
            found.options[key] = value
        elif key in generation:
            found.generation[key] = value
        elif takes_any:
            found.arguments[key] = value
        else:
            found.unread.append(key)
    return found


def _checked(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{key} must be {'text' if kind is str else 'a JSON object'}, not {quote(value)}.")
    return value
