"""`init`, which writes a first eval."""

import os
import shlex
from pathlib import Path

import click

from evalfleet_cli.output import answer
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import safe

_TEMPLATES = Path(__file__).parents[1] / "starter"
_EVAL, _CASES = "starter_eval.py", "starter_cases.jsonl"


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a starter eval that runs as it is.

    FOLDER is made if need be, and is the current one by default. No file is overwritten.
    """
    script, cases = folder / _EVAL, folder / _CASES
    for path in (script, cases):
        if os.path.lexists(path):
            raise InputError(f"{path} exists, so nothing was written. Move it, or name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (script, cases):
            with path.open("xb") as file:
                file.write((_TEMPLATES / f"{path.name}.txt").read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Name another folder.") from None
    lines = [
        f"Wrote {script} and {cases}. Run the eval, and look at one trial:",
        "",
        f"  evalfleet run {shlex.quote(str(script))}",
        "  evalfleet trace latest refund",
        "",
        f"Then replace `agent` in {_EVAL} with your own, and add your cases to {_CASES}.",
    ]
    answer(map(safe, lines))
