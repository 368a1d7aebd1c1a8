"""The options with which `run` selects cases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from evalfleet_cli.commands.options import whole_number
from evalfleet_core.base.errors import InputError


def selection(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and gives the command those that were used as one argument, `selection`."""

    @click.option(
        "--tag", "tags", multiple=True, metavar="TAG", help="Run the cases that have this tag. Repeatable."
    )
    @click.option("--case", "case_ids", multiple=True, metavar="ID", help="Run this case. Repeatable.")
    @click.option(
        "--sample", type=int, callback=whole_number, metavar="N", help="Run N cases drawn at random."
    )
    @click.option(
        "--seed", type=click.IntRange(0, 2**53), metavar="S", help="Which sample to draw. The default is 0."
    )
    @click.option("--limit", type=int, callback=whole_number, metavar="N", help="Run the first N cases.")
    @functools.wraps(command)
    def gather(**given: Any) -> None:
        used = {key: sorted(set(values)) for key in ("tags", "case_ids") if (values := given.pop(key))}
        used |= {key: value for key in ("sample", "seed", "limit") if (value := given.pop(key)) is not None}
        if "seed" in used and "sample" not in used:
            raise InputError("--seed chooses a sample, so it needs --sample N.")
        command(selection=used | {"seed": used.get("seed", 0)} if "sample" in used else used, **given)

    return gather
