"""Reading the verdict in a judge's reply. A reply that leaves any doubt of it is an error."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalfleet._declare.scorer import Score
from evalfleet.scorers._reading.outputs import every_text
from evalfleet.scorers._reading.text import REASONING_TAG
from evalfleet_core.base.checks import quote
from evalfleet_core.base.values import clip

# A backslash that starts no escape of JSON's, or starts LaTeX that looks like one, as `\frac` and `\times` do.
_BACKSLASH = (
    r"(\\(?:[\\/\"]|u[0-9a-fA-F]{4}|[bf](?![a-z])"
    r"|(?!(?:times|text\w*|theta|tan|tau|to|tfrac|neq|nabla|right\w*|rho)\b)[nrt]))|\\"
)
_FENCE = r"`+|~~~+|</?\w+>"
_QUOTES = (
    r"(?i)\b(?:wrote|said|says|claim(?:s|ed)|such as|like|e\.g\.|for example|format(?: is)?|not|instead of"
    r"|if\b[^.\n]*)[ ,:`]*\Z"
)
_MAX_OBJECTS = 200


class _Found(NamedTuple):
    """A JSON object that has a choice, and where it is in a text."""

    start: int
    end: int
    verdict: dict[str, Any]


def plain_choice(choice: object) -> str:
    return str(choice).strip().casefold()


def read_verdict(reply: str, values: Sequence[tuple[str, float | None]], record: Any) -> Score:
    """The score that the reply gives. `record` is what the judge was shown, and so may have quoted."""
    verdict = _verdict(reply, [choice for choice, _ in values], record)
    if verdict is None:
        raise ValueError(f"The judge's reply is not a JSON verdict, or not just one: {clip(reply, 500)!r}")
    for known, value in values:
        if plain_choice(known) == plain_choice(verdict["choice"]):
            return Score(value, comment=verdict.get("reason"), metadata={"choice": known})
    raise ValueError(f"The judge chose {quote(verdict['choice'])}, not one of {', '.join(dict(values))}.")


def _verdict(reply: str, choices: Sequence[str], record: Any) -> dict[str, Any] | None:
    text = _after_reasoning(_escaped(reply))
    if not (found := list(_objects(text))):
        return None
    *earlier, last = found
    before, after = text[: last.start], re.sub(_FENCE, "", text[last.end :])
    if re.fullmatch(rf"\s*(?:(?:{_FENCE})[\w+-]*\s*)?", before) and not after.strip():
        return last.verdict
    # Among prose, an object may be a quotation of the agent's, or an example of the form.
    material = [*every_text(record), json.dumps(record, ensure_ascii=False)]
    quoted = [each.verdict for shown in material for each in _objects(_escaped(shown))]
    own = {plain_choice(each.verdict["choice"]) for each in earlier if each.verdict not in quoted} - {"..."}
    choice = plain_choice(last.verdict["choice"])
    is_set_apart = re.search(
        rf"(?:\A|[\n:.!]|\b(?:verdict|answer) is)[ *]*(?:(?:{_FENCE})[\w+-]* *)?\Z", before[-80:]
    )
    concludes = "reason" in last.verdict and not after.strip(" \n.*")
    stands_apart = (is_set_apart or concludes) and not re.search(_QUOTES, before[-120:])
    goes_on = re.match(r"[ .*]*[^\s.*]", after) or re.search(r"(?i)\{|\"choice", after)
    rivals = (re.escape(other) for other in choices if plain_choice(other) != choice)
    retracts = re.search(rf"(?i)(?<!\w)(?:{'|'.join(rivals)})(?!\w)", after)
    if last.verdict in quoted or own - {choice} or not stands_apart or goes_on or retracts:
        return None
    return last.verdict


def _escaped(text: str) -> str:
    return re.sub(_BACKSLASH, lambda match: match[1] or "\\\\", text)


def _after_reasoning(text: str) -> str:
    """What follows the reasoning. A tag within a verdict is part of its reason."""
    objects = list(_objects(text))
    tags = [
        tag
        for tag in re.finditer(REASONING_TAG, text)
        if not any(each.start < tag.start() < each.end for each in objects)
    ]
    if closing := [tag for tag in tags if tag[1]]:
        return text[closing[-1].end() :]
    return "" if tags and not text[: tags[0].start()].strip() else text


def _objects(text: str) -> Iterator[_Found]:
    decoder, end = json.JSONDecoder(strict=False, object_pairs_hook=_fields), 0
    for count, opening in enumerate(re.finditer(r"\{\s*\"", text)):
        if count == _MAX_OBJECTS:
            return
        if opening.start() < end:
            continue
        try:
            value, end = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        if "choice" in value:
            yield _Found(opening.start(), end, value)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len({plain_choice(value) for key, value in pairs if key.lower() == "choice"}) > 1:
        raise ValueError("two choices")
    return {key.lower(): value for key, value in pairs}
