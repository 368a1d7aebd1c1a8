"""`view`, which opens the local store in a browser."""

import contextlib
from urllib.parse import urlsplit

import click

from evalfleet_cli import logs
from evalfleet_cli.output import answer, tell
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="P", help="Default: a free one.")
def view(port: int) -> None:
    """Browse the local store's experiments in a web viewer.

    It listens on loopback until Ctrl-C, and prints an address that signs you in. It only reads.
    """
    from evalfleet_orchestrator.drive.connection import require_local_store

    settings = Settings.from_env()
    if settings.registry_url:
        parts = urlsplit(settings.registry_url)
        address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        raise InputError(
            f"EVALFLEET_REGISTRY_URL is set, and that registry serves the viewer itself: open {address} "
            "in a browser. To view the local store instead, unset the variable."
        )
    require_local_store(settings)
    with importing():
        from evalfleet_registry import server

    logs.log_to_stderr("text")
    with contextlib.suppress(KeyboardInterrupt):
        server.view(settings, port, _announce)


def _announce(address: str) -> None:
    tell("Open this address in a browser. Ctrl-C stops the viewer.")
    answer([address])


COMMANDS = [view]
