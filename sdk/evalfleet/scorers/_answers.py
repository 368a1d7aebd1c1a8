"""Scorers of what the agent said. Each gives 0, and says why, to an output without an answer."""

import decimal
import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from evalfleet._declare.cells import is_cell
from evalfleet._declare.scorer import Score, factory, inline, reads
from evalfleet.scorers._declaring import amount, named, shown
from evalfleet.scorers._expected import is_blank, part
from evalfleet.scorers._reading.choices import Options, label_of, options_of, picked
from evalfleet.scorers._reading.final import Reading, final_number
from evalfleet.scorers._reading.numerals import arithmetic, numbers_in, without_latex
from evalfleet.scorers._reading.outputs import every_text, written_answer
from evalfleet.scorers._reading.phrases import places_of
from evalfleet.scorers._reading.text import REASONING_TAG, folded, no_answer, read_answer, without_reasoning
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import clip

_Fact = str | float | Sequence[str | float]
_READING_CHARS = 80
_POSITION = (
    "The case expects {}, and its options have letters. If that is a position, say where they start: "
    "choice(index_from=0) or choice(index_from=1). If it is an option's text, give the letter."
)


@inline
@reads("answer_contains")
def answer_contains(output: Any, expected: Any) -> bool | Score | None:
    """Whether the answer contains `expected["answer_contains"]`, or `expected` if that is not a dict.

    It matches from the start of a word, ignoring case. Numbers, by value, and words of under four letters
    must match whole, and a single letter keeps its case. Given a list, the answer must contain every item.
    Abstains when there is nothing to look for.
    """
    wanted = part(expected, "answer_contains")
    if not (phrases := [phrase for phrase in _listed(wanted) if not is_blank(phrase)]):
        return None
    if not all(isinstance(phrase, str | int | float) for phrase in phrases):
        raise ValueError(f"answer_contains looks for text or a list of texts, not {quote(wanted)}.")
    if not (answer := read_answer(output)):
        return no_answer(output)
    return all(any(places_of(answer, str(phrase), whole=False)) for phrase in phrases)


@factory
def required_facts(*facts: _Fact) -> Callable[..., Score | None]:
    """A scorer of the share of these facts that the answer states. Given none, it reads `expected["facts"]`.

    A fact is text, a number, or a list of wordings of which one is enough. It is found as `answer_contains`
    finds it, but only as whole words, and not after "is not". Abstains on a case that lists no facts.
    """
    given = _wordings(facts)

    def stated(output: Any, expected: Any = None) -> Score | None:
        if not (wanted := given or _wordings(part(expected, "facts"))):
            return None
        if not (answer := read_answer(output)):
            return no_answer(output)
        missing = [fact[0] for fact in wanted if not any(_affirms(answer, each) for each in fact)]
        comment = f"Missing: {', '.join(map(quote, missing))}." if missing else None
        return Score((len(wanted) - len(missing)) / len(wanted), comment=comment)

    named(stated, "required_facts", ",".join("|".join(fact) for fact in given))
    return stated if given else reads("facts")(stated)


def _affirms(answer: str, wording: str) -> bool:
    """Whether the answer has the wording anywhere but straight after "is not"."""
    denial = (
        r"(?i)(?:(?:\A|[.,;:] |\b(?:is|are|was|were) |'s )not|\b(?:is|are|was|were)n't) (?:on |in |at )?\Z"
    )
    places = places_of(answer, wording, whole=True)
    return any(not re.search(denial, text[max(0, start - 24) : start]) for text, start, _ in places)


def _wordings(facts: Any) -> tuple[tuple[str, ...], ...]:
    found = []
    for fact in () if facts is None else _listed(facts):
        wordings = _listed(fact)
        if not wordings or not all(
            isinstance(item, str | int | float) and not isinstance(item, bool) and str(item).strip()
            for item in wordings
        ):
            raise InputError(f"A fact is text, a number or a list of its wordings, not {quote(fact)}.")
        found.append(tuple(shown(item) if isinstance(item, float) else str(item) for item in wordings))
    return tuple(found)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


