"""Scorers of what the agent returned. Those that search an answer give 0 to an output without one."""

import decimal
import numbers
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from evalfleet._declare.scorer import Score, factory, inline
from evalfleet.scorers._declaring import amount, named, shown
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError

_NO_ANSWER = Score(False, comment='The output is not text or a number, and has none under "answer".')
# Thai, Lao, Chinese, Japanese and Korean do not set every word apart, so their letters end no word.
_LETTER = r"[^\W_\u0e00-\u0eff\u2e80-\U0010ffff]"
_NUMBER = r"(?:(?<![\w)])-[$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"

_Fact = str | float | Sequence[str | float]


@inline
def exact_match(output: Any, expected: Any) -> bool:
    """Whether `output == expected`, as Python sees it.

    So `1` equals `1.0` but not `"1"`, a tuple equals no list, and case and spaces count. A case without
    `expected` expects None.
    """
    return bool(output == expected)


@inline
def answer_contains(output: Any, expected: Any) -> bool | None:
    """Whether `output["answer"]` contains `expected["answer_contains"]`, ignoring case.

    Either side may be a plain string, and numbers are read as text. Given a list, the answer must contain
    every item. Abstains when there is nothing to look for. An output without such an answer scores 0.
    """
    wanted = expected.get("answer_contains") if isinstance(expected, Mapping) else expected
    if wanted is None or wanted in ("", []):
        return None
    parts = wanted if isinstance(wanted, list) else [wanted]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise ValueError(f"answer_contains looks for text or a list of texts, not {quote(wanted)}.")
    if (answer := answer_text(output)) is None:
        return False
    text = answer.casefold()
    return all(str(part).casefold() in text for part in parts)


def answer_text(output: Any) -> str | None:
    """The output, or its `answer`, if that is text or a number."""
    answer = output.get("answer") if isinstance(output, Mapping) else output
    return str(answer) if isinstance(answer, str | numbers.Number) else None


@factory
def required_facts(*facts: _Fact) -> Callable[..., Score | None]:
    """A scorer of the share of these facts that the answer states. Given none, it reads `expected["facts"]`.

    A fact is text, a number, or a list of wordings of which one is enough. It is found as whole words,
    ignoring case and spacing, so `12` is not in `120` or `12.5`. Abstains on a case that lists no facts.
    """
    given = _wordings(facts)

    def stated(output: Any, expected: Any = None) -> Score | None:
        wanted = given or _wordings(expected.get("facts") if isinstance(expected, Mapping) else None)
        if not wanted:
            return None
        if (answer := answer_text(output)) is None:
            return _NO_ANSWER
        text = _folded(answer)
        missing = [fact[0] for fact in wanted if not any(_states(text, wording) for wording in fact)]
        comment = f"Missing: {', '.join(map(quote, missing))}." if missing else None
        return Score((len(wanted) - len(missing)) / len(wanted), comment=comment)

    return named(stated, "required_facts", ",".join("|".join(fact) for fact in given))


def _wordings(facts: Any) -> tuple[tuple[str, ...], ...]:
    found = []
    for fact in () if facts is None else _listed(facts):
        wordings = _listed(fact)
        if not wordings or not all(
            type(item) in (str, int, float) and str(item).strip() for item in wordings
        ):
            raise InputError(f"A fact is text, a number or a list of its wordings, not {quote(fact)}.")
        found.append(tuple(shown(item) if isinstance(item, float) else str(item) for item in wordings))
    return tuple(found)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())


def _states(text: str, wording: str) -> bool:
    wording = _folded(wording)
    before = f"(?<!{_LETTER})" if re.match(_LETTER, wording[0]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, wording[-1]) else ""
    if wording[0].isdigit():
        before += r"(?<!\d\.)(?!(?<=\d,)\d{3}(?!\d))"
    if wording[-1].isdigit():
        zeros = "0*" if re.search(r"\.\d+$", wording) else ""
        after = zeros + after + r"(?!\.\d*[1-9]|,\d{3}(?!\d))"
    return re.search(before + re.escape(wording) + after, text) is not None


@factory
def matches(pattern: str | re.Pattern[str]) -> Callable[..., Score]:
    """A scorer of whether the regular expression is found anywhere in the answer, as by `re.search`."""
    return _searcher("matches", pattern, wanted=True)


@factory
def does_not_match(pattern: str | re.Pattern[str]) -> Callable[..., Score]:
    """A scorer of whether the regular expression is found nowhere in the answer."""
    return _searcher("does_not_match", pattern, wanted=False)


def _searcher(kind: str, pattern: str | re.Pattern[str], *, wanted: bool) -> Callable[..., Score]:
    source = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
    if not isinstance(source, str) or not source:
        raise InputError(f"{kind} takes a regular expression over text, not {quote(pattern)}.")
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InputError(f"{kind} cannot use the regular expression {quote(source)}: {error}.") from None

    def search(output: Any) -> Score:
        if (answer := answer_text(output)) is None:
            return _NO_ANSWER
        found = compiled.search(answer)
        return Score(
            (found is not None) == wanted,
            comment=f"Found at character {found.start() + 1}." if found else None,
        )

    added = re.RegexFlag(compiled.flags & ~re.compile(source).flags) if pattern is compiled else None
    return named(search, kind, source, added.name or "" if added else "")


@factory
def numeric(*, abs_tol: float = 0, rel_tol: float = 0) -> Callable[..., Score | None]:
    """A scorer of whether the answer's last number is within either tolerance of the expected one.

    That is `expected` or `expected["answer"]`, and `rel_tol` is a share of it. The arithmetic is decimal, so
    1.1 is within 0.1 of 1. Abstains on a case that expects nothing.
    """
    abs_tol, rel_tol = amount(abs_tol, "abs_tol"), amount(rel_tol, "rel_tol")

    def close(output: Any, expected: Any) -> Score | None:
        wanted = expected.get("answer") if isinstance(expected, Mapping) else expected
        if wanted is None or wanted == "":
            return None
        if len(targets := _numbers(answer_text(wanted) or "")) != 1:
            raise ValueError(f"numeric needs one expected number, not {quote(wanted)}.")
        if not (found := _numbers(answer_text(output) or "")):
            return Score(False, comment="The answer holds no number.")
        # Without traps, an absurd exponent gives infinity or NaN, which is close to nothing.
        with decimal.localcontext(decimal.Context(traps=[])):
            target = Decimal(targets[0])
            allowed = max(Decimal(repr(abs_tol)), Decimal(repr(rel_tol)) * abs(target))
            return Score(abs(Decimal(found[-1]) - target) <= allowed, comment=f"Read {found[-1]}.")

    labels = [f"{kind}={shown(value)}" for kind, value in (("abs", abs_tol), ("rel", rel_tol)) if value]
    return inline(named(close, "numeric", *labels))


def _numbers(text: str) -> list[str]:
    return [re.sub("[,$€£]", "", number) for number in re.findall(_NUMBER, text.replace("\u2212", "-"))]
