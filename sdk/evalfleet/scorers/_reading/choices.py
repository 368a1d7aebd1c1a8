"""Reading a multiple-choice question's options, and which of them an answer picks."""

import json
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from evalfleet.scorers._reading.numerals import without_emphasis, without_latex
from evalfleet.scorers._reading.outputs import every_text
from evalfleet.scorers._reading.phrases import places_of
from evalfleet.scorers._reading.statements import (
    conclusions,
    first_sentence,
    is_doubted,
    is_negated,
    statements,
)
from evalfleet.scorers._reading.text import folded

Options = Mapping[str, str]
"""Each option's text by its label. It is empty where the case does not give them."""

_LABEL = r"(?P<label>[A-Za-z]|\d\d?)(?![A-Za-z\u00c0-\u024f\d+#]|[-'.][A-Za-z\d])"
_OPENING = (
    r"(?:[\s*_\"'`:$(\[{>.\u2192\u2705-]|\\[(\[]|\\boxed|(?i:options?|choices?|letter|therefore|thus|then|still|most"
    r"|(?!only|un)[a-z]{3,}ly|undoubtedly|indeed|of course|in fact|both|the(?: [a-z]+)?(?= (?:option|letter|choice))"
    r"|la|a(?= letra)|letra|opci\u00f3n)\b,?)*+"
)
"""What may stand between "the answer is" and its label."""
_CLOSING = r"[*_\"'`$)\]}>]*"
_LINK = rf"{_CLOSING}\s*(?P<link>[,(]? ?(?:or|and|&)(?: maybe| possibly| perhaps)? |[,/+])"
_GOES_ON = (
    r" (?:because|since|as|and|or|is|seems|which|given|based|due|but|for|in|here|over|rather|with|then|\()"
)
"""Words that follow the label A, and never the article."""
_PICKS = (
    r"(?i:\b(?:choose|chose|pick|select|go(?:ing)? (?:with|for)|vote|lean towards?"
    r"|(?:I'd|I would|I'll) (?:say|guess)"
    r"|my (?:choice|pick|guess) is|(?:I'll|would) answer(?: with)?"
    r"|my answer of|(?:final|correct) answer(?= ))\b|\u9009\u62e9?"
    r"|\b(?:choice|option|selection|solution|conclusion|response|correct)\"?:(?= \W?\w(?:[^\w ]|\Z))"
    r"|(?m:^(?:answer|letter) (?=\(?\w\)?\.?$))|\A(?-i:A):(?= \(?(?-i:[A-Z])\)?\.?\Z))"
)
"""Words before a label that choose it, short of calling it the answer."""
_PRAISE = (
    r"(?i: (?:is|seems|looks|(?:would|must) be) (?:also |the |my |only |most |more )*"
    r"(?:correct|right|best|answer|true|valid|accurate|appropriate|likely answer)\b"
    r"| (?:fits|satisfies|best|correctly)\b)"
)
"""Words after a label that choose it."""
_REFUSAL = (
    r"(?i)(?:\bcannot|n't|\bunable to|\bnot(?: able to)?) (?:answer|decide|choose|determine|tell|say|know|help|sure)\b"
    r"(?!.*\bbut\b)"
)
_AFFIRMS = (
    r"(?i:\b(?:is|is it|be|it's|that's|so|therefore|thus|hence|probably|definitely|think|guess|leaves|sure|answer"
    r"|correspond(?:s|ing) to|matches|supports|points to|namely)[,!]? |\A\w+[:.] )|\b[A-Z],? but "
)
_MARKED = (
    rf"(?:{_AFFIRMS})(?:(?i:option|choice) \(?|(?:(?!not\b)\w+ ){{0,4}}\((?i:option )?(?=\w\))|(?=[A-Z](?:[.,!?)]|$)))"
    r"|(?<=[a-z] )\((?i:option )?(?=[A-Z]\)\.?\Z)|\A(?:(?i:option|choice) \(?(?=\w\)?(?:[.:,]|$| [-A-Z(]))"
    r"|(?=(?!A, [a-z]+,)[A-Z](?:,| because| [(=])))"
)
"""What leads up to a label that prose affirms. Any other letter in prose is only mentioned."""
_BLAME = (
    r"(?i)[^.;\n]{0,40}?(?:\b(?:wrong|incorrect|false|not|tempting|distractor|ruled out|unlikely)\b|n't\b)"
)
_LISTED = r"(?m)^[-* ]*(?i:option )?\(?([A-Za-z]|\d\d?)(?:\)|[.:](?=\s|\Z)| -(?= ))[ *]*(.*)"
_DISMISSED = r"\A(?:is (?:wrong|incorrect|false|not)|isn't|(?i:or) )|[-:(,] ?(?i:wrong|incorrect)\b|\A[^.]* \(?[A-Z]\) "
"""The rest of a line that starts with a label, where it rejects that label or lists another."""
_SOMEONE_ELSE = r"(?i)\b(?:anyone|someone|people|students?|many|some|others)(?: \w+)? \Z"
_CONTEXT = 80
_MAX_MENTIONS = 200


