"""Keeping the environment's secrets out of what is stored, and the fleet's own out of the agent's sight."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from evalfleet._runtime.patches import PatchSet, patches
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.settings import FLEET_VARIABLES, Settings
from evalfleet_core.secrets.known import hide_variable, hide_variables
from evalfleet_core.secrets.recognising import Kind, kind_of

PROVIDER_ADDRESSES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT")
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")

_withholding = PatchSet()
"""It is apart from `patches`, since the caller needs its variables back whatever threads are left behind."""


def hide_environment_secrets() -> None:
    """From now on, redact the secrets in the environment.

    That includes variables that are set later, as `load_dotenv()` does.
    """
    _watch_environment()
    hide_variables(os.environ)


def access_variables() -> list[str]:
    """Name the variables that hold a key or a provider's address, so that a replay can do without them."""

    def gives_access(name: str, value: str) -> bool:
        is_secret = kind_of(name) in (Kind.PASSWORD, Kind.CREDENTIAL, Kind.KEY) or name == "AWS_ACCESS_KEY_ID"
        is_more = name.endswith("_CREDENTIALS") or "://" in value  # A file or an address has no placeholder.
        return name in PROVIDER_ADDRESSES or (is_secret and not is_more and value.lower() not in _SWITCHES)

    own = (
        name
        for name, value in os.environ.items()
        if not name.startswith("EVALFLEET_") and gives_access(name, value)
    )
    return sorted(own)


def withhold_fleet_variables() -> Callable[[], None]:
    """Take the fleet's variables out of the environment, until every caller has called the returned function."""
    release = _withholding.retain()
    _take_fleet_variables()
    return release


@_withholding.once
def _take_fleet_variables() -> None:
    if not (taken := {name: os.environ[name] for name in FLEET_VARIABLES if name in os.environ}):
        return
    before, fields = Settings.from_env(), [name.removeprefix("EVALFLEET_").lower() for name in taken]

    def with_taken(from_env: Callable[[], Settings]) -> Settings:
        """Read the settings as they were, so that a concurrent run or client does not fall to the local store."""
        now = from_env()
        restored = {field: getattr(now, field) or getattr(before, field) for field in fields}
        return now if current_trial() else dataclasses.replace(now, **restored)

    _withholding.wrap(Settings, "from_env", with_taken)
    for name, value in taken.items():
        _withholding.on_removal(partial(os.environ.setdefault, name, value))
        os.environ.pop(name, None)


@patches.once
def _watch_environment() -> None:
    def putenv(original: Callable[..., None], name: Any, value: Any) -> None:
        original(name, value)
        hide_variable(os.fsdecode(name), os.fsdecode(value))

    patches.wrap(os, "putenv", putenv)