@factory
def matches(pattern: str | re.Pattern[str]) -> Callable[..., Score]:
    """A scorer of whether the regular expression is found anywhere in the answer, as by `re.search`.

    A pattern that names `<think>`, or a character which folding would change, sees those as they were written.
    """
    compiled, labels = _compiled("matches", pattern)

    def search(output: Any) -> Score:
        if (written := written_answer(output)) is None:
            return no_answer(output)
        wants_reasoning = re.search(REASONING_TAG, compiled.pattern.replace("\\", ""))
        answer = unicodedata.normalize("NFC", written if wants_reasoning else without_reasoning(written))
        is_typographic = folded(compiled.pattern) != compiled.pattern or re.search(
            r"\\[xuUN]", compiled.pattern
        )
        if found := compiled.search((answer if is_typographic else folded(answer)).strip()):
            return Score(True, comment=f"Found at character {found.start() + 1}.")
        return Score(False) if answer.strip() else no_answer(output)

    return named(search, "matches", *labels)


@factory
def does_not_match(pattern: str | re.Pattern[str]) -> Callable[..., Score]:
    """A scorer of whether the regular expression is found nowhere in the output: in no field, and no reasoning."""
    compiled, labels = _compiled("does_not_match", pattern)

    def search(output: Any) -> Score:
        if not (texts := list(every_text(output))):
            return no_answer(output)
        answer = read_answer(output)
        if answer is not None and (found := compiled.search(answer)):
            return Score(False, comment=f"Found at character {found.start() + 1}.")
        for text in texts:
            if any(map(compiled.search, {text, unicodedata.normalize("NFC", text), folded(text)})):
                return Score(False, comment="Found in the output.")
        return Score(True)

    return named(search, "does_not_match", *labels)


def _compiled(kind: str, pattern: str | re.Pattern[str]) -> tuple[re.Pattern[str], tuple[str, str]]:
    """The pattern with its Unicode in one form, and its text and added flags for the scorer's name."""
    source = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
    if not isinstance(source, str) or not source:
        raise InputError(f"{kind} takes a regular expression over text, not {quote(pattern)}.")
    flags = pattern.flags if isinstance(pattern, re.Pattern) else 0
    try:
        compiled = re.compile(unicodedata.normalize("NFC", source), flags)
        added = re.RegexFlag(flags & ~re.compile(source, flags & re.VERBOSE).flags | flags & re.VERBOSE)
    except (re.error, OverflowError) as error:
        raise InputError(f"{kind} cannot use the regular expression {quote(source)}: {error}.") from None
    return compiled, (source, added.name or "" if added else "")


@factory
def numeric(*, abs_tol: float = 0, rel_tol: float = 0) -> Callable[..., Score | None]:
    """A scorer of whether the answer's number is within either tolerance of the expected one.

    That is `expected` or `expected["answer"]`, and `rel_tol` is a share of it. The answer's number is the one
    that it boxes or states as its answer, or else its last. The arithmetic is decimal, so 1.1 is within 0.1
    of 1. Abstains on a case that expects nothing.
    """
    abs_tol, rel_tol = amount(abs_tol, "abs_tol"), amount(rel_tol, "rel_tol")

    def close(output: Any, expected: Any) -> Score | None:
        if is_blank(wanted := part(expected, "answer")):
            return None
        target = _target(wanted)
        if target is None or target.value is None:
            raise ValueError(f"numeric needs one expected number that reads one way, not {quote(wanted)}.")
        if not (answer := read_answer(output)):
            return no_answer(output)
        if (found := final_number(answer)) is None:
            return Score(False, comment="The answer holds no number.")
        written = clip(found.written, _READING_CHARS)
        if found.value is None:
            return Score(False, comment=f"The answer gives {written}, which is not one clear number.")
        with decimal.localcontext(arithmetic()):
            allowed = max(Decimal(repr(abs_tol)), Decimal(repr(rel_tol)) * abs(target.value))
            values = [found.value, found.value if found.restated is None else found.restated]
            is_close = any(abs(value - target.value) <= allowed for value in values)
        # No decimal equals 1/3, so a fraction also equals the float that is nearest to it.
        is_exact = not (found.is_fraction or target.is_fraction or found.restated)
        is_nearest = not is_exact and float(target.value) in map(float, values)
        return Score(is_close or is_nearest, comment=f"Read {written}.")

    labels = [f"{kind}={shown(value)}" for kind, value in (("abs", abs_tol), ("rel", rel_tol)) if value]
    return inline(reads("answer")(named(close, "numeric", *labels)))


