"""Finding a phrase in an answer: by words, whatever the case and spacing, and with numbers by value."""

import re
import unicodedata
from collections.abc import Iterator

from evalfleet.scorers._reading.numerals import CURRENCY, Number, numbers_in, without_emphasis, without_latex
from evalfleet.scorers._reading.text import folded, joins

_SHORT_WORD_LETTERS = 3
_CONTEXT = 16


def places_of(answer: str, phrase: str, *, whole: bool) -> Iterator[tuple[str, int, int]]:
    """Each place where the folded answer has the phrase: the answer without its markup, a start and an end.

    Unless `whole`, the phrase's last word may be the start of a longer one.
    """
    text, phrase = _comparable(answer, folded(phrase).strip())
    if not phrase:
        return
    wanted = numbers_in(phrase) if re.search(r"\d", phrase) else []
    found = numbers_in(text) if wanted else []
    # An exponent or a citation is no number, unless the phrase has it as one of those too.
    starts = {number.start for number in found if number.kind != "mark"}
    starts |= {version.end() for version in re.finditer(r"\b[vV](?=\d+\.\d)", text)}
    ends = {number.end for number in found}
    opens_with_number = bool(wanted) and wanted[0].start == 0
    closes_with_number = bool(wanted) and wanted[-1].end == len(phrase)
    letters = [character for character in phrase if character.isalnum()]
    pattern = re.compile(_pattern(phrase, wanted, text, found), 0 if len(letters) == 1 else re.IGNORECASE)
    position = 0
    while match := pattern.search(text, position):
        start, end = match.span()
        before, after = text[max(0, start - _CONTEXT) : start], text[end : end + _CONTEXT]
        opens = start in starts if opens_with_number else _opens(before, phrase)
        closes = end in ends and _is_unit(after) if closes_with_number else _closes(phrase, after, whole)
        if opens and closes and not (phrase.isdecimal() and _is_in_a_time(before, after)):
            yield text, start, end
        position = start + 1


def _comparable(text: str, phrase: str) -> tuple[str, str]:
    """Take the markup out of both, unless it is what the phrase looks for."""
    if "*" not in phrase and "`" not in phrase:
        text = without_emphasis(text)
    if plain := without_latex(phrase).strip():
        text, phrase = without_latex(text), plain
    return _expanded(text), _expanded(phrase)


def _expanded(text: str) -> str:
    """Write `m^2` as `m2`, and spell out the letters that have no single capital, as `ß` has none."""
    if "^" in text:
        text = re.sub(r"(?<=[^\W\d_])\^(?=\d)", "", text)
    if text.isascii():
        return text
    letters = (c.casefold() if len(c.casefold()) > 1 and c != "\u0130" else c for c in text)
    return unicodedata.normalize("NFC", "".join(letters))


def _pattern(phrase: str, wanted: list[Number], text: str, found: list[Number]) -> str:
    """The phrase as a regular expression, where each number stands for the answer's spellings of its value."""
    pattern, position = "", 0
    for number in wanted:
        spellings = {phrase[number.start : number.end]}
        if (value := _quantity(phrase, number)) is not None:
            spellings |= {text[other.start : other.end] for other in found if _quantity(text, other) == value}
            spellings |= {f"0{phrase[0]}"} if number.end == 1 and phrase[1:2] in ("", ":") else set()
        lead = phrase[position : number.start]
        pattern += _literal(lead) + (" ?" if re.match(CURRENCY, lead[-1:]) else "")
        pattern += f"(?:{'|'.join(map(re.escape, sorted(spellings, key=lambda one: (-len(one), one))))})"
        position = number.end
        # `9 kg` is also written `9kg`, and `50%` is written `50 %`.
        if unit := re.match(r"\s*(?=[^\W\d]|[%\u00b0])", phrase[position:]):
            pattern, position = pattern + r"\s*", position + unit.end()
    return pattern + _literal(phrase[position:])


def _quantity(text: str, number: Number) -> object:
    """A number's value, or None where a leading zero makes it a code, such as a postcode."""
    return None if re.match(r"0\d", text[number.start : number.end]) else number.value


def _literal(words: str) -> str:
    return r"\s+".join(map(re.escape, re.split(r"\s+", words)))


def _opens(before: str, phrase: str) -> bool:
    if phrase[0] in "$\u20ac\u00a3" and re.search(r"(?<![\w-])-\Z", before):
        return False
    if not joins(phrase[0]):
        return True
    is_contraction = re.search(r"\w'\Z", before) and re.match(r"(?:s|t|d|m|re|ve|ll)\b", phrase)
    return not (joins(before[-1:]) or is_contraction or re.search(r"(?i)\b(?:non|un)-\Z", before))


def _closes(phrase: str, after: str, whole: bool) -> bool:
    if after and unicodedata.category(after[0]).startswith("M"):
        return False  # A combining mark makes the last letter another.
    if not joins(phrase[-1]):
        return True
    if re.match(r"(?i)n?'t\b", after) or (len(phrase) == 1 and after.startswith(("++", "#"))):
        return False
    return not joins(after[:1]) or not (whole or _letters_of_last_word(phrase) <= _SHORT_WORD_LETTERS)


def _letters_of_last_word(phrase: str) -> int:
    """A code, such as `3f2a`, counts as having none, since a longer code is another one."""
    letters = 0
    for character in reversed(phrase):
        if character.isdecimal():
            return 0
        if not joins(character):
            break
        letters += character.isalpha()
    return letters


def _is_in_a_time(before: str, after: str) -> bool:
    return bool(re.search(r"(?<![\d.])\d\d?:\Z", before) or re.match(r":\d\d\b", after))


def _is_unit(after: str) -> bool:
    """Whether what follows a number leaves it whole, as `kg` or `th` does and the rest of a code does not."""
    if not joins(after[:1]):
        return True
    return (
        re.match(r"(?:[^\W\d_]{2,}|[gmslhxVWL]|(?:[kcm]?m|ft)[23])(?![^\W_])|x\d|T\d\d:", after) is not None
    )
