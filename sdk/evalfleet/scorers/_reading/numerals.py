"""Finding the numbers in folded text, and their values."""

import decimal
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

from evalfleet.scorers._reading.text import joins

CURRENCY = "[$\u00a2-\u00a5\u20a0-\u20bf]"

_LATEX = (
    (r"\{([,.])\}|(,)\\!", r"\1\2"),
    (r"\\[,;: ]|\\q?quad\b|\\thinspace\b|(?<=\d)~(?=\d)", " "),
    (r"\\!|\\(?:left|right|displaystyle|[lL]arge|bf)(?![a-z])|\^\{(?:\\text)?\{?(?:st|nd|rd|th)\}+", ""),
    (r"\\(?:pounds|euro)\b ?", "$"),
    (r"\\sim\b", "~"),
    (r"\\([$%])", r"\1"),
    (r"\\(?:(?:text|math)(?:bf|rm|it|sf|tt|normal)?|underline)\s*\{([^{}]*)\}", r"\1"),
    (r"\^\{?\\circ\}?", "\u00b0"),
    (r"\\(?:times|cdot)(?![a-z])", "\u00d7"),
    (r"(?<=\^)[{(] ?([-+]?\d+) ?[})]", r"\1"),
    (r"\\(?:s|nice)frac", r"\\frac"),
    (r"(\\[cdt]?frac) ?(\d)", r"\1{\2}"),
    (r"(\\[cdt]?frac ?\{[^{}]*\}) ?(\d)", r"\1{\2}"),
    (r"\{ ?(-?\d+) ?\\over ?(\d+) ?\}", r"{\1/\2}"),
    (r"(?<=\d) ?(?=\\[cdt]?frac)", " "),
    (r"\\[cdt]?frac ?\{ ?(-?[\d.,]+) ?\} ?\{ ?(-?[\d.,]+) ?\}", r"\1/\2"),
    (r"(\\[a-z]+)(?=[-\d])", r"\1 "),
    (r"(?:(?<=\{)|(?<=\\[(\[])) ?- (?=\d)|\{-\}", "-"),
)
_DIGITS = (
    r"(?:(?<![A-Za-z^_#])(?<!\d[-:/])[1-9]\d{0,2}(?: \d{3})+(?! ?\d|-[a-z]|,\d{3})(?:[.,]\d+)?"
    r"|\d+(?:[.,]\d+|['_]\d{3}(?!\d))*)"
)
_NUMBER = rf"""(?x)
    (?: (?P<whole>\d+) (?:[ -]|\ and\ ) (?=\d\d?/\d\d?(?![\d/]|[.,]\d)) )?
    (?P<digits> {_DIGITS.replace(" ", "[ ]")} | (?<![\w.)\]])\.\d+ )
    (?: [eE](?P<tens>[-+]?\d+)(?![a-zA-Z\d])
      | \ ?[x*\u00d7\u00b7\u22c5]\ ?10(?:\^|\*\*|(?P<tag><sup>)|(?P<bracket>\^\())(?P<times_ten>[-+]?\d+)
        (?(tag)</sup>) (?(bracket)\))
      | (?:\^|\*\*)(?P<power>[-+]?\d+(?:\.\d+)?)
      | (?:/|\ /\ |\ ?\u00f7\ ?)(?P<below>-?\d+(?:,\d{{3}}(?!\d))*(?:\.\d+)?)
    )?
"""
_SCALE = (
    r"(?i:[ -]?(hundred|thousand|lakh|million|millon|milliard|crore|billion|trillion)(?:s|e[ns]?)?\b)"
    r"| ?(bn|k\b|[\u5343\u4e07\u842c\u4ebf\u5104](?![\u514b\u7c73\u74e6]))"
)
_MONEY_SCALE = r"(?i)(k|mn|mm|m|b)\b"
_ZEROS = {
    "hundred": 2,
    "thousand": 3,
    "lakh": 5,
    "million": 6,
    "millon": 6,
    "milliard": 9,
    "crore": 7,
    "billion": 9,
    "trillion": 12,
    "k": 3,
    "m": 6,
    "mn": 6,
    "mm": 6,
    "b": 9,
    "bn": 9,
    "\u5343": 3,
    "\u4e07": 4,
    "\u842c": 4,
    "\u4ebf": 8,
    "\u5104": 8,
}
_CURRENCY_CODE = r"(?<![A-Za-z])(?:Rs\.?|RM|USD|EUR|GBP|INR|CHF|JPY|CNY|CAD|AUD)\Z"
_UNIT = (
    rf"(?i) ?(?:[%\u00b0]|{CURRENCY}|(?:[kcm]?[mgl]|kwh?|lit(?:er|re|ro)s?|met(?:er|re|ro)s?|euros?|eur)\b)"
)
_SIGN = (
    r"(?:(?P<dash>-)\(?|(?<![\d%] )\b(?i:minus|negative) |[\u8d1f\u8ca0]"
    r"|\u30de\u30a4\u30ca\u30b9|\u96f6\u4e0b"
    rf"|(?:(?<=[={{])|(?<=\A\$)|(?<=\s\$)) ?- )(?:[A-Z]{{0,2}}{CURRENCY} ?|(?:USD|EUR|GBP|CHF) ?)?\Z"
)
_CITATION = (
    r"(?<![=:] )(?<!\bis )(?<!\A)(?<![={\[])\[(?:\^|[a-zA-Z]{3,9}[ :_]{0,2})?\d{1,3}\]"
    r"|(?<![\u662f\u4e3a:])(?<!\A)\u3010\d\d?\u3011|\u3010[^\u3011]{0,80}\u2020[^\u3011]{0,80}\u3011"
    r"|<su[pb]>[^<]{0,20}</su[pb]>|\b0x[\da-fA-F]+\b|(?<=[A-Za-z]\d\u00b7)\d+"
)
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve"
_TEENS = "thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_CONTEXT = 16


