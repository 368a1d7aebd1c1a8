"""`serve` and `worker`, the standing fleet's processes."""

import contextlib

import click

from evalfleet._settings import Settings
from evalfleet_cli.commands import options
from evalfleet_cli.output import answer
from evalfleet_cli.render.text import safe


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, metavar="H", help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8750, show_default=True, metavar="P", help="0 picks one."
)
def serve(host: str, port: int) -> None:
    """Serve the registry, which holds every experiment.

    It stores them at EVALFLEET_DATABASE_URL, or else in the home folder. When EVALFLEET_API_KEY is set,
    every request but GET /healthz needs that key.
    """
    from evalfleet_cli.logs import log_to_stderr
    from evalfleet_registry import server

    log_to_stderr()
    with contextlib.suppress(KeyboardInterrupt):
        server.serve(
            Settings.from_env(), host, port, lambda url: answer([f"Registry listening on {safe(url)}"])
        )


@click.command()
@click.option(
    "--concurrency",
    "slots",
    type=int,
    callback=options.whole_number,
    default=16,
    show_default=True,
    metavar="N",
    help="How many trials this worker runs at once.",
)
def worker(slots: int) -> None:
    """Run the standing fleet's trials.

    Needs EVALFLEET_BROKER_URL and EVALFLEET_REGISTRY_URL. Each eval's code comes from the registry; its
    packages and secrets come from this process's environment.
    """
    from evalfleet_cli.logs import log_to_stderr
    from evalfleet_workers import standing

    log_to_stderr()
    with contextlib.suppress(KeyboardInterrupt):
        standing.work(Settings.from_env(), slots)


COMMANDS = [serve, worker]