def options_of(input: Any, metadata: Any) -> Options:
    """The options in a case's `choices` or `options`, in its columns A, B and so on, or in its prompt's lines."""
    for holder in (input, metadata):
        if isinstance(holder, Mapping):
            named = {str(key).lower(): value for key, value in holder.items()}
            if options := _labelled(named.get("choices") or named.get("options")):
                return options
            columns = {re.sub(r"\A(?:option|choice)[ _]?", "", key): value for key, value in named.items()}
            if options := _by_label({key: value for key, value in columns.items() if len(key) == 1}):
                return options
    prompts = (
        [field.get("content") if isinstance(field, Mapping) else field for field in input]
        if isinstance(input, list)
        else input
    )
    prompt = folded("\n".join(every_text(prompts)))
    in_a_line = re.findall(r"(?:^|\s)\(?([A-Z])\) *(.*?)(?=,? +\(?[A-Z]\)|$)", prompt, re.MULTILINE)
    return max(_in_order(re.findall(_LISTED, prompt)), _in_order(in_a_line), key=len)


def _labelled(given: Any) -> Options:
    if isinstance(given, str):
        listed = given
        given = [] if listed.startswith(("[", "{")) else listed.split("\n" if "\n" in listed else ",")
        with suppress(ValueError):
            given = json.loads(listed)
    if isinstance(given, Mapping):
        is_columns = isinstance(given.get("label"), list) and isinstance(given.get("text"), list)
        return _by_label(dict(zip(given["label"], given["text"], strict=False)) if is_columns else given)
    if not isinstance(given, list):
        return {}
    texts = [str(item.get("text") if isinstance(item, Mapping) else item).strip() for item in given]
    own = _in_order(re.findall(_LISTED, "\n".join(texts)))
    return (
        own if len(own) == len(texts) else _in_order(list(zip(string.ascii_uppercase, texts, strict=False)))
    )


def _by_label(texts: Mapping[Any, Any]) -> Options:
    return _in_order(sorted(texts.items(), key=lambda item: str(item[0]).upper().zfill(2)))


def _in_order(pairs: list[tuple[Any, Any]]) -> Options:
    """The last run of two or more options from A on, or else from 1 on. Earlier runs are a prompt's examples."""
    for labels in (string.ascii_uppercase, tuple(map(str, range(1, 100)))):
        run: dict[str, str] = {}
        last: Options = {}
        for label, text in pairs:
            if (label := str(label).upper()) == labels[0]:
                run = {}
            if len(run) < len(labels) and label == labels[len(run)] and text is not None:
                run[label] = folded(str(text)).strip()
                last = run if len(run) > 1 else last
        if last:
            return last
    return {}


def label_of(text: str, options: Options) -> str | None:
    """The label of the one option that reads so."""
    labels = [label for label, option in options.items() if _bare(option) == _bare(text)]
    return labels[0] if len(labels) == 1 else None


def _bare(text: str) -> str:
    return " ".join(text.strip(" \n*.\"'").casefold().split())


