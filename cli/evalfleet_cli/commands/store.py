"""`backup`, `restore` and `prune`, which open the database itself and cover every workspace."""

import math
import signal
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from evalfleet_cli.commands import options
from evalfleet_cli.output import answer, confirmed
from evalfleet_cli.render.text import command, titled
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import count, safe
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing

if TYPE_CHECKING:
    from evalfleet_registry.store.scheduling.prune import Prunable


def _file(ctx: click.Context, param: click.Parameter, value: str) -> Path:
    if value in ("-", ""):
        raise InputError(f"`evalfleet {ctx.info_name}` needs a file's name, and does not use pipes.")
    return Path(value)


@click.command()
@click.argument("file", callback=_file)
@click.option("--overwrite", is_flag=True, help="Replace FILE, once the new backup is whole.")
def backup(file: Path, overwrite: bool) -> None:
    """Write the whole store to FILE, while runs go on.

    It reads the database at EVALFLEET_DATABASE_URL, or else the one in the home folder.
    """
    url = _settings("backup").store_url
    with importing():
        from evalfleet_registry.store.db.backup import back_up

    # So that a scheduler's time limit also removes the unfinished file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    location, rows = back_up(url, file, overwrite=overwrite)
    answer([safe(f"Backed up {_contents(rows)} from {location} to {file} ({_size(file.stat().st_size)}).")])


@click.command()
@click.argument("file", callback=_file)
def restore(file: Path) -> None:
    """Fill an empty store from a backup.

    It writes to the database at EVALFLEET_DATABASE_URL, or else to the home folder. A backup of SQLite
    restores to PostgreSQL, and the other way round. If anything fails, nothing is changed.
    """
    settings = _settings("restore")
    with importing():
        from evalfleet_registry.store.db import backup, migrate

    location, rows = backup.restore(settings.store_url, file)
    migrate.hide_from_git(settings)
    answer([safe(f"Restored {_contents(rows)} to {location}.")])


@click.command()
@click.option(
    "--older-than",
    "days",
    type=float,
    callback=options.must_be("0 or more days", lambda days: 0 <= days < math.inf),
    required=True,
    metavar="DAYS",
    help="Only experiments that ended at least this long ago.",
)
@click.option("--yes", is_flag=True, help="Do not ask before dropping.")
def prune(days: float, yes: bool) -> None:
    """Drop old experiments' traces, and keep their results. Drop the files that no experiment uses.

    It lists what it would drop, in every workspace, and then asks. It opens the database at
    EVALFLEET_DATABASE_URL, or else the one in the home folder. Runs may go on meanwhile.
    """
    url = _settings("prune").store_url
    with importing():
        from evalfleet_registry.store.db import migrate
        from evalfleet_registry.store.experiments import snapshots
        from evalfleet_registry.store.scheduling import prune as pruning

    with migrate.opened_as_it_is(url, must_exist=True) as database:
        migrate.bring_up_to_date(database)
        found = pruning.plan(database, days)
        age = f"{days:g} or more days ago"
        if found:
            answer(_plan_lines(found, f"that ended {age}, in {safe(database.location)}"))
            if not (yes or confirmed("Drop them?")):
                raise InputError("Nothing was dropped. Answer y, or pass --yes.")
            dropped = sum(pruning.drop(database, experiment) for experiment in found)
            answer([f"Dropped {count(dropped, 'trace')}."])
        else:
            answer([f"Nothing to drop: no experiment that ended {age} has traces."])
        if unused := snapshots.free_unused(database):
            answer([f"Dropped {_size(unused)} of files that no experiment uses."])
        # With nothing to drop too, which finishes a prune that was interrupted.
        if (found or unused or yes) and (freed := pruning.reclaim(database)):
            answer([f"Gave {_size(freed)} back to the disk."])
        elif found:
            answer(["The database keeps the space, and will use it for new traces."])


def _settings(name: str) -> Settings:
    settings = Settings.from_env()
    if settings.registry_url and not settings.database_url:
        raise InputError(
            f"`evalfleet {name}` opens the database itself, and cannot work through EVALFLEET_REGISTRY_URL. "
            "Set EVALFLEET_DATABASE_URL to that registry's database, or unset EVALFLEET_REGISTRY_URL "
            f"to use the store in {settings.home}."
        )
    return settings


def _plan_lines(found: Sequence["Prunable"], which: str) -> Iterator[str]:
    heading = ["Experiment", "Name", "Workspace", "Ended", "Traces", "Size"]
    rows = [
        [
            safe(old.id),
            safe(old.name, 40),
            safe(old.workspace_id, 40),
            str(datetime.fromtimestamp(old.finished_at, UTC).date()),
            f"{old.traces:,}",
            _size(old.size_bytes),
        ]
        for old in found
    ]
    yield from titled(heading, rows, right={4, 5})
    traces, size = sum(old.traces for old in found), sum(old.size_bytes for old in found)
    yield ""
    yield f"This drops {count(traces, 'trace')} ({_size(size)}) of {count(len(found), 'experiment')} {which}."
    yield f"Results and summaries stay. To keep a copy of the traces, first run {command('backup', 'FILE')}."


def _contents(rows: Mapping[str, int]) -> str:
    nouns = [noun for noun in ("dataset", "experiment", "result", "trace") if rows.get(f"{noun}s")]
    return ", ".join(count(rows[f"{noun}s"], noun) for noun in nouns) or "no experiments"


def _size(size_bytes: int) -> str:
    from rich.filesize import decimal

    return decimal(size_bytes)
