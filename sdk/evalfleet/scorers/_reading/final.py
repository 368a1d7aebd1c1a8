"""Choosing, among the numbers in an answer, the one that it gives as its answer."""

import decimal
import re
from decimal import Decimal
from typing import NamedTuple

from evalfleet.scorers._reading.numerals import (
    CURRENCY,
    Number,
    arithmetic,
    in_words,
    numbers_in,
    without_emphasis,
    without_latex,
)
from evalfleet.scorers._reading.statements import (
    SENTENCE_END,
    Statement,
    conclusions,
    first_sentence,
    statements,
)

_ASIDES = (
    r"\[\[\d+\]\](?=\()|\]\(https?://[^)\s]*\)|https?://\S+",
    r"(?<=[\w.%)\]]) ?(?<!\bis )(?<!\\sqrt)\[(?:\d+|[^\[\]\n=]{0,60}\d[a-z]?(?<!\[\d))\](?!\()",
    r"\((?:[A-Z][^()\d]{1,60}[ ,](?:19|20)\d\d[a-z]?[;,]? ?)+[^()]{0,20}\)",
    r"\b\d{4}-\d\d-\d\d\b|\b\d\d?[/.]\d\d?[/.]\d{4}\b|\bas of (?:\w+ )?(?:\d\d?, )?\d{4}\b",
    r"(?ims)(?<=\S) *\n[\n#* ]{0,9}(?:sources?|references?|citations?)[* ]*(?::|$).*",
    r"(?m)(?<=\n)\[\^?\d{1,3}\]:? .*",
    r"(?i)\bconfidence(?: level| score)?[*\"]*(?::| is| of)[* ]*[\d./]+",
    r"(?<=[\d%]) ?(?:\u00b1|\\pm\b|\+/-) ?[\d.]*\d",
    r"(?i)\b(?:let me know|feel free|would you like)\b[^.!?\n]*",
    r"(?i)\bto \d+ (?:decimal|significant|sig\b|d\.?p\b|s\.?f\b)",
)
"""Links, citations, dates, margins and sign-offs, whose numbers are never the answer."""
_OPENING = r"(?:[\s*_\"'`:(\[{~\u2248]|\\[(\[]|\\approx|\$)*"
_LEAD_IN = (
    rf"(?i)(?:{_OPENING}(?:about|approximately|approx\.|around|roughly|exactly|,? ?(?:therefore|of course),?|thus"
    rf"|then|indeed|just|worth|simply|actually|still|equal to|a total of|[a-z] ?=|US|USD|EUR|Rs\.?"
    rf"|{CURRENCY}(?<!\$)))*+{_OPENING}"
)
"""What may stand between "the answer is" and its number."""
_OPERATOR = r"(?:[-+*/\u00d7\u00f7x^]|times|plus|minus|divided by|(?<=% )of)"
_COMES_TO = r"[^=,;(]{0,20}(?:=|\u2248|\\approx|,? (?:which |that )?(?:is|equals|gives)|, or)\W*"
_BESIDE_THE_POINT = r"(?i)(?:\b(?:not|out of|per|than|instead of|step)|n't) \W?\Z|[a-z]-\Z"
_EXPLANATION = (
    r"(?i)[\s*#.]*(?:explanation|reason(?:ing)?|check|verif|because|this is because|here(?:'s| is)|why)"
)
_WORKING = r"(?i)=|\b(?:so|thus|therefore|hence|then|but|next|now|get|gives?|leav(?:es|ing)|left|total)\b"
_ASSERTS = rf"(?i)(?:\b(?:is|are|was|were|be|equals|costs?|takes)|[=\u2248]){_LEAD_IN[4:]}\Z"
_QUALIFIES = (
    r"(?i)\b(?:for|in|on|at|over|after|across|among|during|using|from|since|when|because"
    r"|including|to [a-z]+)\b"
)
_IN_A_FORMULA = (
    r"(?:(?:\\sqrt|sqrt|\u221a|\\?\b(?:log|ln|sin|cos|tan))[ {(]*|\\(?:[cdt]?frac|binom|overline)\{[^ ]*"
    r"|(?:pi|\u03c0|\})/|(?:\u00b1|\\pm|(?:\bis|(?<!<)\b[a-z]) ?(?:[<>]=?|[\u2264\u2265]|\\[lg]eq?)) ?)\Z"
)
_STARTS_A_FORMULA = (
    r" ?(?:\\(?:sqrt|pi|[cdt]?frac|overline)|[\u221a\u03c0]|pi\b|sqrt)|\)?\^[{(a-z]|\)\^|\.\\overline"
    r"| (?:ten|hundred|thousand|million)ths?\b"
)
_ALGEBRA = (
    r"\d(?:!|[abeinrtxyz]\b(?!-\d)|\(|\\(?:theta|alpha|beta|lambda))|\b[a-z] ?[-+*] ?\d|\d ?[-+*] ?[a-z]\b"
    r"|\d/[nxyz]\b|\b[nxyz] ?[/^]|\\[a-z]{3,}[\W_]?\d|\|"
)
_LARGER_UNIT = (
    r"(?i) ?(?:(?:years?|days?|h|hrs?|hours?|min|minutes?|ft|feet|foot|lbs?|pounds?|dollars?),?(?: and)? |')"
)
_SMALLER_UNIT = (
    r"(?i) ?(?:(?:months?|hours?|m|mins?|minutes?|s|sec|seconds?|in|inch|inches|oz|ounces?|cents?)\b|\")"
)
_COUNTED = (
    r"\b(?:is|are|were|has|have) (?!one\b)([a-z]+(?:-[a-z]+)?)"
    r"(?= (?!hundred|thousand|[a-z]+illion|dozen|or\b|to\b|and\b|point|third|quarter|[a-z]+ths\b|one|two|three|four"
    r"|five|six|seven|eight|nine)|\Z)"
)
_CONTEXT = 80
_LINE_CHARS = 2000


