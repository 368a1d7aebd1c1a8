"""References, such as `[secret:VENDOR_API_KEY]`, which are stored where a case or a config has a secret."""

import re
from collections.abc import Callable, Collection
from typing import Any

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import REDACTED, holds_secret, replace_secrets, to_json
from evalfleet_core.secrets.known import address_of, hide_variable, text_at, variable_of
from evalfleet_core.secrets.recognising import Kind

_REFERENCE = re.compile(r"\[secret:([^\s\]\\\"]+)\]")


class MissingVariable(InputError):
    """A variable that a reference names is not set here. That is no fault of the eval."""


def reference(address: str) -> str:
    return f"[secret:{address}]"


def addresses_in(text: str) -> set[str]:
    return set(_REFERENCE.findall(text))


def variables_in(text: str) -> set[str]:
    """Name the variables that the text refers to."""
    return set(map(variable_of, addresses_in(text)))


def with_references(value: Any, variables: set[str]) -> Any:
    """Copy JSON data with a reference in place of each known secret, and add their variables to the set."""

    def refer(secret: str) -> str:
        if secret == REDACTED:
            return secret
        if (address := address_of(secret)) is None:
            raise InputError(
                "it holds a credential that is in no environment variable. Put that in one, such as "
                "VENDOR_API_KEY, and only the variable's name is stored."
            )
        variables.add(variable_of(address))
        return reference(address)

    return map_texts(value, lambda text: replace_secrets(text, refer) if holds_secret(text) else text)


def require_variables(variables: Collection[str], holder: str) -> None:
    """Refuse to go on without the variables that `holder` refers to, and redact their values from now on."""
    values = {name: text_at(name) for name in sorted(variables)}
    if missing := [name for name, value in values.items() if value is None]:
        raise MissingVariable(
            f"The environment lacks {', '.join(missing)}, to which {holder} refers in place of a secret. "
            "Set it wherever trials run."
        )
    for name, value in values.items():
        hide_variable(name, value or "", Kind.PASSWORD if "://" not in (value or "") else None)


def resolved(value: Any, variables: Collection[str]) -> Any:
    """Copy JSON data with the secrets of these variables in place of their references.

    Any other text that reads as a reference stays as it is, so that data from elsewhere cannot ask for a key.
    """

    def resolve(match: re.Match[str]) -> str:
        if (name := variable_of(match[1])) not in variables:
            return match[0]
        if (text := text_at(match[1])) is None:
            raise InputError(f"{name} does not hold here the secret that {match[0]} stands for.")
        return text

    return map_texts(value, lambda text: _REFERENCE.sub(resolve, text)) if variables else value


def resolved_config(config: Any) -> Any:
    """Return a stored config as the agent is to have it. It is the user's own, so every reference counts."""
    require_variables(variables := variables_in(to_json(config)), "the experiment's config")
    return resolved(config, variables)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Copy JSON data with each text changed, keys too, in the order in which they are written."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_texts(item, change) for key, item in value.items()}
    return [map_texts(item, change) for item in value] if isinstance(value, list | tuple) else value
