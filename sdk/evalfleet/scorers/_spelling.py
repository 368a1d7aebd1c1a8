"""Telling a misspelt name from another name."""

import re


def nearly(name: str, other: str) -> bool:
    """Whether two different names are likely to mean the same: they differ in case, separators or a slip a word.

    A changed digit or first letter makes another name, as in `search_v2`, or `get_user` and `set_user`.
    """
    if name == other:
        return False
    words, others = _words(name), _words(other)
    if len(words) == len(others) and all(map(_is_slip, words, others)):
        return True
    joined, other_joined = "".join(words), "".join(others)
    return sorted(words) == sorted(others) or (len(words) != len(others) and _is_slip(joined, other_joined))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _is_slip(word: str, other: str) -> bool:
    """Whether they are equal, or one letter was dropped, added or changed, or some were swapped."""
    if word == other:
        return True
    if re.sub(r"\D", "", word) != re.sub(r"\D", "", other) or max(len(word), len(other)) < 3:
        return False
    same = next(
        (i for i, (a, b) in enumerate(zip(word, other, strict=False)) if a != b), min(len(word), len(other))
    )
    rest, other_rest = word[same:], other[same:]
    changed = same > 0 and len(word) > 3 and rest[1:] == other_rest[1:]
    swapped = rest[:2] == other_rest[1::-1] and rest[2:] == other_rest[2:]
    swapped |= len(word) > 5 and same > 0 and word[-1] == other[-1] and sorted(word) == sorted(other)
    return changed or swapped or rest[1:] == other_rest or rest == other_rest[1:]