class Reading(NamedTuple):
    """The number that an answer gives, as written, and its value unless it could mean several."""

    written: str
    value: Decimal | None
    is_fraction: bool = False
    restated: Decimal | None = None
    """The same amount as the answer also gives it, in the way that `1/3 (about 0.33)` does."""


def final_number(answer: str) -> Reading | None:
    """The number that a folded answer gives: the boxed or stated one, else the one that it opens or ends with."""
    answer = without_latex(answer)
    for aside in _ASIDES:
        answer = re.sub(aside, " ", answer)
    with decimal.localcontext(arithmetic()):
        return next(filter(None, map(_given, conclusions(answer))), None)


def _given(text: str) -> Reading | None:
    for statement in statements(text):
        if reading := _boxed(statement.text) if statement.kind == "boxed" else _stated(statement):
            return reading
    return _named_first(text) or _last(text) or _spelt(text)


def _boxed(content: str) -> Reading:
    """A box holds one number, perhaps after its working, or else something that is no number."""
    text, unclear = without_emphasis(content).strip(), Reading(content.strip(), None)
    if not (numbers := _candidates(text)):
        return _spelt(text) or unclear
    sides = list(re.finditer(r"=|\u2248|\\approx", text))
    start = 0 if not sides or re.search(r" or | and |, ", text) else sides[-1].end()
    result = re.sub(r"(?<=[\w%] )\([^()]*\)", "", text[start:])
    if re.search(_ALGEBRA, result) or len({number.value for number in _candidates(result)}) != 1:
        return unclear
    return _reading(text, numbers, next(i for i, number in enumerate(numbers) if number.start >= start))


def _stated(statement: Statement) -> Reading | None:
    """The number after a cue, unless the cue turns out to lead into the working."""
    written = re.sub(rf"\A{_OPENING}(?<=\n)", "", statement.text)
    text = without_emphasis(written).lstrip(" :")
    sentence = re.split(SENTENCE_END, text, maxsplit=1)[0]
    rest, kind = text[len(sentence) :], statement.kind
    if not (numbers := _candidates(sentence)):
        return _spelt(sentence)
    if kind == "result" and re.search(_WORKING, text):
        return None
    if re.fullmatch(_LEAD_IN, sentence[: numbers[0].start]):
        if kind != "said" and _starts_the_working(statement, sentence, rest):
            return None
        return _leading(sentence, numbers)
    is_whole = re.match(_EXPLANATION, rest) or (kind == "said" and sentence.startswith("that "))
    return _last(first_sentence(written)) if kind == "final" or is_whole else None


