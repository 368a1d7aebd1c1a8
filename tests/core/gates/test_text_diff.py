"""The diff of two texts."""

import difflib
import random

from evalfleet_core.gates.text_diff import hunks


def test_an_edit_gives_the_unified_diff():
    draw = random.Random(1)
    for _ in range(200):
        old = [f"line {number}" for number in range(draw.randrange(40))]
        new = old.copy()
        for edit in range(draw.randint(1, 3)):
            at = draw.randint(0, len(new))
            new[at : at + draw.randrange(3)] = [f"new {edit} {n}" for n in range(draw.randint(1, 2))]
        wanted = list(difflib.unified_diff(old, new, lineterm=""))[2:]
        assert hunks("\n".join(old), "\n".join(new)) == wanted


def test_too_many_changed_lines_to_match_are_replaced_whole():
    old, new = ("\n".join(["head", *(f"{word} {n}" for n in range(3000)), "tail"]) for word in "ab")
    lines = hunks(old, new)
    assert (lines[0], lines[1], lines[-1], len(lines)) == ("@@ -2,3000 +2,3000 @@", "-a 0", "+b 2999", 6001)


def test_a_change_that_no_line_shows_is_said():
    assert "line endings" in hunks("a\r\n", "a\n")[0]
    assert hunks(None, "a") == ["It is large, or is not text."]
