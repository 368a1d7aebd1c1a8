"""An experiment's config as it is stored and shown: with no secret in it."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import FLEET_VARIABLES
from evalfleet_core.base.values import REDACTED
from evalfleet_core.secrets.known import variable_with
from evalfleet_core.secrets.recognising import Kind, credential_in, kind_of, secrets_in_setting
from evalfleet_core.secrets.references import reference, require_variables, variables_in, with_references

_Change = Callable[[str, str, list[str]], str]
"""What becomes of a value, given its path, its text and the secrets in that."""

_REMEDY = (
    "Put the value in an environment variable, such as VENDOR_API_KEY, here and on any worker: then only that "
    "name is stored. If it is no secret, give it another key."
)


def stored_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with a reference for each secret that a variable holds, and refuse any other."""
    variables: set[str] = set()

    def refer(path: str, text: str, secrets: list[str]) -> str:
        for secret in (text.strip(), credential_in(text), *secrets):
            if name := variable_with(secret):
                require_variables([name], path)
                variables.add(name)
                return text.replace(secret, reference(name))
        raise InputError(f"{path} looks like a secret, and config is stored and shown in reports. {_REMEDY}")

    try:
        referring = with_references(dict(config), variables)
    except InputError as error:
        raise InputError(f"config cannot be stored: {error}") from None
    stored: dict[str, Any] = _changed(referring, "config", "", refer)
    if withheld := variables.intersection(FLEET_VARIABLES):
        raise InputError(
            f"config holds the secret of {min(withheld)}, which agents are not given. Take it out."
        )
    return stored


def masked(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without the secrets that its names give away, which a store may hold from before."""

    def mask(path: str, text: str, secrets: list[str]) -> str:
        return re.sub("|".join(map(re.escape, secrets)), REDACTED, text)

    shown: dict[str, Any] = _changed(config, "config", "", mask)
    return shown


def _changed(value: Any, path: str, name: str, change: _Change) -> Any:
    if isinstance(value, dict):
        return {key: _changed(item, f"{path}[{key!r}]", key, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, f"{path}[{index}]", name, change) for index, item in enumerate(value)]
    secrets = _secrets(name, value)
    return change(path, str(value), secrets) if secrets else value


def _secrets(name: str, value: object) -> list[str]:
    """Return the secrets in one value of a config, the longest first."""
    kind = kind_of(name)
    if kind is Kind.PASSWORD and type(value) is int and value > 1:  # `--set` reads digits as a number.
        value = str(value)
    if not isinstance(value, str) or (kind in (Kind.OTHER, Kind.LABEL) and "://" not in value):
        return []
    is_settled = not value.strip() or REDACTED in value or variables_in(value)
    return [] if is_settled else secrets_in_setting(name, value)
