"""Keeping the environment's secrets out of what is stored, and the fleet's own out of the agent's sight."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, unquote

from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.settings import FLEET_VARIABLES
from evalfleet_core.base.values import hide

MIN_SECRET_CHARS = 10
"""Redacting a shorter value would garble ordinary text."""

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|(^|_)PASS|CREDENTIAL|(^|_)AUTH|(^|_)DSN)S?(_|$)", re.I
)
_LOCATION_NAME = re.compile(r"_(FILE|PATH|DIR|SOCK|URL)$", re.I)
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")


listeners: list[Callable[[list[str]], None]] = []
"""Each hears of the secrets that are found, so that another process can redact them too."""


def hide_environment_secrets() -> None:
    """From now on, redact the values of secret-looking variables and the passwords in URLs.

    That includes variables that are set later, as `load_dotenv()` does.
    """
    _watch_environment()
    for name, value in os.environ.items():
        _hide_variable(name, value)


def withhold_fleet_variables() -> None:
    """Under `Eval.run()`, leave them out of `os.environ` as a trial sees it. The caller still needs them."""
    if any(name in os.environ for name in FLEET_VARIABLES) and type(os.environ) is os._Environ:
        os.environ.__class__ = _TrialEnviron


class _TrialEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> Any:
        if _is_withheld(name):
            raise KeyError(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if not _is_withheld(name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"environ({dict(self)!r})"


def _is_withheld(name: str) -> bool:
    return name in FLEET_VARIABLES and current_trial() is not None


def _hide_variable(name: str, value: str) -> None:
    found = [form for password in _URL_PASSWORD.findall(value) for form in (password, unquote(password))]
    if _SECRET_NAME.search(name) and not _LOCATION_NAME.search(name):
        found.append(value.strip())
    if forms := [form for secret in found if len(secret) >= MIN_SECRET_CHARS for form in _forms(secret)]:
        hide(forms)
        for listener in listeners:
            listener(forms)


def _forms(secret: str) -> set[str]:
    """As it is, and as it appears in JSON, a repr and a URL."""
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(os.fsencode(secret), safe="")}


@functools.cache
def _watch_environment() -> None:
    original = os.putenv

    def putenv(name: Any, value: Any, /) -> None:
        original(name, value)
        _hide_variable(os.fsdecode(name), os.fsdecode(value))

    os.putenv = putenv
