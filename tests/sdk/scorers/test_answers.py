import dataclasses
import random
import re
import string
import unicodedata
from decimal import Decimal

import pytest

from evalfleet import scorers
from evalfleet._declare.cells import from_cells


@pytest.mark.parametrize(
    ("answer", "facts", "value"),
    [
        ("Ships  on\nMONDAY.", ["on monday", "free"], 0.5),
        ({"answer": "in a week"}, [["7 days", "a week"]], 1),
        ("120, 12.5, 1.12, 12,000 or A12", [12], 0),
        ("1,200", [200], 0),
        ("$12.00, or 3.50.", [12, "$12", 3.5, 12.0], 1),
        ("rooms 11,12,13", [12], 1),
        ("unpaid cafés", ["paid", "café"], 0),
        ("明日東京へ12日に", ["東京", 12], 1),
        ("It\u2019s C++ (new)", ["it's", "c++ (new)"], 1),
        (None, ["none"], 0),
        ("Not Monday. It isn't free, and is not on Friday.", ["Monday", "free", "Friday"], 0),
        ("Not only Monday: it is not free, and we can't refund it.", ["Monday", "not free", "refund"], 1),
    ],
)
def test_required_facts(answer, facts, value):
    assert scorers.required_facts(*facts)(answer).value == value
    assert scorers.required_facts()(answer, {"facts": facts}).value == value
    assert scorers.required_facts()(answer, {"facts": []}) is None


def test_patterns():
    for output, found in [("ref AB-12.", True), ({"answer": "x\nAB-3"}, True), ("ab-12", False), ("", False)]:
        assert scorers.matches(r"AB-\d")(output).value is found
        assert scorers.does_not_match(r"AB-\d")(output).value is not found
    assert scorers.matches(re.compile("ab", re.I))("AB").value
    assert scorers.does_not_match("secret")({"text": "secret"}).value is False


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        ({"answer": "It SHIPPED."}, {"answer_contains": "shipped"}),
        ("STRASSE 5", "straße"),
        ("Straße 5", "STRASSE"),
        ("\u0130stanbul", "istanbul"),
        ("ΟΔΟΣ", "οδος"),
        ("It was refunded.", "refund"),
        ("No, sorry.", "no"),
        ("The answer is (B).", "B"),
        ("Take vitamin c", "Vitamin C"),
        ("It is Bob's.", "Bob"),
        ("status_ok", "ok"),
        ("l'eau", "eau"),
        ("a and b", ["a", "b"]),
        ("Accra", "Accra "),
        ("A creme\u0301e", "crem\u00e9e"),
        ("A crem\u00e9e", "creme\u0301e"),
        ("\ufb01nal", "final"),
        ("\uff21\uff22\uff23", "abc"),
        ("re\u00adfund\u200b", "refund"),
        ("We won\u2019t refund it.", "won't"),
        ("We won't refund it.", "won\u2019t"),
        ("He said \u201cyes\u201d", '"yes"'),
        ("well\u2011known", "well-known"),
        ("New\nYork", "New York"),
        ("It has **shipped** now", "has shipped"),
        ("**Total**", "**Total**"),
        ("```python\n", "```"),
        ("Done \u2714\ufe0f", "\u2714"),
        ("IBM\u2122", "IBM"),
        ("東京都に行く", "京都"),
        ("我用Python写", "python"),
        ("ไปกรุงเทพมหานคร", "กรุงเทพ"),
        ("서울입니다", "서울"),
        ("ខ្ញុំទៅភ្នំពេញថ្ងៃនេះ", "ភ្នំពេញ"),
        ("कमल आया", "कमल"),
        ("It is 0", {"answer_contains": 0}),
        ("It is 1,250.", 1250),
        ("It is 1250.", "1,250"),
        ("It is $1,250.00.", "$1250"),
        ("It is 20.", 20.0),
        ("It is 20.0", 20),
        ("It is \u22127.", -7),
        ("It is 0.5", "1/2"),
        (r"\frac{1}{2}", 0.5),
        ("1.5 million people", 1500000),
        ("9\u00a0kg", "9 kg"),
        ("9kg", "9 kg"),
        ("9 kg", "9kg"),
        ("9kg", 9),
        ("the 12th", 12),
        ("50 %", "50%"),
        ("48 m\u00b2", "48 m^2"),
        ("48m\u00b2", 48),
        ("H\u2082O", "H2O"),
        ("refund of 1,250 dollars", "refund of 1250 dollar"),
        ("pages 10\u201312", 12),
        ("pages 10\u201312", "10-12"),
        ("Order AB-12", 12),
        ("Order AB-12", "AB-12"),
        ("Order #4471", "4471"),
        ("No.5", 5),
        ("On 2024-01-05T10:00", "2024-01-05"),
        ("On 12/05/2024", 2024),
        ("On 3/4/2024", "3/4"),
        ("At 10:30:00", "10:30"),
        ("At 10:30am", "10:30"),
        ("Season 2023/2024", 2023),
        ("Call 555 123 4567", "555 123 4567"),
        ("Call 555-123-4567", "4567"),
        ("Zip 02134", "02134"),
        ("Version 1.2.3.", "1.2.3"),
        ("Version v1.2.3.", "1.2.3"),
        ("Host 10.0.0.1:80", "10.0.0.1"),
        ("id 550e8400-e29b-41d4", "550e8400-e29b-41d4"),
        ("[1, 2, 3]", 2),
        ("As shown [1].", "[1]"),
        ("2,5 Liter", "2,5"),
        ("1920x1080", 1080),
        ("On May 05", 5),
        ("At 09:00", "9:00"),
        ("$ 5", "$5"),
        ("Use the `<think>` tag", "tag"),
        ("It is true.", True),
        (42, "42"),
        ("<think>No.</think>Kumasi", "Kumasi"),
    ],
)
def test_an_answer_contains(answer, wanted):
    assert scorers.answer_contains(answer, wanted) is True


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        ("The answer is C.", "A"),
        ("It is a cat.", "A"),
        ("I do not know.", "no"),
        ("Nothing, not now.", "no"),
        ("Yesterday", "yes"),
        ("That is incorrect.", "correct"),
        ("It is non-refundable.", "refundable"),
        ("I can't.", "can"),
        ("You shouldn\u2019t.", "should"),
        ("It's done", "s"),
        ("C++", "C"),
        ("A1", "A"),
        ("Plan Bravo", "plan B"),
        ("não", "o"),
        ("привет", "вет"),
        ("cafe\u0301", "cafe"),
        ("कमला आई", "कमल"),
        ("a and b", ["a", "c"]),
        *(
            (text, 12)
            for text in ("125", "-12", "\u221212", "312", "12.5", "0.12", "12,000", "1,012", "A12", "12A")
        ),
        *(
            (text, 12)
            for text in ("12/13", "5/12", "12 million", "12e3", "x^12", "See [12].", "12 500", "-$12")
        ),
        ("It is -7.", "7"),
        ("答案是-7", 7),
        ("It is 7.", -7),
        ("pages 10-12", -12),
        ("-$15", "$15"),
        ("$150", "$15"),
        ("19 kg", "9 kg"),
        ("2,5 Liter", 5),
        ("10\u00b2", 102),
        ("1\u00bd", 11),
        ("CO\u2082", 2),
        ("Order AB-123", "AB-12"),
        ("B123", "B12"),
        ("At 12:30", 30),
        ("[THINK]Accra[/THINK]Kumasi", "Accra"),
        ("hash 3f2abcd1", "3f2abcd"),
        ("Zip 2134", "02134"),
        ("Version 1.2.3", "1.2"),
        ("Total", "**Total**"),
        ("<think>Accra, perhaps? No.</think>Kumasi", "Accra"),
        ("Accra, perhaps? No.</think>Kumasi", "Accra"),
        ("<THINK>a</THINK>Kumasi<thinking>Accra</thinking>", "Accra"),
        ("Kumasi <think>or Accra", "Accra"),
    ],
)
def test_an_answer_does_not_contain(answer, wanted):
    assert scorers.answer_contains(answer, wanted) is False
    if not isinstance(wanted, list):
        assert scorers.required_facts(wanted)(answer).value == 0


