"""Arguments and options that several commands share, and the parsing of their values."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import click

from evalfleet_core.base.errors import InputError
from evalfleet_core.gates.thresholds import ScoreGate, allowed_errors, flag_of, parse_bounds

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_MAX_COUNT = 2**31 - 1


def _whole_number(ctx: click.Context, param: click.Parameter, value: int | None) -> int | None:
    if value is not None and not 1 <= value <= _MAX_COUNT:
        raise InputError(f"{param.opts[0]} must be {'at least 1' if value < 1 else 'smaller'}, not {value}.")
    return value


def must_be(wanted: str, holds: Callable[[float], bool]) -> Callable[..., float | None]:
    """Return an option's callback that refuses a number unless it `holds`."""

    def check(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
        if value is not None and not holds(value):
            raise InputError(f"{param.opts[0]} must be {wanted}, not {value:g}.")
        return value

    return check


def valid_text(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    try:
        (value or "").encode()
    except UnicodeEncodeError:
        raise click.BadParameter(f"{value!r} is not valid UTF-8.") from None
    return value


def _valid_max_errors(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None:
        allowed_errors(value, total=0)
    return value


def _score_bounds(gate: ScoreGate, help: str) -> Decorator:
    def parse(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float]:
        for pair in pairs:
            valid_text(ctx, param, pair)
        return parse_bounds(gate, pairs)

    return click.option(
        flag_of(gate), f"{gate}s", multiple=True, callback=parse, metavar="NAME=VALUE", help=help
    )


def stacked(*flags: Decorator) -> Decorator:
    """Return a decorator that adds the flags, in this order."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def gathered(name: str, **flags: Decorator) -> Decorator:
    """Return a decorator that adds the flags, and passes those that were given as the one argument `name`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            given = {key: value for key in flags if (value := arguments.pop(key)) not in (None, (), {})}
            command(**arguments, **{name: given})

        return stacked(*flags.values())(gather)

    return decorate


def max_cost(help: str) -> Decorator:
    dollars = must_be("US dollars above 0 and up to a billion", lambda usd: 0 < usd <= 1e9)
    return click.option("--max-cost", type=float, callback=dollars, metavar="USD", help=help)


def _threshold(flag: str, key: str, metavar: str, help: str) -> Decorator:
    amount = must_be("a number from 0 to 1e15", lambda value: 0 <= value <= 1e15)
    return click.option(flag, key, type=float, callback=amount, metavar=metavar, help=help)


def parse_overrides(pairs: tuple[str, ...]) -> dict[str, Any]:
    """Read each `KEY=VALUE`, the value as strict JSON or else as text."""
    texts = _by_key(pairs, "--set", "KEY=VALUE, such as model=candidate", "run both with --sweep {key}=A,B")
    return {key: _json_or_text(text) for key, text in texts.items()}


def parse_sweeps(pairs: tuple[str, ...]) -> dict[str, list[Any]]:
    """Read each `KEY=A,B`. No message quotes a value, which may be a secret."""
    texts = _by_key(pairs, "--sweep", "KEY=A,B, such as model=small,large", "list its values as {key}=A,B")
    sweep = {key: [_json_or_text(part) for part in _parts(key, text)] for key, text in texts.items()}
    for key, values in sweep.items():
        seen: dict[object, int] = {}
        for number, value in enumerate(values, 1):
            same = value if type(value) in (int, float) else json.dumps(value, sort_keys=True)
            if seen.setdefault(same, number) != number:
                raise InputError(
                    f"--sweep {key}: values {seen[same]} and {number} are the same. Give each once."
                )
    return sweep


def _by_key(pairs: tuple[str, ...], flag: str, form: str, for_several: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not (key and separator):
            raise InputError(f"{flag} takes {form}, not {pair!r}.")
        if key in texts:
            raise InputError(f"{flag} gives {key!r} twice. Keep one, or {for_several.format(key=key)}.")
        texts[key] = value
    return texts


def _json_or_text(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


def _parts(key: str, text: str) -> Iterator[str]:
    """Split at the commas that are not inside a JSON string, list or object."""
    rest, comma = text, ","
    while comma:
        rest, end = rest.lstrip(), 0
        if rest.startswith(('"', "[", "{")):
            with suppress(ValueError, RecursionError):
                end = json.JSONDecoder().raw_decode(rest)[1]
        tail, comma, after = rest[end:].partition(",")
        part, rest = (rest[:end] + tail).rstrip(), after
        is_open = (
            any(part.count(left) > part.count(right) for left, right in ("[]", "{}")) or part.count('"') % 2
        )
        if not part or (is_open and not end):
            fault = "opens a bracket or a quote, and is not JSON" if part else "is empty"
            raise InputError(
                f"--sweep {key}: a value {fault}. Write text that is empty or holds a comma as a JSON string, "
                f"""as in --sweep '{key}="a, b",""'."""
            )
        yield part


def one_format(as_json: bool, markdown: bool) -> None:
    if as_json and markdown:
        raise InputError("Give --json or --markdown, not both. `evalfleet show` prints the other afterwards.")


# Kinds of option, which take the rest of `click.option`'s arguments.
text = functools.partial(click.option, callback=valid_text)
number = functools.partial(click.option, type=int, callback=_whole_number, metavar="N")
trial = functools.partial(click.option, "--trial", type=click.IntRange(0, _MAX_COUNT), metavar="K")
error_limit = functools.partial(click.option, "--max-errors", callback=_valid_max_errors, metavar="N|P%")

experiment = click.argument("reference", metavar="EXP", callback=valid_text)
experiment_or_suite = click.argument("reference", metavar="EXP|SUITE", callback=valid_text)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
markdown = click.option(
    "--markdown", is_flag=True, help="Print the verdict as Markdown, for a pull request or a CI summary."
)
TOO_MANY_ERRORS = "Exit 1 if more trials than this have a failed outcome or a scorer error."
max_errors = error_limit(default="0", show_default=True, help=TOO_MANY_ERRORS)
gates = gathered(
    "gates",
    tolerance=_threshold(
        "--tolerance", "tolerance", "X", "Accept a score that is worse by up to X.  [default: 0]"
    ),
    per_case=click.option(
        "--per-case", is_flag=True, default=None, help="Also fail if any one case is worse by more than that."
    ),
    min_scores=_score_bounds("min_score", "Exit 1 if this score's value is lower. Repeatable."),
    max_scores=_score_bounds("max_score", "Exit 1 if this score's value is higher. Repeatable."),
    max_total_cost_usd=_threshold(
        "--max-total-cost", "max_total_cost_usd", "USD", "Exit 1 if the total cost is higher, or unknown."
    ),
    max_p90_latency_s=_threshold(
        "--max-p90-latency", "max_p90_latency_s", "SECONDS", "Exit 1 if the trials' p90 latency is higher."
    ),
)
