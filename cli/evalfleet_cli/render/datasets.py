"""What `evalfleet dataset` prints."""

from collections.abc import Iterator, Sequence

from evalfleet_cli.render.text import command, facts, paint, paragraphs, titled, when
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import count, document, preview, revisions, safe
from evalfleet_core.model.cases import CELLS_KEY
from evalfleet_core.model.datasets import Dataset, Pushed, Record, Use, lacks_input

_NO_INPUT = "(its input lacks the input key)"


def pushed_lines(pushed: Pushed) -> Iterator[str]:
    counts = f"{pushed['added']:,} added, {pushed['changed']:,} changed, {pushed['unchanged']:,} left alone"
    yield f"{paint(safe(pushed['name']), 'strong')}, revision {pushed['revision']}: {counts}."
    if missing := pushed["missing"]:
        more = missing - len(pushed["missing_ids"])
        named = ", ".join(map(safe, pushed["missing_ids"])) + (f" and {more:,} more" if more else "")
        if pushed["archived"]:
            yield f"Archived {count(missing, 'record')} that the file does not have: {named}."
        else:
            yield f"{paint('Kept', 'warning')} {count(missing, 'record')} that the file does not have: {named}."
            yield "To leave such records out of later runs, push again with --archive-missing."


def listing_lines(datasets: Sequence[Dataset]) -> list[str]:
    if not datasets:
        return [f"No datasets yet. Make one with {command('dataset', 'push', 'FILE', '--name', 'NAME')}"]
    rows = [
        [
            safe(dataset["dataset_id"]),
            paint(safe(dataset["name"]), "strong"),
            f"{dataset['record_count']:,}",
            str(dataset["revision"]),
            when(dataset["updated_at"]),
        ]
        for dataset in datasets
    ]
    return titled(("Dataset", "Name", "Records", "Revision", "Changed"), rows, right={2, 3})


def dataset_lines(
    dataset: Dataset, records: Sequence[Record], uses: Sequence[Use], width: int
) -> Iterator[str]:
    archived = f"  {paint('archived', 'warning')}" if dataset["archived"] else ""
    yield f"{paint(safe(dataset['name']), 'strong')}  {safe(dataset['dataset_id'])}{archived}"
    yield (
        f"{count(dataset['record_count'], 'record')} at revision {dataset['revision']}, "
        f"changed {when(dataset['updated_at'])}. Input key: {safe(dataset['input_key'])}"
    )
    rows = [_record_row(record, max(20, (width - 50) // 2)) for record in records]
    shown = titled(("Record", "Version", "Input", "Expected"), rows, right={1})
    if records and (more := dataset["record_count"] - len(records)):
        shown.append(paint(f"and {more:,} more", "quiet"))
    titles = "Latest experiments", "Name", "Started", "Status", "Revision"
    yield from paragraphs(shown, titled(titles, map(_use_row, uses), right={4}))


def history_lines(versions: Sequence[Record], width: int) -> Iterator[str]:
    latest = versions[0]
    names = dict.fromkeys(
        [paint(safe(latest["alias"]), "strong"), paint(safe(latest["record_id"]), "strong")]
    )
    yield "  ".join([*names, *([] if latest["live_until"] is None else [paint("archived", "warning")])])
    for version in versions:
        yield ""
        live = revisions(version["live_from"], version["live_until"])
        yield f"Version {version['version']}, {when(version['created_at'])}, {live}"
        if version["case"] is None:
            yield f"  {_NO_INPUT}"
            continue
        fields = {
            key: preview(value, max(40, width - 12))
            for key, value in version["case"].items()
            if key == "input" or value not in (None, {}, [])
        }
        yield from facts(fields, indent="  ")


def case_line(record: Record, dataset: Dataset) -> str:
    if record["case"] is None:
        raise InputError(lacks_input(record["alias"], dataset["input_key"]))
    mark = {CELLS_KEY: True} if record["cells"] else {}
    return document({"id": record["alias"], **record["case"], **mark}, indent=None)


def _record_row(record: Record, room: int) -> list[str]:
    case = record["case"]
    shown = [preview(case["input"], room), preview(case["expected"], room)] if case else [_NO_INPUT, ""]
    return [safe(record["alias"], 41), str(record["version"]), *shown]


def _use_row(use: Use) -> list[str]:
    names = safe(use["experiment_id"]), safe(use["name"], 40)
    return [*names, when(use["started_at"]), safe(use["status"]), str(use["revision"])]