def _starts_the_working(statement: Statement, sentence: str, rest: str) -> bool:
    """Whether the number after a heading opens a list of steps, a series of sums, or a line of reasoning."""
    is_below = re.match(r"\W*\n", statement.text)
    if re.match(_EXPLANATION, rest) or not (is_below or statement.kind == "headed"):
        return False
    if "=" in sentence:
        return "=" in rest
    is_list = is_below and re.match(r"1[.)] \S", sentence + rest)
    is_prose = re.match(r"\W*[\d.,]+%?(?: [a-z]+){2,} \W?\d", sentence)
    return bool(is_list or (is_prose and re.search(rf"{_WORKING}|\bmakes\b", sentence + rest)))


def _leading(text: str, numbers: list[Number]) -> Reading:
    """The number that a statement starts with, or what the sum that it starts with comes to."""
    chosen, unfinished = 0, False
    for index in range(1, len(numbers)):
        between = text[numbers[index - 1].end : numbers[index].start]
        if re.fullmatch(_COMES_TO, between):
            if unfinished:
                chosen, unfinished = index, False
        elif re.fullmatch(rf"[\s%)]*(?:[a-z]+ )?{_OPERATOR}[\s($]*", between):
            unfinished = True
        else:
            unfinished |= index == 1 and re.fullmatch(r"[%$]? (?:to|and) \W?", between) is not None
            break
    return Reading(text.strip(), None) if unfinished else _reading(text, numbers[chosen:], 0)


def _named_first(answer: str) -> Reading | None:
    """The number of an answer that gives it first, and then explains."""
    text = without_emphasis(answer[:_LINE_CHARS]).strip()
    sentence = re.split(SENTENCE_END, text, maxsplit=1)[0]
    numbers, rest = _candidates(sentence), text[len(sentence) :]
    if not numbers or not re.fullmatch(_LEAD_IN, sentence[: numbers[0].start]):
        return None
    unit = sentence[numbers[0].end :]
    if re.match(r"(?i)\W?(?: \w+)? is (?:the|my) (?:final |correct )?answer\b", unit):
        return _reading(sentence, numbers, 0)
    is_alone = len(numbers) == 1 and len(unit.split()) < 3 and ":" not in unit
    is_explained = re.match(_EXPLANATION, rest) or re.match(r"\.?\n\n(?=[A-Z])", rest)
    return _reading(sentence, numbers, 0) if is_alone and is_explained else None


def _last(answer: str) -> Reading | None:
    """The number that the last line with one stresses, or else its last that is not given in passing."""
    for line in filter(None, reversed(answer.split("\n"))):
        line = line[-_LINE_CHARS:]
        if numbers := _candidates(text := without_emphasis(line)):
            break
    else:
        return None
    if (index := _in_bold(line, numbers)) is None:
        index = len(numbers) - 1
        while index and _is_in_passing(text, numbers[index], numbers[index - 1]):
            index -= 1
        index = _asserted(text, numbers[: index + 1])
    return _reading(text, numbers, index)


def _in_bold(line: str, numbers: list[Number]) -> int | None:
    """Which number ends the line's only bold passage that has any. Bold before more working is a title."""
    found = []
    for bold in re.finditer(r"\*\*(?=\S)([^*\n]+)(?<!:)\*\*(?!:)", line):
        start = len(without_emphasis(line[: bold.start()]))
        inside = [
            i for i, each in enumerate(numbers) if each.end > start and each.start < start + len(bold[1])
        ]
        if inside and "=" not in line[bold.end() :].partition("(")[0]:
            found.append(inside[0] if "(" in bold[1] and "=" not in bold[1] else inside[-1])
    return found[0] if len(found) == 1 else None


def _asserted(text: str, numbers: list[Number]) -> int:
    """The last number, unless it only qualifies the one that its sentence gives, as in `It is $9 for 3 items`."""
    for index in reversed(range(len(numbers))):
        number = numbers[index]
        if re.search(SENTENCE_END + r"|;", text[number.end : numbers[-1].end]):
            break
        if re.search(_ASSERTS, text[max(0, number.start - _CONTEXT) : number.start]):
            following = text[number.end : numbers[min(index + 1, len(numbers) - 1)].start]
            goes_on = re.search(rf"{_WORKING}|\b(?:and|for a|in all)\b", text[number.end : numbers[-1].end])
            return index if re.search(_QUALIFIES, following) and not goes_on else len(numbers) - 1
    return len(numbers) - 1


