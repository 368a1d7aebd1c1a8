"""The `EVALFLEET_*` environment variables."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.sentinels import SCHEME, Sentinels

DEFAULT_WORKSPACE = "workspace_default"
DEFAULT_LEASE_S = 10.0

FLEET_VARIABLES = (
    "EVALFLEET_API_KEY",
    "EVALFLEET_READ_KEY",
    "EVALFLEET_REGISTRY_URL",
    "EVALFLEET_BROKER_URL",
    "EVALFLEET_DATABASE_URL",
    "EVALFLEET_WEBHOOK_URL",
    "EVALFLEET_WEBHOOK_SECRET",
)
"""The fleet's own keys and addresses, which users' code is not given."""


@dataclass(frozen=True)
class Settings:
    """Where the store, the registry and the broker are, and the keys to them."""

    home: Path
    workspace_id: str = DEFAULT_WORKSPACE
    registry_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    read_key: str | None = field(default=None, repr=False)
    broker_url: str | None = field(default=None, repr=False)
    database_url: str | None = field(default=None, repr=False)
    webhook_url: str | None = field(default=None, repr=False)
    webhook_secret: str | None = field(default=None, repr=False)
    lease_s: float = DEFAULT_LEASE_S
    """How long a registry waits for a silent worker. It tells its workers, so only it reads this."""

    @classmethod
    def from_env(cls) -> Self:
        return cls(
            home=Path(_variable("HOME") or ".evalfleet").expanduser().absolute(),
            workspace_id=_header("WORKSPACE_ID") or DEFAULT_WORKSPACE,
            registry_url=_url("REGISTRY_URL", "http", "https"),
            api_key=_header("API_KEY"),
            read_key=_header("READ_KEY"),
            broker_url=_broker_url(),
            database_url=_variable("DATABASE_URL"),
            webhook_url=_url("WEBHOOK_URL", "http", "https"),
            webhook_secret=_variable("WEBHOOK_SECRET"),
            lease_s=_seconds("LEASE_S") or DEFAULT_LEASE_S,
        )

    @property
    def store_url(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'registry.db'}"


def _variable(name: str) -> str | None:
    return os.environ.get(f"EVALFLEET_{name}", "").strip() or None


def _seconds(name: str) -> float | None:
    if (value := _variable(name)) is None:
        return None
    with suppress(ValueError):
        if 1 <= float(value) <= 3600:
            return float(value)
    raise InputError(f"EVALFLEET_{name} must be a number of seconds from 1 to 3600, not {value!r}.")


def _header(name: str) -> str | None:
    return checked_header(f"EVALFLEET_{name}", _variable(name))


def checked_header(name: str, value: str | None) -> str | None:
    if value and not (value.isascii() and value.isprintable()):
        raise InputError(f"{name} is sent in an HTTP header, so it must be printable ASCII.")
    return value


def _broker_url() -> str | None:
    if (url := _variable("BROKER_URL")) and url.startswith(SCHEME):
        Sentinels.parse(url)
        return url
    return _url("BROKER_URL", "redis", "rediss", "sentinel")


def _url(name: str, *schemes: str) -> str | None:
    return checked_url(f"EVALFLEET_{name}", _variable(name), *schemes)


def checked_url(name: str, value: str | None, *schemes: str) -> str | None:
    if value is None:
        return None
    try:
        parts = urlsplit(value)
        valid = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        # The value may hold a password, so it is not quoted.
        forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
        raise InputError(f"{name} must look like {forms}.")
    return value
