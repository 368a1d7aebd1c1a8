"""Arguments and options that several commands share, and the parsing of their values."""

import json
from typing import Any

import click

from evalfleet_core.base.errors import InputError

_MAX_COUNT = 2**31 - 1


def whole_number(ctx: click.Context, param: click.Parameter, value: int | None) -> int | None:
    if value is not None and not 1 <= value <= _MAX_COUNT:
        raise InputError(f"{param.opts[0]} must be {'at least 1' if value < 1 else 'smaller'}, not {value}.")
    return value


def seconds(ctx: click.Context, param: click.Parameter, value: float) -> float:
    if not value >= 0:
        raise InputError(f"{param.opts[0]} must be 0 or more seconds, not {value:g}.")
    return value


def dollars(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1e9:
        raise InputError(f"{param.opts[0]} must be US dollars above 0 and up to a billion, not {value:g}.")
    return value


def valid_text(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    try:
        (value or "").encode()
    except UnicodeEncodeError:
        raise click.BadParameter(f"{value!r} is not valid UTF-8.") from None
    return value


def parse_overrides(pairs: tuple[str, ...]) -> dict[str, Any]:
    """Read each `KEY=VALUE`, the value as strict JSON or else as text."""
    overrides = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not (key and separator):
            raise InputError(f"--set takes KEY=VALUE, such as model=candidate, not {pair!r}.")
        try:
            overrides[key] = json.loads(text)
            json.dumps(overrides[key], allow_nan=False)
        except (ValueError, RecursionError):
            overrides[key] = text
    return overrides


def one_format(as_json: bool, markdown: bool) -> None:
    if as_json and markdown:
        raise InputError("Give --json or --markdown, not both. `evalfleet show` prints the other afterwards.")


experiment = click.argument("reference", metavar="EXP", callback=valid_text)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
markdown = click.option(
    "--markdown", is_flag=True, help="Print the verdict as Markdown, for a pull request or a CI summary."
)
max_errors = click.option(
    "--max-errors",
    default="0",
    show_default=True,
    metavar="N|P%",
    help="Exit 1 if more trials than this have a failed outcome or a scorer error.",
)
detach = click.option(
    "--detach",
    is_flag=True,
    help="Leave it to the standing fleet's `evalfleet orchestrator`, and exit at once.",
)
concurrency = click.option(
    "--concurrency", type=int, callback=whole_number, metavar="N", help="Run at most N trials at once."
)
max_cost = click.option(
    "--max-cost",
    type=float,
    callback=dollars,
    metavar="USD",
    help="Pause once the agent and the scorers have spent this many US dollars in all.",
)
