"""Keeping the environment's secrets out of what is stored, and the fleet's own out of the agent's sight."""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from evalfleet._runtime.patches import PatchSet, patches
from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.settings import FLEET_VARIABLES, Settings
from evalfleet_core.base.values import hide

MIN_SECRET_CHARS = 10
"""Redacting a shorter value would garble ordinary text."""

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|(^|_)PASS|CREDENTIAL|(^|_)AUTH|(^|_)DSN)S?(_|$)", re.I
)
_LOCATION_NAME = re.compile(r"_(FILE|PATH|DIR|SOCK|URL)$", re.I)
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")


listeners: list[Callable[[list[str]], None]] = []
"""Functions that hear of the secrets that are found, so that another process can redact them too."""
_withholding = PatchSet()
"""It is apart from `patches`, since the caller needs its variables back whatever threads are left behind."""


def hide_environment_secrets() -> None:
    """From now on, redact the values of secret-looking variables and the passwords in URLs.

    That includes variables that are set later, as `load_dotenv()` does.
    """
    _watch_environment()
    for name, value in os.environ.items():
        _hide_variable(name, value)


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


def _hide_variable(name: str, value: str) -> None:
    found = [form for password in _URL_PASSWORD.findall(value) for form in (password, unquote(password))]
    if _SECRET_NAME.search(name) and not _LOCATION_NAME.search(name):
        found.append(value.strip())
    if forms := [form for secret in found if len(secret) >= MIN_SECRET_CHARS for form in _forms(secret)]:
        hide(forms)
        for listener in listeners:
            listener(forms)


def _forms(secret: str) -> set[str]:
    """Return the secret as it is, and as it appears in JSON, a repr and a URL."""
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(os.fsencode(secret), safe="")}


@patches.once
def _watch_environment() -> None:
    def putenv(original: Callable[..., None], name: Any, value: Any) -> None:
        original(name, value)
        _hide_variable(os.fsdecode(name), os.fsdecode(value))

    patches.wrap(os, "putenv", putenv)
