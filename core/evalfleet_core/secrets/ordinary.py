"""Telling ordinary text from a secret, with no dictionary: words, identifiers and placeholders."""

import re
from itertools import pairwise

_FOLLOWERS = {
    "b": "bcdhjlmnprstv",
    "c": "chklmnqrst",
    "d": "bcdfghjlmnprstvw",
    "f": "flrst",
    "g": "dghlmnrst",
    "h": "bdlmnrstw",
    "j": "s",
    "k": "dfghlmnprstw",
    "l": "bcdfghklmnprstvw",
    "m": "bflmnps",
    "n": "bcdfghjklmnpqrstvwz",
    "p": "cdfghlmprstw",
    "q": "l",
    "r": "bcdfghklmnprstvw",
    "s": "bcdfghklmnpqrstw",
    "t": "bcdfghlmnprstwz",
    "v": "",
    "w": "bdhlnrs",
    "x": "chpt",
    "z": "lz",
}
"""The consonants that follow each consonant in English words. Random letters soon break the rule."""
_UNSAYABLE = re.compile(r"^[^aeiouy]*$|[^aeiouy]{6}|[aeiouy]{5}|(.)\1\1|q[^ul]|[jvq]$|hh|ii|uu|yy")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_CHUNK = re.compile(r"[A-Za-z\d]+")
_VENDORS_PREFIX = re.compile(r"(sk|rk|gh[opsu]|glpat|hf|xox[a-z]|whsec)[-_]")
_ABBREVIATION_CHARS = 4
_CODE_CHARS = 6
_LONGEST_LABEL_CHARS = 20

_STAND_INS = frozenset(
    [
        "no",
        "not",
        "none",
        "null",
        "empty",
        "unset",
        "unused",
        "dummy",
        "placeholder",
        "changeme",
        "change",
        "your",
        "redacted",
        "todo",
        "xxx",
        "ollama",
        "lm",
        "studio",
        "vllm",
    ]
)
_BESIDE_STAND_INS = frozenset(
    [
        "sk",
        "api",
        "key",
        "token",
        "secret",
        "password",
        "value",
        "needed",
        "required",
        "used",
        "set",
        "me",
        "here",
        "goes",
        "local",
        "in",
        "production",
        "this",
        "test",
    ]
)
_DEFAULT_PASSWORDS = frozenset(
    [
        "administrator",
        "clickhouse",
        "development",
        "elasticsearch",
        "evalfleet",
        "localstack",
        "minioadmin",
        "password",
        "postgres",
        "postgresql",
        "production",
        "rabbitmq",
    ]
)
_LONGEST_WORD_CHARS = 9


def is_placeholder(value: str) -> bool:
    """Say whether the value stands where a key is asked for and none is needed, as `unused` does."""
    words = set(_CHUNK.findall(re.sub("x{3,}", "xxx", value.lower())))
    return value.isascii() and not words.isdisjoint(_STAND_INS) and words <= _STAND_INS | _BESIDE_STAND_INS


def is_ordinary_word(value: str) -> bool:
    """Say whether a password is one word, such as `postgres`. Longer letters may be several run together."""
    is_short_word = len(value) <= _LONGEST_WORD_CHARS and _PIECE.findall(value) == [value] and _is_word(value)
    return is_short_word or value.lower() in _DEFAULT_PASSWORDS


def is_default_password(value: str) -> bool:
    """Say whether everyone knows this password, so that it stands in Compose files and examples."""
    return value.lower() in _DEFAULT_PASSWORDS or is_placeholder(value)


def is_identifier(value: str, *, expected: bool) -> bool:
    """Say whether the value is words and numbers, as `created_at_desc` and `TENANT#42` are.

    Where an identifier is `expected`, its numbers may be long, and its words of any language.
    """
    chunks, scraps = _CHUNK.findall(value), 0
    for chunk in chunks:
        pieces = _PIECE.findall(chunk)
        if expected and len(chunk) <= (_LONGEST_LABEL_CHARS if len(pieces) == 1 else _CODE_CHARS):
            continue
        longer = [piece for piece in pieces if len(piece) > _ABBREVIATION_CHARS]
        if not all(_is_word(piece) or (expected and piece.isdigit()) for piece in longer):
            return False
        # Random text falls into many scraps, where a name has a few, as `userId` and `gsm8k` do.
        words = [piece for piece in pieces if len(piece) > 2 and _is_word(piece)]
        own = len(pieces) - sum(word == pieces[0] or not word.isupper() for word in words)
        scraps += 0 if chunk.isdigit() else min(own, 1) if len(chunk) <= _CODE_CHARS else own
    return scraps <= max(2, len(chunks) // 2) and not _VENDORS_PREFIX.match(value)


def _is_word(piece: str) -> bool:
    letters = piece.lower()
    return (
        letters.isalpha()
        and not _UNSAYABLE.search(letters)
        and all(two not in _FOLLOWERS or two in _FOLLOWERS.get(one, two) for one, two in pairwise(letters))
    )