def test_a_phrase_matches_from_the_start_of_a_word_in_any_spaced_script():
    rng = random.Random(15)
    alphabets = [string.ascii_lowercase, "àéîõüçñ", "абвгдежз", "αβγδεζηθ", "אבגדהוזח", "कखगघचछजझ"]
    for _ in range(600):
        letters = rng.choice(alphabets)
        word, extra = "".join(rng.choices(letters, k=rng.randint(1, 7))), rng.choice(letters)
        left, right = (
            rng.choice(["", "1 ", "(", "\u201c", "\u2014", "**", "是"]),
            rng.choice(["", ".", ")", "\u00a0", "。"]),
        )
        form = rng.choice(["NFC", "NFD"])
        for text, contained, stated in [
            (word, True, True),
            (word.upper(), len(word) > 1 or word == word.upper(), len(word) > 1 or word == word.upper()),
            (word + extra, len(word) >= 4, False),
            (extra + word, len(word) >= 4 and len(set(extra + word)) == 1, False),
            (word + "\u0332", False, False),
        ]:
            answer = unicodedata.normalize(form, left + text + right)
            assert scorers.answer_contains(answer, word) is contained, (answer, word)
            assert scorers.required_facts(word)(answer).value == stated, (answer, word)


@pytest.mark.parametrize("expected", [None, "", " ", [], {}, {"tools": []}, {"answer_contains": None}])
def test_nothing_to_look_for_is_an_abstention(expected):
    for scorer in (scorers.answer_contains, scorers.numeric(), scorers.choice(), scorers.required_facts()):
        assert scorer(None, expected) is None


@pytest.mark.parametrize(
    ("scorer", "key"),
    [
        *(
            (scorers.answer_contains, key)
            for key in ("answer_contain", "answerContains", "anwser_contains", "contains")
        ),
        *((scorers.required_facts(), key) for key in ("fact", "Facts", "required_facts")),
        *((scorers.tool_recall, key) for key in ("tool", "tools ", "tool_calls")),
        (scorers.numeric(), "answers"),
        (scorers.choice(), "awnser"),
    ],
)
def test_a_misspelt_key_is_an_error(scorer, key):
    with pytest.raises(ValueError, match=f"has the key '{key}', and the scorer reads"):
        scorer("a", {key: "a"})