def _candidates(text: str) -> list[Number]:
    return [
        number
        for number in numbers_in(text)
        if number.kind != "mark"
        and not re.search(_BESIDE_THE_POINT, text[max(0, number.start - 16) : number.start])
    ]


def _is_in_passing(text: str, number: Number, previous: Number) -> bool:
    """Whether the number is an ordinal before its noun, or is in brackets that explain an earlier one."""
    before, after = _around(text, number)
    if re.match(r"(?:st|nd|rd|th) [a-z]", after) and re.search(r"\b(?:in|on|of|for|after) the \Z", before):
        return not re.search(rf"{SENTENCE_END}|,", text[previous.end : number.start])
    return bool(re.search(r"(?<![\\=+*/-] )(?<![\\=+*/\w-])\([^()]*\Z", before)) and ")" in after


def _around(text: str, number: Number) -> tuple[str, str]:
    return text[max(0, number.start - _CONTEXT) : number.start], text[number.end : number.end + _CONTEXT]


def _reading(text: str, numbers: list[Number], index: int) -> Reading:
    """Read the chosen number, which has no value if it is only a part of what the text gives."""
    number, restated = numbers[index], None
    before, after = _around(text, number)
    if number.kind == "piece" or re.search(_IN_A_FORMULA, before) or re.match(_STARTS_A_FORMULA, after):
        head, tail = before.rpartition(" ")[2], after.partition(" ")[0]
        return Reading(f"{head}{text[number.start : number.end]}{tail}".rstrip("."), None)
    for other in (*numbers[max(0, index - 1) : index], *numbers[index + 1 : index + 2]):
        first, second = sorted((number, other))
        if _is_restated(text, first, second):
            restated = other.value
        elif _are_inseparable(text, first, second):
            return Reading(text[first.start : second.end], None)
    return Reading(text[number.start : number.end], number.value, number.kind == "fraction", restated)


def _is_restated(text: str, first: Number, second: Number) -> bool:
    """Whether two numbers side by side are one amount: a fraction and its decimal, or a share and its percentage."""
    link = rf"(?i)%?[$,]? ?(?:[=\u2248(]|\\approx|or|i\.e\.,?|which is){_LEAD_IN[4:]}"
    if first.value is None or second.value is None or not re.fullmatch(link, text[first.end : second.start]):
        return False
    shares = [
        value.scaleb(-2) if re.match(" ?%", text[number.end : number.end + 2]) else value
        for number, value in ((first, first.value), (second, second.value))
    ]
    if (first.kind == "fraction") == (second.kind == "fraction"):
        return shares[0] == shares[1]
    last_place = int(shares[first.kind == "fraction"].as_tuple().exponent)
    return last_place < 0 and abs(shares[0] - shares[1]) < Decimal(1).scaleb(last_place)


def _are_inseparable(text: str, first: Number, second: Number) -> bool:
    """Whether two numbers are rivals, the ends of a range, or the parts of an amount such as 2 hours 30 minutes."""
    before, link, after = _around(text, first)[0], text[first.end : second.start], _around(text, second)[1]
    if re.search(r"(?i)\bbetween \W?\Z", before):
        return re.fullmatch(r"\W? and \W?", link) is not None
    if link == "-" and re.search(_ASSERTS, before):
        return True
    if re.fullmatch(_LARGER_UNIT, link) and re.match(_SMALLER_UNIT, after):
        return True
    if (again := re.fullmatch(r"\$?(?:,| and) \$?([a-z] ?= ?)", link)) and before.endswith(again[1]):
        return first.value != second.value
    rival = re.fullmatch(
        rf"(?i)(%?)\$?,? \(?or (?:maybe |perhaps |possibly |\$?[a-z] ?= ?)?{CURRENCY}?", link
    )
    return rival is not None and first.value != second.value and bool(rival[1]) == after.startswith("%")


def _spelt(text: str) -> Reading | None:
    """A number in words, where it is all that the text says, or the only count in its one sentence."""
    words = text.strip(" \n*.!\"'")
    if len(counts := re.findall(_COUNTED, without_emphasis(words))) == 1 and not re.search(
        SENTENCE_END, words
    ):
        words = counts[0]
    return None if (value := in_words(words)) is None else Reading(words, value)
