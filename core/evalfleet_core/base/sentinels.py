"""The address of a Redis that Sentinels watch over."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from evalfleet_core.base.errors import InputError

SCHEME = "sentinel://"
_DEFAULT_PORT = 26379
_OPTIONS = {"master_name": "mymaster", "sentinel_password": ""}


class Sentinels(NamedTuple):
    """A broker's address, as Celery takes it."""

    url: str
    """Each Sentinel's, with Redis's user, password and database, joined by `;`."""
    master_name: str
    password: str | None
    """The Sentinels' own."""

    @classmethod
    def parse(cls, url: str) -> "Sentinels":
        """Read addresses that are joined by `;`. What one of them says, beside its host and port, holds for all."""
        try:
            parts = [urlsplit(one.strip()) for one in url.split(";") if one.strip()]
            hosts = [(part.hostname or "", part.port or _DEFAULT_PORT) for part in parts]
        except ValueError:
            parts, hosts = [], []
        pairs = [pair.partition("=") for part in parts for pair in part.query.split("&") if pair]
        options = _OPTIONS | {name: unquote(value) for name, _, value in pairs}
        users = {part.netloc.rpartition("@")[0] for part in parts} - {""}
        databases = {part.path.strip("/") for part in parts} - {""}
        if not (
            parts
            and all(part.scheme == "sentinel" and part.hostname for part in parts)
            and options.keys() == _OPTIONS.keys()
            and options["master_name"]
            and max(len(users), len(databases)) <= 1
            and all(re.fullmatch("[0-9]+", database) for database in databases)
        ):
            # The value may hold a password, so it is not quoted.
            raise InputError(
                "EVALFLEET_BROKER_URL must look like sentinel://:PASSWORD@HOST:PORT;sentinel://HOST:PORT/0"
                "?master_name=NAME&sentinel_password=PASSWORD, where only one HOST is required."
            )
        user, database = "".join(f"{one}@" for one in users), "".join(databases) or "0"
        urls = (
            f"{SCHEME}{user}{f'[{host}]' if ':' in host else host}:{port}/{database}" for host, port in hosts
        )
        return cls(";".join(urls), options["master_name"], options["sentinel_password"] or None)