def _target(wanted: Any) -> Reading | None:
    """The expected number: the only one in the text, or the one that a worked solution boxes or ends with."""
    text = folded(str(wanted)).strip() if isinstance(wanted, str | int | float) else ""
    count = sum(number.kind != "mark" for number in numbers_in(without_latex(text)))
    return final_number(text) if count == 1 or re.search(r"\\boxed|\n#### ", text) else None


@factory
def choice(*, index_from: int | None = None) -> Callable[..., Score | None]:
    """A scorer of whether the answer picks the expected option of a multiple-choice question, and no other.

    That is `expected` or `expected["answer"]`: a label such as `B`, a list of labels that must all be picked,
    or an option's text. Where the case gives its options, the answer may name one by its text too. Abstains
    on a case that expects nothing.

    Args:
        index_from: Where `expected` is an option's position, that of the first option: 0 or 1.
    """
    if index_from is not None and (type(index_from) is not int or index_from not in (0, 1)):
        raise InputError(f"index_from is the first option's position, 0 or 1, not {quote(index_from)}.")

    def chosen(output: Any, expected: Any, input: Any = None, metadata: Any = None) -> Score | None:
        if is_blank(wanted := part(expected, "answer")):
            return None
        options = options_of(input, metadata)
        right = {label for item in _listed(wanted) for label in _labels(item, options, index_from)}
        if not (answer := read_answer(output)):
            return no_answer(output)
        numbered = min(right).isdigit()
        found = picked(answer, options, numbered)
        if numbered and not (found or options) and picked(answer, options, False):
            raise ValueError(_POSITION.format(min(right)))
        comment = f"Picked {', '.join(sorted(found))}." if found else "The answer picks no single option."
        return Score(found == right, comment=comment)

    label = "" if index_from is None else f"from={index_from}"
    return inline(reads("answer")(named(chosen, "choice", label)))


def _labels(wanted: Any, options: Options, index_from: int | None) -> list[str]:
    """The labels that an expected value names."""
    text = folded(str(wanted)).strip()
    known = list(options) or [chr(code) for code in range(ord("A"), ord("Z") + 1)]
    if text.isdecimal() and index_from is not None:
        if not 0 <= int(text) - index_from < len(known):
            raise ValueError(
                f"The case expects option {text}, but has {len(known)}, counted from {index_from}."
            )
        return [known[int(text) - index_from]]
    if re.fullmatch(r"\d\d?", text) and (text in options or not options):
        return [text]
    if (type(wanted) is int or is_cell(wanted)) and text.isdecimal() and int(text) <= len(known):
        raise ValueError(_POSITION.format(text))
    labels = re.findall(r"\w", text.upper()) if re.fullmatch(r"\(?\w[.)]?(?:(?:, ?| )\w)*", text) else []
    if labels and set(labels) <= set(known):
        return labels
    if label := label_of(text, options):
        return [label]
    if spelt := re.fullmatch(r"\(?([A-Z])[.):] .*|([A-H]{2,})", text):
        labels = list(spelt[1] or spelt[2])
    if labels and set(labels) <= set(known):
        return labels
    raise ValueError(
        f"choice expects an option's label, such as 'B', or the text of one in the case's choices, not "
        f"{quote(wanted)}.{' For a position, give index_from.' if text.isdecimal() else ''}"
    )
