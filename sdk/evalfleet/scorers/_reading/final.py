"""Finding where an answer says that this is its answer, and which number that is."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

from evalfleet.scorers._reading.numerals import (
    CURRENCY,
    Number,
    numbers_in,
    without_emphasis,
    without_latex,
)

_BOX = r"\\(?:boxed|fbox)\s*\{"
_SET_APART = r"(?is)<answer>((?:(?!<answer>).)*?)</answer>|(?m:^#### *([^\s]+(?: [a-z]+)?) *\Z)"
_CUE = r"""(?ix)
    (?: (?<![a-z]) (?P<final>final[ _])? (?:answers?|antwort|r\u00e9ponse|respuesta|resposta|risposta)\b
      | (?<![a-z]) (?P<final_result>final[ _])(?:result|choice)\b
      | \b(?:correct|right|best)\ (?:option|choice|letter|statement)s?\b )
    (?:\ (?:to|for)\ (?:the|this|your)\ (?:question|problem)|\ here|\ finale?|\ correcta)? [*"']*
    (?: \ (?:is|are|was|(?:would|should|must|will)\ be|ist|lautet|est|es|\u00e9|\u00e8)\b[ *]*:?
      | \ ?[:=] | \ -\  | (?=\ *\n) )
  | (?:\u7b54\u6848|\u7b54\u3048|\uc815\ub2f5)\ ?(?:[\u662f\u4e3a\u70ba\u306f\uc740]:?|:)
"""
_DOUBT = (
    r"(?i)(?:\b(?:not|never|cannot|unable|unsure|neither|nor|if|whether|unless|suppose|assume|assuming|thought"
    r"|wrong|incorrect|tempting|eliminate|rule out|rather than|instead of|between)\b|n't\b)[^.,;:!?\n]*\Z"
)
_SENTENCE_END = r"[.!?](?:[*\"')]*\s|\Z)|[\n\u3002]"
_OPENING = r"(?:[\s*_\"'`:(\[{~\u2248]|\\[(\[]|\\approx|\$)*"
_LEAD_IN = (
    rf"(?i)(?:{_OPENING}(?:about|approximately|approx\.|around|roughly|exactly|therefore,?|thus|then|indeed|just"
    rf"|simply|actually|still|equal to|[a-z] ?=|US|USD|EUR|Rs\.?|{CURRENCY}(?<!\$)))*+{_OPENING}"
)
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_ASIDES = (
    r"\]\(https?://[^)\s]*\)|https?://\S+",
    r"(?<=\S) ?\[\d{1,3}(?: ?[-,] ?\d{1,3})+\]",
    r"\((?:[A-Z][^()\d]{1,60}[ ,](?:19|20)\d\d[a-z]?[;,]? ?)+[^()]{0,20}\)",
    r"\b\d{4}-\d\d-\d\d\b|\b\d\d?[/.]\d\d?[/.]\d{4}\b",
    rf"\b(?:on|in|of|by|since|until) (?:{_MONTH} \d\d?(?:st|nd|rd|th)?,?|(?:\d\d? )?{_MONTH}) \d{{4}}\b",
    r"(?ims)(?<=\S)\s*\n[#* ]*(?:sources?|references?|citations?)[* ]*(?::|$).*",
    r"(?m)(?<=\n)\[\^?\d{1,3}\]:? .*",
    r"(?i)\bconfidence(?: level| score)?[*\"]*(?::| is| of)[* ]*[\d./]+",
)
_FORMULA = r"\d(?:!|[abeinxyz]\b)|\b[a-z] ?[-+*] ?\d|\d ?[-+*] ?[a-z]\b|\b[nxyz] ?[/^]"
_OPERATOR = r"[-+*/\u00d7\u00f7x^]"
_BESIDE_THE_POINT = r"(?i)(?:\b(?:not|out of|per|than|instead of|step)|n't) \W?\Z|[a-z]-\Z"
_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_CONTEXT = 80
_STATEMENT_CHARS = 400
_MAX_STATEMENTS = 50


class Statement(NamedTuple):
    """The text that an answer gives as its answer."""

    text: str
    kind: Literal["boxed", "final", "said"]
    """A box or a tag holds the answer and no more. After the words "final answer" or "answer", text goes on."""


class Reading(NamedTuple):
    """The number that an answer gives, as written, and its value unless it could mean several."""

    written: str
    value: Decimal | None
    is_fraction: bool = False


def statements(answer: str) -> list[Statement]:
    """The places where a folded answer states its answer: the surest first, and of those the latest."""
    found = list(_boxes(answer))
    found += [
        (match.end(), Statement(match[1] or match[2] or "", "boxed"))
        for match in re.finditer(_SET_APART, answer)
    ]
    for cue in re.finditer(_CUE, answer):
        if not is_doubted(answer[max(0, cue.start() - _CONTEXT) : cue.start()]):
            rest = answer[cue.end() : cue.end() + _STATEMENT_CHARS]
            found.append(
                (cue.end(), Statement(rest, "final" if cue["final"] or cue["final_result"] else "said"))
            )
    found.sort(key=lambda each: (each[1].kind != "said", each[0]), reverse=True)
    return [statement for _, statement in found[:_MAX_STATEMENTS]]


def is_doubted(before: str) -> bool:
    """Whether the clause that this text ends in denies, or only supposes, what comes next."""
    return re.search(_DOUBT, before[-_CONTEXT:]) is not None


def first_sentence(text: str) -> str:
    return re.split(_SENTENCE_END, text.lstrip(" \n*:"), maxsplit=1)[0]


def _boxes(answer: str) -> Iterator[tuple[int, Statement]]:
    previous_end, previous = 0, ""
    for box in re.finditer(_BOX, answer):
        depth = 1
        for brace in re.finditer("[{}]", answer[box.end() : box.end() + _STATEMENT_CHARS]):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                content = answer[box.end() : box.end() + brace.start()]
                # Boxes side by side are several answers, where a later box is a correction.
                link = re.fullmatch(r"[\s$\\()]*(or|and|,)[\s$\\()]*", answer[previous_end : box.start()])
                if previous and link:
                    content = f"{previous[-_STATEMENT_CHARS:]} {link[1]} {content}"
                previous_end, previous = box.end() + brace.end(), content
                if content.strip():
                    yield previous_end, Statement(content, "boxed")
                break


def final_number(answer: str) -> Reading | None:
    """The number that a folded answer gives: the boxed or stated one, else the one in bold, else the last."""
    answer = without_latex(answer)
    for aside in _ASIDES:
        answer = re.sub(aside, " ", answer)
    for statement in statements(answer):
        if reading := _stated(statement):
            return reading
        if statement.kind == "boxed":
            return Reading(statement.text.strip(), None)
    return _last(answer) or _in_words(answer)


def _stated(statement: Statement) -> Reading | None:
    text = (
        re.sub(rf"\A{_OPENING}(?<=\n)", "", statement.text) if statement.kind != "boxed" else statement.text
    )
    sentence = text.strip() if statement.kind == "boxed" else first_sentence(text)
    plain = without_emphasis(sentence)
    if statement.kind == "boxed" and re.search(_FORMULA, plain.rpartition("=")[2]):
        return None
    if not (numbers := _candidates(plain)):
        return _in_words(sentence)
    if re.fullmatch(_LEAD_IN, plain[: numbers[0].start]):
        rest = text[text.index(sentence) + len(sentence) :]
        is_list = "\n" in statement.text[: statement.text.index(sentence)] and re.match(
            r"[.)] \S", text.lstrip()[1:]
        )
        # "Answer:" also heads the working, which starts with a sum or a numbered step and goes on.
        if statement.kind == "said" and (is_list or ("=" in plain and "=" in rest)):
            return None
        return _leading(plain, numbers, statement.kind == "boxed")
    return None if statement.kind == "said" else _last(sentence)


def _leading(text: str, numbers: list[Number], boxed: bool) -> Reading:
    """The number that a statement starts with, or what the sum that it starts with comes to."""
    chosen, unfinished = 0, False
    for index in range(1, len(numbers)):
        between = text[numbers[index - 1].end : numbers[index].start]
        if re.fullmatch(r"[^=,;(]{0,20}(?:=|\u2248|\\approx)\W*", between):
            if unfinished:
                chosen, unfinished = index, False
        elif re.fullmatch(rf"[\s%)]*(?:[a-z]+ )?{_OPERATOR}[\s($]*", between):
            unfinished = True
        else:
            break
    others = {number.value for number in numbers[chosen:]}
    if unfinished or (boxed and len(others) > 1 and not re.search(r"[=(\u2248]|\\approx| or ", text)):
        return Reading(text, None)
    return _reading(text, numbers, chosen)


def _last(answer: str) -> Reading | None:
    closing = next((line for line in reversed(answer.split("\n")) if re.search(r"\d", line)), "")
    bold = [span for span in re.findall(r"\*\*(?=\S)([^*\n]+)\*\*(?!:)", closing) if _candidates(span)]
    # Bold that heads a line of working is a title.
    if (
        len(bold) == 1
        and not bold[0].endswith(":")
        and "=" not in closing.rpartition(bold[0])[2].split("(")[0]
    ):
        answer = bold[0]
    text = without_emphasis(answer)
    if not (numbers := _candidates(text)):
        return None
    index = len(numbers) - 1
    while index and _is_in_passing(text, numbers[index], numbers[index - 1]):
        index -= 1
    return _reading(text, numbers, index)


def _candidates(text: str) -> list[Number]:
    return [
        number
        for number in numbers_in(text)
        if number.kind != "mark"
        and not re.search(_BESIDE_THE_POINT, text[max(0, number.start - 16) : number.start])
    ]


def _is_in_passing(text: str, number: Number, previous: Number) -> bool:
    """Whether the number is in brackets that only explain an earlier one, as in `48 (6 x 8)`."""
    before = text[max(0, number.start - _CONTEXT) : number.start]
    opening = re.search(r"(?<![\\=+*/-] )(?<![\\=+*/\w-])\([^()\n]*\Z", before)
    if not opening or ")" not in text[number.end : number.end + _CONTEXT]:
        return False
    return "\n" not in text[previous.end : number.start]


def _reading(text: str, numbers: list[Number], index: int) -> Reading:
    number = numbers[index]
    before, after = (
        text[max(0, number.start - _CONTEXT) : number.start],
        text[number.end : number.end + _CONTEXT],
    )
    in_formula = re.search(
        r"(?:(?:\\sqrt|sqrt|\u221a|\\?\b(?:log|ln|sin|cos|tan))[ {(]*|\\[cdt]?frac\{[^ ]*"
        r"|(?:pi|\u03c0|\})/|\\overline\{)\Z",
        before,
    )
    if (
        number.kind == "piece"
        or in_formula
        or re.match(
            r" ?(?:\\(?:sqrt|pi|[cdt]?frac|overline)|[\u221a\u03c0]|pi\b|sqrt)|\^[{(a-z]|\.\\overline", after
        )
    ):
        around = re.search(r"\S*\Z", before), re.match(r"\S*", after)
        head, tail = (match[0] if match else "" for match in around)
        return Reading(f"{head}{text[number.start : number.end]}{tail}".rstrip("."), None)
    for first, second in zip(
        numbers[max(0, index - 1) : index + 1], numbers[max(1, index) : index + 2], strict=False
    ):
        if _is_hedge(text, first, second):
            return Reading(text[first.start : second.end], None)
    return Reading(text[number.start : number.end], number.value, number.kind == "fraction")


def _is_hedge(text: str, first: Number, second: Number) -> bool:
    """Whether two numbers are offered as rivals, and not as one amount in two forms or units."""
    if re.search(r"(?i)\bbetween \W?\Z", text[max(0, first.start - 10) : first.start]):
        return re.fullmatch(r"\W? and \W?", text[first.end : second.start]) is not None
    link = re.fullmatch(
        rf"(?i)(%?),? or (?:maybe |perhaps |possibly |[a-z] ?= ?)?{CURRENCY}?", text[first.end : second.start]
    )
    if not link or first.value == second.value or "fraction" in (first.kind, second.kind):
        return False
    return bool(link[1]) == text.startswith("%", second.end)


def _in_words(text: str) -> Reading | None:
    """A small number that is spelt out, where it is all that the text says."""
    word = text.strip(" \n*.!\"'").lower()
    return Reading(word, Decimal(_WORDS.index(word))) if word in _WORDS else None