class Number(NamedTuple):
    """A number in a text, from its sign to its last digit or its word of scale."""

    start: int
    end: int
    value: Decimal | None
    """None where it could be read in more than one way."""
    kind: Literal["plain", "fraction", "piece", "mark"]
    """A piece is of a date, a time, a code or a list. A mark is an exponent, a citation or a digit in a name."""


def without_latex(text: str) -> str:
    """Write the LaTeX around numbers as plain text does."""
    if "\\" in text or "{" in text:
        for pattern, plain in _LATEX:
            text = re.sub(pattern, plain, text)
    return text


def without_emphasis(text: str) -> str:
    """Leave out Markdown's bold and code marks. Between two digits, `**` is a power."""
    return re.sub(r"(?<!\d)\*\*|\*\*(?!-?\d)|`", "", text)


def arithmetic() -> decimal.Context:
    """A context in which an absurd exponent gives infinity or NaN, which equals nothing, and never raises."""
    return decimal.Context(prec=60, traps=[])


def numbers_in(text: str) -> list[Number]:
    """The numbers of a text that is folded and has no LaTeX, in order."""
    cited = {place for match in re.finditer(_CITATION, text) for place in range(*match.span())}
    found: list[Number] = []
    with decimal.localcontext(arithmetic()):
        for match in re.finditer(_NUMBER, text):
            for number in _read(text, match, match.start() in cited):
                if found and (whole := _continued(text, found[-1], number)):
                    found[-1] = whole
                else:
                    found.append(number)
    return found


def in_words(text: str) -> Decimal | None:
    """The value of a text that is an English number under a hundred, and nothing else."""
    small, tens = f"{_UNITS} {_TEENS}".split(), _TENS.split()
    first, _, second = text.lower().replace("-", " ").partition(" ")
    if first in tens and (not second or second in small[1:10]):
        return Decimal(20 + 10 * tens.index(first) + small.index(second or "zero"))
    return Decimal(small.index(first)) if first in small and not second else None


def _continued(text: str, first: Number, second: Number) -> Number | None:
    """Join the parts of a number such as `1 million 200 thousand`."""
    if not (first.value and second.value and text[first.end : second.start] in ("", " ")):
        return None
    scaled = text[first.end - 1].isalpha() and (first.end == second.start or text[second.end - 1].isalpha())
    if not scaled or not 0 < second.value.adjusted() < first.value.adjusted():
        return None
    return Number(first.start, second.end, first.value + second.value.copy_sign(first.value), "plain")