def picked(answer: str, options: Options, numbered: bool) -> frozenset[str]:
    """The labels that a folded answer picks. There are none if it refuses, hedges or only weighs the options."""
    labels = frozenset(options or (map(str, range(100)) if numbered else string.ascii_uppercase))
    answer = re.sub(r"</s>|<\|\w+\|>|</?(?:strong|em)>|<b>(?=.*</b>)|</b>", "", without_latex(answer))
    if re.search(r"(?im)^answer: (\w)\n+answer: (?!\1)\w$", answer):
        return frozenset()
    return next(filter(None, (_picked(part, options, labels) for part in conclusions(answer))), frozenset())


def _picked(answer: str, options: Options, labels: frozenset[str]) -> frozenset[str]:
    text = without_emphasis(answer).strip()
    if alone := _alone(text, labels):
        return alone
    if label := label_of(text, options):
        return frozenset([label])
    for statement in statements(text):
        sentence = first_sentence(statement.text)
        found = (
            _alone(sentence, labels)
            or _by_whole_text(statement.text, options)
            or _leading(statement.text, labels)
        )
        if found is not None:
            return found
        if found := _by_text(sentence, options):
            return found
    for verb in reversed(list(re.finditer(_PICKS, text))[-_MAX_MENTIONS:]):
        before = text[max(0, verb.start() - _CONTEXT) : verb.start()]
        if is_negated(before) or re.search(_SOMEONE_ELSE, before):
            continue
        if (found := _leading(text[verb.end() :], labels)) is not None:
            return found
    if re.search(_REFUSAL, text):
        return _heading(text, labels)
    for found in _implied(answer, text, labels, options):
        if found:
            return found if len(found) == 1 else frozenset()
    return _by_text(text, options) or _by_text(_concluding(text), options)


def _concluding(text: str) -> str:
    """The closing paragraph of an answer that has gone through the options, unless it is about another."""
    closing = text.rpartition("\n\n")[2]
    return closing if len(re.findall(_LISTED, text)) > 1 and not re.search(_LISTED, closing) else ""


def _alone(text: str, labels: frozenset[str]) -> frozenset[str]:
    """The labels of a text that says nothing else, such as `(b)`, `A, C` or `AC`."""
    items = re.findall(r"\d+|[^\W\d_]+|/", re.sub(r"\band\b", " ", text))
    if len(items) == 1 and items[0].isupper() and list(items[0]) == sorted(set(items[0])) and items[0] < "G":
        items = list(items[0]) if items[0][-1] <= "H" else items
    found = frozenset(item.upper() for item in items)
    return found if found <= labels and not re.search(r"\w(?:[.'-]\w|[+#]|[.:] \w)", text) else frozenset()


def _by_whole_text(text: str, options: Options) -> frozenset[str] | None:
    """The option that the first line is, which may start as a label does: `E. coli`, or `B cells`."""
    label = label_of(text.strip(" \n:").partition("\n")[0], options)
    return None if label is None else frozenset([label])


def _leading(text: str, labels: frozenset[str]) -> frozenset[str] | None:
    """The labels that the text starts with, none if they are rivals, or None if it starts with something else."""
    found: list[str] = []
    rivals = False
    while (match := re.match(_OPENING + _LABEL, text)) and match["label"].upper() in labels:
        label, text = match["label"], text[match.end() :]
        is_word = (
            (label.islower() or label in "AI")
            and re.match(r" +[\w\"]", text)
            and not re.match(rf"{_GOES_ON}(?!\w)", text)
        )
        if is_word or (found and re.match(rf"{_CLOSING} (?:is|are|was|would|does|has)\b", text)):
            break
        found.append(label.upper())
        if not (link := re.match(_LINK, text)):
            break
        rivals, text = rivals or "or" in link["link"] or link["link"] == "/", text[link.end() :]
    if not found:
        return None
    if len(found) == 1 and re.match(rf"{_CLOSING} (?:is (?:wrong|incorrect|not)|isn't)\b", text):
        return None
    return frozenset() if rivals and len(found) > 1 else frozenset(found)


