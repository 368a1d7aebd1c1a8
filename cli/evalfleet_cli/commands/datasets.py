"""`evalfleet dataset push`, `list`, `show` and `export`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import click

from evalfleet._declare.fields import CASE_KEYS, Field, Fields
from evalfleet_cli.commands import options
from evalfleet_cli.commands.experiments import connect, has_store
from evalfleet_cli.output import answer, answer_json, answer_with_file
from evalfleet_cli.render import datasets as render
from evalfleet_core.base.checks import name_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.client.datasets import Datasets
from evalfleet_core.model.datasets import Dataset, naming_fault
from evalfleet_core.secrets.known import hide_variables

_SHOWN = 5
_FLAGS = {"encoding": "\nFor this command, write --encoding NAME."}

_reference = click.argument("reference", metavar="DATASET", callback=options.valid_text)


@click.group()
def dataset() -> None:
    """Keep versioned cases in the registry.

    DATASET is a dataset's id or exact name. An eval runs one with Eval(dataset=...).
    """


@dataset.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", required=True, metavar="NAME", help="The dataset, which is created if it is new.")
@click.option(
    "--field",
    "pairs",
    multiple=True,
    metavar="KEY=COLUMN",
    help="The column that holds the id, input, expected, metadata or tags: its name, a dotted path, or its "
    "position from 0. Repeatable, also for several columns of one input.",
)
@click.option("--encoding", metavar="NAME", help="The file's text encoding, if it is not UTF-8.")
@click.option("--input-key", metavar="KEY", help="Where a new dataset's records keep their input (question).")
@click.option("--archive-missing", is_flag=True, help="Archive the records that the file does not have.")
@options.as_json
def push(
    file: Path,
    name: str,
    pairs: tuple[str, ...],
    encoding: str | None,
    input_key: str | None,
    archive_missing: bool,
    as_json: bool,
) -> None:
    """Add a file's new cases to a dataset, and make new versions of those that changed.

    Cases are matched by id. The whole file enters as one revision, or none of it does.
    """
    with importing():
        from evalfleet_orchestrator.cases import read_file, spool
        from evalfleet_orchestrator.drive import connection
        from evalfleet_workers.project import variables

    if fault := naming_fault(name, input_key):
        raise InputError(fault)
    hide_variables(os.environ)
    variables.hide_those_of(file.resolve().parent)
    with tempfile.TemporaryDirectory(prefix="evalfleet-") as folder:
        try:
            spool.write(Path(folder), read_file(file, _fields(pairs), encoding, as_flags=True), {})
        except InputError as error:
            raise InputError(f"{error}{_FLAGS.get(error.argument, '')}") from None
        with connection.connect(Settings.from_env()) as registry:
            pushed = Datasets(registry).push(
                name, spool.batches(Path(folder)), input_key=input_key, archive_missing=archive_missing
            )
    return answer_json(pushed) if as_json else answer(render.pushed_lines(pushed))


@dataset.command("list")
@options.as_json
def list_datasets(as_json: bool) -> None:
    """List datasets, newest first."""
    found = []
    if has_store():
        with connect() as registry:
            found = list(Datasets(registry).all())
    return answer_json(found) if as_json else answer(render.listing_lines(found))


@dataset.command()
@_reference
@click.argument("record", required=False)
@options.as_json
def show(reference: str, record: str | None, as_json: bool) -> None:
    """Show a dataset, or every version of one of its records.

    RECORD is a record's id, or the id it had in the pushed file.
    """
    width = shutil.get_terminal_size((160, 24)).columns
    with _opened(reference) as (datasets, found):
        dataset_id = found["dataset_id"]
        if record is not None:
            if fault := name_fault(record):
                raise InputError(f"The record's id {quote(record)} {fault}.")
            versions = list(datasets.history(dataset_id, record))
            return answer_json(versions) if as_json else answer(render.history_lines(versions, width))
        if as_json:
            return answer_json({**found, "experiments": list(datasets.uses(dataset_id))})
        records = list(islice(datasets.records(dataset_id, found["revision"], _SHOWN), _SHOWN))
        answer(render.dataset_lines(found, records, list(islice(datasets.uses(dataset_id), _SHOWN)), width))


@dataset.command()
@_reference
@options.number("--revision", help="As it stood at revision N.")
def export(reference: str, revision: int | None) -> None:
    """Write a dataset's cases to standard output, as JSON Lines that `push` and data= read back."""
    with _opened(reference) as (datasets, found):
        if found["archived"] and revision is None:
            revision = found["revision"] - 1  # Archiving emptied it, and was its last revision.
        records = datasets.records(found["dataset_id"], found["revision"] if revision is None else revision)
        answer_with_file(f"{render.case_line(record, found)}\n" for record in records)


@contextmanager
def _opened(reference: str) -> Iterator[tuple[Datasets, Dataset]]:
    if not has_store():
        raise InputError(
            "There are no datasets here. Make one with `evalfleet dataset push FILE --name NAME`."
        )
    with connect() as registry:
        datasets = Datasets(registry)
        yield datasets, datasets.find(reference)


def _fields(pairs: tuple[str, ...]) -> Fields:
    """Read `KEY=COLUMN`, `KEY=` for no column, and `KEY.NAME=COLUMN` for a column under a name of its own."""
    columns: dict[str, dict[str, str]] = {}
    for pair in pairs:
        name, separator, column = pair.partition("=")
        key, _, label = name.partition(".")
        own = columns.setdefault(key, {})
        joins = key in ("input", "expected") and column and "" not in own and (label or column) not in own
        if key not in CASE_KEYS or not separator or pair == "input=" or ((own or label) and not joins):
            raise InputError(
                f"--field takes KEY=COLUMN, such as input=question, for any of {', '.join(CASE_KEYS)}, "
                f"and several columns only for input and expected; not {pair!r}."
            )
        own[label or column] = column
    return {key: _field(own) for key, own in columns.items()}


def _field(columns: dict[str, str]) -> Field:
    if any(label != column for label, column in columns.items()):
        return columns
    return list(columns) if len(columns) > 1 else next(iter(columns)) or None