@pytest.mark.parametrize(
    ("output", "why"),
    [
        (None, "it is None"),
        ({"other": "1"}, "this dict"),
        (["1"], "this list"),
        (" ", "empty"),
        ("<think>1", "only reasoning"),
    ],
)
def test_an_output_without_an_answer_says_so(output, why):
    for score in (
        scorers.answer_contains(output, "1"),
        scorers.required_facts("1")(output),
        scorers.matches("1")(output),
        scorers.numeric()(output, 1),
        scorers.choice()(output, "A"),
    ):
        assert score.value == 0 and "no readable answer" in score.comment and why in score.comment
    assert not scorers.answer_contains(output, "1")


@pytest.mark.parametrize(
    ("output", "expected", "value"),
    [
        (1, 1.0, True),
        ("1", 1, False),
        (5, "5", False),
        ("a", "A", False),
        ("a ", "a", False),
        ("x\u00b2", "x2", False),
        ((1,), [1], False),
        ("creme\u0301e", "crem\u00e9e", True),
        ({"e\u0301": ["e\u0301"]}, {"\u00e9": ["\u00e9"]}, True),
        ("B", ["B"], True),
        (2, [1, 2], True),
        ("e\u0301", ["a", "\u00e9"], True),
        ("C", ["A", "B"], False),
        (["B"], ["A", "B"], False),
        (["A", "B"], ["A", "B"], True),
        ({"answer": "B"}, "B", False),
        ({"role": "assistant", "content": "B"}, "B", True),
        (None, [None], False),
        ("", "", True),
        (0, 0, True),
    ],
)
def test_exact_match(output, expected, value):
    assert bool(scorers.exact_match(output, expected)) is value


def test_exact_match_never_matches_none_and_explains_a_clash_of_types():
    assert scorers.exact_match(None, None) is None and scorers.exact_match("a", None) is None
    assert scorers.exact_match(5, "5").comment == "The output is int, and expected is text."


@pytest.mark.parametrize(
    ("cell", "equal", "unequal"),
    [
        ("5", [5, 5.0, "5", Decimal(5)], [6, "5.0", True, [5]]),
        (" 4.50", [4.5], [4, "4.5"]),
        ("0.1", [0.1, Decimal("0.1")], [0.11]),
        ("-1,250", [-1250], [1250, -1.25]),
        ("1E+3", [1000], [1]),
        ("9007199254740993", [9007199254740993], [9007199254740992]),
        ("TRUE", [True, "TRUE"], [False, "true", 1]),
        ("false", [False], [True, None, 0, ""]),
        ("2,5", ["2,5"], [25, 2.5]),
        ("nan", ["nan"], [float("nan")]),
    ],
)
def test_a_cell_equals_what_it_spells(cell, equal, unequal):
    with from_cells(cell):
        assert [output for output in equal + unequal if scorers.exact_match(output, cell)] == equal


def test_a_pattern_reads_the_folded_answer_unless_it_names_what_folding_changes():
    assert scorers.matches(r"^won't pay 9 kg$")("<think>x</think> won\u2019t pay 9\u00a0kg\n").value
    assert scorers.matches("\u2014")("a\u2014b").value and not scorers.matches("\u2014")("a-b").value
    assert not scorers.matches(r"^[\x00-\x7f]+$")("a\u2014b").value
    assert scorers.matches(r"^<think>.*<\/think>")("<think>x</think>y").value
    assert scorers.matches("e\u0301")("\u00e9").value
    assert not scorers.matches("secret")("<think>secret</think>Hello").value
    assert scorers.matches(re.compile("a # (", re.VERBOSE))("a").value


def test_does_not_match_looks_at_all_of_the_output():
    @dataclasses.dataclass
    class Reply:
        answer: str
        notes: object

    class Plain:
        def __init__(self, note):
            self.note = note

    clean, loop = scorers.does_not_match(r"4111-\d+|^Sorry|\u2014|error"), ["fine"]
    loop.append(loop)
    for leak in (
        {"answer": "fine", "debug": {"cards": ["4111-1"]}},
        {"answer": "fine", "4111-1": True},
        {"answer": "fine", "error": "none left"},
        "<think>4111-1</think>fine",
        "<think>x</think> Sorry",
        "4111\u20111",
        "a\u2014b",
        b"4111-1",
        Reply("fine", {"4111-1"}),
        Reply("fine", Plain("4111-1")),
        {"role": "assistant", "content": "fine", "tool_calls": [{"function": {"arguments": "4111-1"}}]},
        None,
    ):
        assert clean(leak).value is False, leak
    said_to_it = [
        {"role": "user", "content": "4111-1"},
        {"role": "assistant", "content": "fine", "id": "4111-2"},
    ]
    for output in ({"answer": "fine", "error": None}, {"text": "fine"}, loop, {"transcript": said_to_it}):
        assert clean(output).value is True, output