def _implied(answer: str, text: str, labels: frozenset[str], options: Options) -> Iterator[frozenset[str]]:
    """The labels that an answer singles out without stating one, by each sign in turn, the surest first."""
    yield _mentions(text, rf"(?<![\w'-]){_LABEL}{_CLOSING}(?:,? \(?[^.,;()\n]{{1,40}}[,)])?{_PRAISE}", labels)
    lines = text.split("\n")
    if len(lines) > 1:
        yield _alone(lines[-1], labels) or _alone(lines[0], labels)
    listed = [(label.upper(), rest) for label, rest in re.findall(_LISTED, text) if label.upper() in labels]
    praised = r"(?i)(?:[-:(] ?|\bis )(?:correct|right|true)\b|[\u2705\u2713\u2714]"
    yield frozenset(label for label, rest in listed if re.search(praised, rest))
    yield _heading(text, labels)
    if len(listed) < 2:
        yield frozenset(label for label, rest in listed if not re.search(_DISMISSED, rest))
    bold = rf"\*\*(?i:option )?\(?{_LABEL}(?:[.):]|\*\*)"
    if len(listed) < 2 or len(re.findall(bold, answer)) == 1:
        yield _mentions(answer, bold, labels)
    # An answer may go through the options before it settles on one.
    closing = re.split(r"(?<=[a-z)])[.!]\s+|\n", text.rstrip(". "))[-1]
    if re.match(r"(?i)(?:so|therefore|thus|hence|th(?:is|at) leaves)\b", closing):
        yield _mentions(closing, f"(?:{_MARKED}){_LABEL}", labels) or _by_text(closing, options)
    yield _mentions(text, f"(?:{_MARKED}){_LABEL}", labels)


def _heading(text: str, labels: frozenset[str]) -> frozenset[str]:
    """The option that an answer opens with, as in `B. Paris`, unless it goes on to list the next one."""
    if (
        not (first := re.match(_LISTED, text))
        or first[1].upper() not in labels
        or re.search(_DISMISSED, first[2])
    ):
        return frozenset()
    label, rest = first[1].upper(), text[first.end() :]
    others = [other.upper() for other, _ in re.findall(_LISTED, rest) if other.upper() in labels]
    is_explained = re.match(r"(?i)\s+(?:explanation|why\b|reason)", rest)
    return frozenset([label] if not others or is_explained or others[0] < label else ())


def _mentions(text: str, pattern: str, labels: frozenset[str]) -> frozenset[str]:
    """The labels that the pattern finds, but for those that the answer denies. A rival counts as a second."""
    found = set()
    for match in list(re.finditer(pattern, text))[:_MAX_MENTIONS]:
        label, before, after = match["label"], text[: match.start("label")], text[match.end("label") :]
        is_praised = re.search(_PRAISE, match[0])
        if label.upper() not in labels or (is_praised and label.islower() and not after.startswith(")")):
            continue
        clause = re.split(r",|\bbecause\b|\bsince\b", after, maxsplit=1)[0]
        is_weighed = re.match(_BLAME, clause) or before.endswith("also be ")
        if is_doubted(before) or (is_weighed and not is_praised):
            continue
        found.add(label.upper())
        rival = re.match(rf"{_CLOSING}(?:, [A-Z])*[,.]? (?:[oO]r|and) {_OPENING}([A-Z])\b", after)
        if rival := rival or re.search(r"\b([A-Z])\)? (?:or|and) (?i:option )?\(?\Z", before[-20:]):
            found.add(rival[1])
    return frozenset(found)


def _by_text(text: str, options: Options) -> frozenset[str]:
    """The one option whose text the answer has and does not deny. `York` does not count within `New York`."""
    ends: dict[int, str] = {}
    for label in sorted(options, key=lambda label: len(options[label])):
        option = options[label].rstrip(".")
        if re.search(rf"(?i){re.escape(_bare(option))} (?:is (?:not|wrong|incorrect)|isn't)", text):
            continue
        for plain, start, end in islice(places_of(text, option, whole=True), _MAX_MENTIONS):
            if not is_negated(plain[max(0, start - _CONTEXT) : start]):
                ends[end] = label
    found = set(ends.values())
    found -= {
        a for a in found for b in found if a != b and _bare(options[b]).startswith(_bare(options[a]) + " ")
    }
    return frozenset(found if len(found) == 1 else ())
