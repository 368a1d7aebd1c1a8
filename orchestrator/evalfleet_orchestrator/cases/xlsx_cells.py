"""The text of a spreadsheet cell, from the value that it stores and the format in which it shows it."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal

from evalfleet_core.base.checks import quote

_RETYPE = "Format the column as Text, and type the value again"
# Quoted and escaped text, padding, colours and locales.
_DECORATION = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]')
_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


class UnclearCell(Exception):
    """Why the cell's text cannot be known, as words that follow its name."""


def cell_text(value: object, kind: str, number_format: str | None) -> str:
    if kind == "f":
        raise UnclearCell(
            "has a formula that was never calculated. Open the file in a spreadsheet and save it"
        )
    if kind == "e":
        raise UnclearCell(f"shows the error {value}. Correct it")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format or "General")
    if isinstance(value, date | time | timedelta):
        return _moment(value, _DECORATION.sub("", number_format or "").lower())
    return re.sub(r"(?:_x000D_|\r)\n?", "\n", str(value))


def _number(value: float, number_format: str) -> str:
    if abs(value) >= 1e15:
        raise UnclearCell(f"holds {value}, but a spreadsheet keeps only 15 digits of a number. {_RETYPE}")
    number = Decimal(f"{value:.15g}")
    shown = number_format.split(";")[0]
    code = _DECORATION.sub("", shown)
    percent = "%" if "%" in code else ""
    whole, _, fraction = f"{abs(number * 100 if percent else number).normalize():f}".partition(".")
    if digits := _DIGITS.fullmatch(shown.removesuffix("%")):
        whole, fraction = whole.zfill(len(digits[1])), fraction.ljust(len(digits[2] or ""), "0")
    elif "/" in code or "00" in re.split("[.Ee]", code)[0].replace(",", ""):
        raise UnclearCell(f"holds {value}, but shows it in the format {quote(number_format)}. {_RETYPE}")
    return f"{'-' * (value < 0)}{whole}{'.' * bool(fraction)}{fraction}{percent}"


def _moment(value: date | time | timedelta, code: str) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
        clock = f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}"
        return f"{clock}:{seconds:02}" if seconds or "s" in code else clock
    if isinstance(value, time):
        if value.microsecond:
            return value.isoformat("milliseconds")
        return value.isoformat("seconds" if value.second or "s" in code else "minutes")
    if ("d" in code) != ("y" in code):
        # These are the formats that a spreadsheet gives to 1/2, 3-4 or MARCH1 as it makes dates of them.
        raise UnclearCell(f"holds the date {value:%Y-%m-%d}, but shows only a part of it. {_RETYPE}")
    if isinstance(value, datetime) and (value.time() != time() or "h" in code):
        return f"{value.date()} {_moment(value.time(), code)}"
    return value.isoformat()[:10]
