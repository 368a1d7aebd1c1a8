"""Putting text into the form in which scorers compare it."""

import re
import unicodedata
from typing import Any

from evalfleet.scorers._declaring import Noted
from evalfleet.scorers._reading.outputs import written_answer

REASONING_TAG = r"(?<!`)(?:<|\[(?=/?THINK\])|\u25c1)(/?)(?i:think(?:ing)?) *[>\]\u25b7]"

# Before NFKC, which would run these into a number: 10² into 102, and 1½ into 11/2.
_BEFORE = (
    ("(^|\\s)\u207b(?=[0-9])", r"\1-"),
    ("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+", r"^\g<0>"),
    ("(?<=\\d)[\u2080-\u2089]+", r"_\g<0>"),
    ("(?<=\\d)[\u00bc-\u00be\u2150-\u215e]|[\u2122\u2120]", r" \g<0>"),
    ("\\^([\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+\u2044)", r" \1"),
    ("(?<=[0-9])\uff0c(?=[0-9])", ", "),
    ("((?m:^)|[=:({] ?|\\b[a-z]{2,} )\u2212\\s(?=\\d)", r"\1-"),
    ("(?<=[a-z])\u2014(?=\\d)", " - "),
    ("\u00b4", "'"),
    ("\u00ba", "\u00b0"),
)
_AFTER = (
    (r"[\u2018-\u201b\u2032\u2039\u203a\u02bc]", "'"),
    (r"[\u201c-\u201f\u00ab\u00bb]", '"'),
    (r"[\p{Dash}\u02d7\u2796]", "-"),
    (r"[\u2044\u2215]", "/"),
    (r"\u066b", "."),
    (r"\u066c", ","),
    (r"\p{Zs}", " "),
    (r"[\p{Zl}\p{Zp}\x85]", "\n"),
    (r"\p{Default_Ignorable_Code_Point}", ""),
)


def read_answer(output: Any) -> str | None:
    """The output's answer, folded and trimmed and without its reasoning, or None if it has none."""
    written = written_answer(output)
    return None if written is None else folded(without_reasoning(written)).strip()


def no_answer(output: Any) -> Noted:
    """The 0 of an output whose answer is missing or empty, with the reason."""
    if (written := written_answer(output)) is not None:
        why = "it holds only reasoning" if re.search(REASONING_TAG, written) else "its text is empty"
    elif output is None:
        why = "it is None. Does the task return its answer?"
    else:
        why = f'this {type(output).__name__} is no text, number or message, and has none under "answer"'
    return Noted(False, comment=f"The output has no readable answer: {why}{'' if why[-1] == '?' else '.'}")


def without_reasoning(text: str) -> str:
    """Leave out `<think>` blocks. A chat template may have taken the opening tag, and a token limit the closing."""
    first, *rest = re.split(REASONING_TAG, text)
    kept, thinking = [first], False
    for closes, following in zip(rest[::2], rest[1::2], strict=True):
        if closes:
            kept = [*kept, following] if thinking else [following]
        thinking = not closes
    return "\n".join(kept)


def folded(text: str) -> str:
    """Normalize Unicode, and make typographic quotes, dashes and spaces plain. Case and lines are kept."""
    if text.isascii():
        return text.replace("\r\n", "\n")
    import regex

    for pattern, plain in _BEFORE:
        text = re.sub(pattern, plain, text)
    text = unicodedata.normalize("NFKC", text)
    for pattern, plain in _AFTER:
        text = regex.sub(pattern, plain, text)
    return text.replace("\r\n", "\n")


def joins(character: str) -> bool:
    """Whether it is a digit, or part of a word in a script that sets every word apart with spaces."""
    if character.isascii():
        return character.isalnum()
    import regex

    # Korean has spaces, but writes its particles onto the word before them.
    unspaced = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Tibetan}\p{Yi}\p{Line_Break=SA}]"
    return character.isdecimal() or regex.match(rf"(?!{unspaced})[\p{{L}}\p{{M}}]", character) is not None