def _read(text: str, match: re.Match[str], cited: bool) -> Iterator[Number]:
    start, end = match.span()
    before, after = text[max(0, start - _CONTEXT) : start], text[end : end + _CONTEXT]
    if cited or _is_mark(before) or (len(match[0]) == 1 and re.match(r"D\b|-[a-z]+(?:ol|ene|yl)\b", after)):
        yield Number(start, end, None, "mark")
        return
    if _is_in_pieces(before, match, after):
        for piece in re.finditer(r"\d+(?:\.\d+)*", match[0]):
            value = None if re.match(r"0\d", piece[0]) else _decimal(piece[0], False)
            yield Number(start + piece.start(), start + piece.end(), value, "piece")
        return
    money = re.search(rf"{CURRENCY} ?\Z", before) is not None
    value = _value(match, measured=money or re.match(_UNIT, after) is not None)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match[0]) and re.match(r" (?:\u20ac|(?i:euros?)\b)", after):
        value = None  # Where the euro follows the amount, a point may group thousands.
    while scale := re.match(_SCALE, after) or (money and re.match(_MONEY_SCALE, after)):
        value = value and value.scaleb(_ZEROS[scale[scale.lastindex or 0].lower()])
        end += scale.end()
        after, money = text[end : end + _CONTEXT], False
    sign = re.search(_SIGN, before)
    if sign and sign[0].endswith("(") and not after.startswith(")"):
        sign = None
    if sign and not (sign["dash"] and _ends_an_operand(before[: sign.start()])):
        start, value = start - len(sign[0].lstrip()), value and value.copy_negate()
    elif re.match(r"(?: degrees|\u00b0[CF]?)? below zero", text[end : end + 2 * _CONTEXT]):
        value = value and value.copy_negate()
    elif before.endswith(" is - "):
        value = None  # That is a sign or a dash.
    yield Number(start, end, value, "fraction" if match["below"] else "plain")


def _is_mark(before: str) -> bool:
    if re.search(r"(?:\^[{( ]?[-+]?|[^\W_]_\{?|[A-Z]\d?\))\Z", before):
        return True
    return joins(before[-1:]) and not re.search(rf"{_CURRENCY_CODE}|\dx\Z", before)


def _is_in_pieces(before: str, match: re.Match[str], after: str) -> bool:
    if re.search(r"\d[/:\u00b7\u060c]\Z", before) or re.match(r"[/:\u00b7\u060c]\d", after):
        return True
    if match["below"]:
        return re.fullmatch(r"0\d.*|.*/0\d+|(?:19|20)\d\d/\d\d(?:\d\d)?", match[0]) is not None
    if "," not in match[0] or _decimal(match["digits"], False) is not None:
        return False
    is_list = match[0].count(",") > 1 or match[0].count(".") > 1
    return is_list or (before.endswith(("(", "[")) and after.startswith((")", "]")))


def _ends_an_operand(before: str) -> bool:
    """Whether a dash after this text is a hyphen, a range or a subtraction, and so no sign."""
    return joins(before[-1:]) or before.endswith(("-", ")", "]", "}", "%", "\u00b0"))


def _value(match: re.Match[str], measured: bool) -> Decimal | None:
    if (value := _decimal(match["digits"], measured)) is None:
        return None
    if tens := match["tens"] or match["times_ten"]:
        value = Decimal(f"{value:f}e{tens}")
    elif match["power"]:
        value **= Decimal(match["power"])
    elif match["below"]:
        below = Decimal(match["below"].replace(",", ""))
        if match["whole"] and value >= below:
            return None
        value = (Decimal(match["whole"] or 0) * below + value) / below
    return value if value.is_finite() else None


def _decimal(digits: str, measured: bool) -> Decimal | None:
    """Read digits and their separators. A lone comma is a decimal one only after a 0, or beside a unit."""
    if re.fullmatch(r"\d*\.?\d+", digits):
        return Decimal(digits)
    if re.fullmatch(r"(?!0)\d{1,3}(?:([,'_ ])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})(?:\.\d+)?", digits):
        return Decimal(re.sub("[,'_ ]", "", digits))
    grouped = r"(?!0)\d{1,3}(?:(?:[.' ]\d{3})+,\d+|(?:\.\d{3}){2,})|0,\d+"
    if re.fullmatch(grouped, digits) or (measured and re.fullmatch(r"\d+,\d+", digits)):
        return Decimal(re.sub("[.' ]", "", digits).replace(",", "."))
    return None
