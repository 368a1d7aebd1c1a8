"""The processes that keep running (`serve`, `view`, `worker`, `orchestrator`), and their `status`."""

import contextlib
from urllib.parse import urlsplit

import click

from evalfleet_cli import logs
from evalfleet_cli.commands import options
from evalfleet_cli.commands.experiments import connect, has_store
from evalfleet_cli.output import answer, answer_json, tell
from evalfleet_cli.render.status import status_lines
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import safe
from evalfleet_core.base.settings import DEFAULT_LEASE_S, Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.model.status import FleetStatus


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, metavar="H", help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8750, show_default=True, metavar="P", help="0 picks one."
)
@logs.log_format
def serve(host: str, port: int, log_format: str) -> None:
    """Serve the registry, which holds every experiment, and the viewer.

    It stores them at EVALFLEET_DATABASE_URL, or else in the home folder. When EVALFLEET_API_KEY is set,
    every request but GET /healthz needs that key.
    """
    with importing():
        from evalfleet_registry import server

    logs.log_to_stderr(log_format)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve(
            Settings.from_env(), host, port, lambda url: answer([f"Registry listening on {safe(url)}"])
        )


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

    logs.log_to_stderr()
    with contextlib.suppress(KeyboardInterrupt):
        server.view(settings, port, _announce)


def _announce(address: str) -> None:
    tell("Open this address in a browser. Ctrl-C stops the viewer.")
    answer([address])


@click.command()
@options.number(
    "--concurrency", "slots", default=16, show_default=True, help="How many trials this worker runs at once."
)
@click.option(
    "--grace-s",
    type=float,
    callback=options.must_be("0 or more seconds", lambda seconds: seconds >= 0),
    default=25,
    show_default=True,
    metavar="S",
    help="After SIGTERM, how long running trials have to finish before they are handed back.",
)
@options.number(
    "--runner-memory-mb",
    "memory_mb",
    metavar="MB",
    help="Cap the memory of each process that runs an eval's code.",
)
@logs.log_format
def worker(slots: int, grace_s: float, memory_mb: int | None, log_format: str) -> None:
    """Run the standing fleet's trials.

    Needs EVALFLEET_BROKER_URL and EVALFLEET_REGISTRY_URL. Each eval's code comes from the registry; its
    packages and secrets come from this process's environment.
    """
    with importing():
        from evalfleet_workers import service

    logs.log_to_stderr(log_format)
    with contextlib.suppress(KeyboardInterrupt):
        service.work(Settings.from_env(), slots, grace_s, memory_mb)


@click.command()
@logs.log_format
def orchestrator(log_format: str) -> None:
    """Drive every running experiment of the standing fleet.

    Needs EVALFLEET_BROKER_URL and EVALFLEET_REGISTRY_URL. It finishes what `run --detach` submitted, and what
    a killed `run` left behind. Several may run at once.
    """
    with importing():
        from evalfleet_orchestrator.drive import service

    logs.log_to_stderr(log_format)
    with contextlib.suppress(KeyboardInterrupt):
        service.orchestrate(Settings.from_env())


@click.command()
@options.as_json
def status(as_json: bool) -> None:
    """Show what the fleet is doing.

    Gives its workers and queue, each running experiment's pace and time left, and the slowest running trials.
    """
    found: FleetStatus = {
        "lease_s": DEFAULT_LEASE_S,
        "orchestrators": 0,
        "workers": [],
        "slots": 0,
        "slots_in_use": 0,
        "queued": 0,
        "waiting": 0,
        "trials_per_s": 0.0,
        "experiments": [],
        "slowest": [],
    }
    if has_store():
        with connect() as registry:
            found = registry.status()
    return answer_json(found) if as_json else answer(status_lines(found))
