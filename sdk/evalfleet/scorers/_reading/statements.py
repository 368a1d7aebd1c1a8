"""Finding where an answer says that this is its answer."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

SENTENCE_END = r"(?<!\bp)(?<!approx)[.!?](?:[*\"')]*\s|\Z)|[\n\u3002]"

_BOX = r"\b(?:boxed|fbox|framebox)\s*\{(?!(?i:(?:your |final )*answer|\.\.\.)\})"
_SET_APART = r"(?is)<(?P<tag>(?:final_)?answer|choice)>(?P<held>.{0,400}?)</(?P=tag)>"
_HASHES = r"(?m)^#### *(?P<held>(?!\d+[.)] )[^\sa-zA-Z]+(?: [a-z]+)?|[A-Z]) *$"
_CUE = r"""(?ix)
    (?: (?<![a-z]) (?P<final>final[ _])? (?:answers?(?:_[a-z]+)?|ans|antwort|r\u00e9ponse|respuesta|resposta|risposta
            |\u043e\u0442\u0432\u0435\u0442)\b
      | (?<![a-z]) (?P<final_result>final[ _])(?:result|choice|value|total)\b
      | \b(?:correct|right|best)\ (?:option|choice|letter|statement)s?\b
      | (?P<result>\bthe\ result|(?m:^)[*\#\ ]*result)\b )
    (?: \ (?:to|for|among)\ [^.:?\n]{1,60}?(?=\ is\b) | \ \([^()\n]{1,30}\) | \ here | \ finale?
      | \ corr?ec?ta )? [*"']*
    (?: (?:,\ [a-z]+,)? \ (?:is|are|was|equals|remains|(?:would|should|must|will|(?:has|seems|appears)\ to)\ be
            |ist|lautet|est|es|\u00e9|\u00e8)\b[ *]*:?
      | 's\b | (?<=\bans)\. | \ ?[:=\u2192] | \ -\  | (?=\ *\n) )
  | (?:\u7b54\u6848?|\u7b54\u3048|\u6b63\u89e3|\u6b63\u786e\u9009\u9879|\uc815\ub2f5)
    \ ?(?:[\u662f\u4e3a\u70ba\u306f\uc740]:?|:)
"""
_CLAUSE = r"(?:(?!\b(?:but|so|then|therefore|and the)\b| - )[^.,;:!?\n])*\Z"
_NEGATION = r"(?:\b(?:not|never|cannot|unable|neither|nor|refuse|decline)|n't)\b"
_DOUBTS = (
    rf"{_NEGATION}(?: (?:be|to|go with|pick|select|option|choice|the|an?|really))*\W*\Z",
    rf"{_NEGATION}(?: \w+)? (?:think|believe|sure|certain|clear|true|tell|say|know|mean|decide|choose)\b{_CLAUSE}",
    r"\b(?:if|whether|unless|unsure|suppose|assum(?:e|ing)|thought|(?<!no )(?<!\ba )doubt"
    rf"|(?:might|may) (?:think|say|guess))\b{_CLAUSE}",
    r"\b(?:eliminate|rule out|rather than|instead of|between|unlike)(?: \w+ (?:and|or))?(?: option)?\W*\Z",
    r"\b(?:wrong|incorrect|tempting|intuitive|naive|(?<!most )common|other|your|previous|earlier|initial|original) \Z",
)
_RETRACTION = (
    r"(?i)\b(?:no,? wait|wait[,.!]? (?:no|actually)|actually,? (?:no|wait)|on second thoughts?|scratch that"
    r"|I made (?:a mistake|an error))[,.:!]|\bcorrection\W?\W?:|[.!] actually,? (?=it(?:'s| is| should be) )"
)
_NEXT_QUESTION = r"\n(?:Q|Question|Problem):"
_CONTEXT = 80
_STATEMENT_CHARS = 400
_MAX_STATEMENTS = 50


class Statement(NamedTuple):
    """The text that an answer gives as its answer."""

    text: str
    kind: Literal["boxed", "final", "said", "headed", "result"]
    """A box or a tag holds the answer and no more. Text goes on after "final answer" and "the answer is", after
    the heading "Answer:", which may head the working too, and after "the result", which may be a step's."""


def conclusions(answer: str) -> list[str]:
    """The parts of an answer to read, in turn: what follows a change of mind, and then all of it.

    A base model runs on into questions of its own making, which are left out.
    """
    for question in list(re.finditer(_NEXT_QUESTION, answer))[:2]:
        stated = statements(answer[: question.start()])
        if any(
            each.kind in ("boxed", "final", "said") or re.fullmatch(r"\s*\S.*\s*", each.text)
            for each in stated
        ):
            answer = answer[: question.start()]
            break
    retractions = list(re.finditer(_RETRACTION, answer))
    return [answer[retractions[-1].end() :], answer] if retractions else [answer]


def statements(answer: str) -> list[Statement]:
    """The places where a folded answer states its answer: the surest first, and of those the latest."""
    found = list(_boxes(answer))
    for pattern in (_SET_APART, _HASHES):
        found += [(match.end(), Statement(match["held"], "boxed")) for match in re.finditer(pattern, answer)]
    for cue in list(re.finditer(_CUE, answer))[-_MAX_STATEMENTS:]:
        if is_doubted(answer[max(0, cue.start() - _CONTEXT) : cue.start()]):
            continue
        rest = answer[cue.end() : cue.end() + _STATEMENT_CHARS]
        if cue["final"] or cue["final_result"]:
            found.append((cue.end(), Statement(rest, "final")))
        elif cue["result"]:
            found.append((cue.end(), Statement(rest, "result")))
        else:
            found.append((cue.end(), Statement(rest, "said" if re.search(r"\w \w", cue[0]) else "headed")))
    doubt = {"boxed": 0, "final": 0, "said": 1, "headed": 1, "result": 2}
    found.sort(key=lambda each: (doubt[each[1].kind], -each[0]))
    return [statement for _, statement in found[:_MAX_STATEMENTS]]


def is_doubted(before: str) -> bool:
    """Whether the clause that this text ends in denies, or only supposes, what comes next."""
    return re.search("|".join(_DOUBTS), before[-_CONTEXT:], re.IGNORECASE) is not None


def is_negated(before: str) -> bool:
    """Whether that clause is doubted, or has any negation at all."""
    return is_doubted(before) or re.search(_NEGATION + _CLAUSE, before[-_CONTEXT:], re.IGNORECASE) is not None


def first_sentence(text: str) -> str:
    return re.split(SENTENCE_END, text.lstrip(" \n*:"), maxsplit=1)[0]


def _boxes(answer: str) -> Iterator[tuple[int, Statement]]:
    previous_end, previous = 0, ""
    for box in list(re.finditer(_BOX, answer))[-_MAX_STATEMENTS:]:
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
