import pytest

from evalfleet import scorers
from evalfleet._declare.cells import from_cells

CITIES = ["London", "Paris", "New York", "York"]


def picks(answer, **case):
    """The labels for which the answer scores 1."""
    return "".join(label for label in "ABCD" if scorers.choice()(answer, label, **case).value)


@pytest.mark.parametrize(
    "answer",
    [
        *(
            "B",
            "b",
            "B.",
            "(B)",
            "(b)",
            "[B]",
            "B)",
            "**B**",
            "`B`",
            '"B"',
            "\uff22",
            " B\n",
            "Option B",
            "b) Paris",
        ),
        "B. Paris",
        "B: Paris",
        "B - Paris",
        "(B) Paris",
        "**B. Paris**\n\nA city on the Seine.",
        "B\n\nA capital is a seat of government.",
        "B, because it lies on the Seine.",
        "B because A is in England.",
        "The answer is B",
        "The answer is B.",
        "the answer is (b).",
        "The answer is: **B**",
        "The answer is option B.",
        "The answer is B because A is in England.",
        "The answer is B, not A.",
        "The answer is B, A is wrong.",
        "The answer is B, and C is a distractor.",
        "The answer is B, I think.",
        "The answer is most likely B.",
        "The answer is Paris (B).",
        "The correct answer is:\n\nB) Paris",
        "The correct option is B. Option A is in England.",
        "The best choice would be (B).",
        "Answer: B",
        "ANSWER: b",
        "ANSWER: $B$",
        "**Answer:** B",
        "Answer - B",
        "Answer B",
        "## Answer\nB",
        "A: B",
        "Final answer: B\n\nNote that (C) is close.",
        r"\boxed{B}",
        r"$\boxed{\text{(B)}}$",
        r"The final answer is $\boxed{\textbf{(B) } 12}$.",
        "<answer>B</answer>",
        '{"answer": "B", "why": "A is wrong"}',
        '{"choice": "B"}',
        "答案是B",
        "答案\uff1aB。",
        "我选B",
        "Die Antwort ist B.",
        "La respuesta correcta es B.",
        "I choose B.",
        "I'd go with (B) here.",
        "I think it's B.",
        "I believe B is correct.",
        "B is the correct answer.",
        "Option B is correct. Option A is not.",
        "Option A is wrong, and so is option C. Option B fits.",
        "A is tempting, but B is right.",
        "It is not A. It must be B.",
        "A good question. The capital is **B**.",
        "The capital of France is B) Paris.",
        "That corresponds to option B.",
        "A) London is in England.\nB) Paris is in France.\nC) New York is not.\n\nSo the answer is B.",
        "A) London - incorrect\nB) Paris - correct\nC) New York - incorrect",
        "A) London\nB) Paris\n\nB",
        "Let me think.\n\nB. Paris",
        "The answer is A. Wait, no. The answer is B.",
        "If the answer is A, it is in England. So B.",
        "I don't think the answer is A. I pick B.",
        *(
            "Option: B",
            "Ans: B",
            "Sure! B",
            "B<|im_end|>",
            "<choice>B</choice>",
            '{"option": "B"}',
            "正解はBです。",
        ),
        "La respuesta correcta es la opción B.",
        "B. Paris\n\nExplanation:\nA. London is in England.\nC. New York is not.",
        "**B) Paris**\n\n- A) London: England\n- C) New York: America",
        "Eliminating A, C and D leaves B.",
        "Option A is in England. Option C is in America. This leaves option B.",
        "London (A) and York (D) are in England, so it must be Paris (B).",
        "A) London\n**B) Paris**\nC) New York",
        "The one that is NOT in England is B.",
        "It can't be A so it's B.",
        "Without a doubt the answer is obviously <b>B</b>.",
        "Option B best describes it.",
        "B. I don't know",
        "B) The statement is incorrect",
        "While A is plausible, B is more accurate.",
        "The answer is not A but B.",
        "I'm not sure, but it's B.",
        "Answer: B\nOther answers: A is in England",
        "The answer is B. A common answer is A, but that is in England.",
        "I think the answer is A. Actually, no, it's B.",
        "Answer: B\n\nQuestion: And of Spain?\nAnswer: D",
        "<think>The answer is A.</think>B",
        "The answer is A?</think>\n\nB",
    ],
)
def test_ways_of_picking_an_option(answer):
    assert picks(answer) == picks(answer, metadata={"choices": CITIES}) == "B"


@pytest.mark.parametrize(
    "answer",
    [
        "A",
        "a",
        "A.",
        "The answer is A because B is wrong.",
        "Answer: A\nB is wrong.",
        "A is correct.",
        "The answer is A in this case.",
        "I would choose A over B.",
    ],
)
def test_the_label_a_is_no_article(answer):
    assert picks(answer) == "A"


@pytest.mark.parametrize(
    "answer",
    [
        "Sorry, I cannot decide about that",
        "A cat sat on a mat.",
        "As an AI, I can't say.",
        "Answer: A city in Europe.",
        "The answer is a city.",
        "A or B",
        "A/B",
        "A, B, C, D",
        "The answer is A or B.",
        "The answer is either A or B.",
        "The answer is (A) or (B).",
        "The answer is A and B.",
        "It could be A, or it could be B.",
        "I cannot choose between A and B.",
        "I can't tell whether (A) is right.",
        "The answer is not B.",
        "B is incorrect.",
        "Option B is wrong.",
        "Not B.",
        "Neither A nor B is correct.",
        "A) London\nB) Paris\nC) New York\nD) York",
        "A) London B) Paris C) New York D) York",
        "Vitamin C is good for you.",
        "The answer is C++.",
        "The answer is D-Day.",
        "Washington, D.C.",
        "N/A",
        "BAD",
        "None of the above.",
        "Could you give me the options (A, B, C, D)?",
        "I need to see option A first.",
        "The answer is B (or C).",
        "B is correct. C is also correct.",
        "Answer: A\nAnswer: B\nAnswer: C\nAnswer: D",
        "I doubt it is C.",
        *("I reject option C.", "What does option C mean?", "See section (c) of the act.", "C) is false."),
        *("It is A, B or C.", "It's B. Or C.", "I refuse to choose A.", "Why would anyone choose A?"),
        "Paris is not right.",
        "I live in Paris and cannot answer.",
        r"\boxed{A} or \boxed{B}",
    ],
)
def test_a_refusal_a_hedge_or_a_stray_letter_picks_nothing(answer):
    assert picks(answer) == picks(answer, metadata={"choices": CITIES}) == ""


@pytest.mark.parametrize(
    "case",
    [
        {"metadata": {"choices": CITIES}},
        {"metadata": {"choices": ",".join(CITIES)}},
        {"metadata": {"options": '["London", "Paris", "New York", "York"]'}},
        {"metadata": {"choices": {"text": CITIES, "label": list("ABCD")}}},
        {"metadata": dict(zip("DCBA", reversed(CITIES), strict=True))},
        {"metadata": {f"option_{label}": city for label, city in zip("abcd", CITIES, strict=True)}},
        {"input": {"question": "Which?", "options": dict(zip("ABCD", CITIES, strict=True))}},
        {"input": {"choices": ["A) London", "B) Paris", "C) New York", "D) York"]}},
        {"input": "Example\nA. x\nB. y\nWhich?\nA. London\nB. Paris\nC. New York\nD. York\nAnswer:"},
        {"input": [{"role": "user", "content": "Which? (A) London (B) Paris (C) New York (D) York"}]},
    ],
)
def test_an_option_may_be_named_by_its_text(case):
    answers = [
        "paris.",
        "The answer is Paris, not London.",
        "It is New York",
        "York",
        "London or Paris",
        "Not Paris",
    ]
    assert [picks(answer, **case) for answer in answers] == ["B", "B", "C", "D", "", ""]
    assert scorers.choice()("B", "Paris", **case).value and not scorers.choice()("A", "Paris", **case).value


def test_an_options_text_outranks_the_label_that_it_starts_with():
    case = {"metadata": {"choices": ["B cells", "T cells", "D. melanogaster", "Yeast"]}}
    assert [picks(answer, **case) for answer in ("The answer is B cells.", "D. melanogaster")] == ["A", "C"]


def test_what_a_case_may_expect():
    choice, numbers = scorers.choice(), {"metadata": {"choices": [1, 0, 2]}}
    for expected in ("b", "(B)", "B.", "B) Paris", ["B"], {"answer": "B"}):
        assert choice("B", expected).value
    for expected in (["A", "C"], "A, C", "AC"):
        answers = ["A and C", "The answers are C, A.", "AC", "A", "A or C", "A, B, C"]
        assert [choice(answer, expected).value for answer in answers] == [True] * 3 + [False] * 3
    assert choice("The answer is I.", "I").value and not choice("Answer: I do not know", "I").value
    assert choice("The answer is 2.", 2).value and not choice("The answer is 2.5", 2).value
    assert choice("2", 2, input="Which?\n1. x\n2. y").value
    assert scorers.choice(index_from=0)("B", 1, **numbers).value
    assert scorers.choice(index_from=1)("A", "1", **numbers).value
    assert choice("B", "0", **numbers).value and choice("B", 40, metadata={"choices": [20, 40]}).value
    with from_cells("1"), pytest.raises(ValueError, match="index_from=0"):
        choice("A", "1", **numbers)
    assert choice("C", "B").comment == "Picked C."
    for expected, case, message in [
        (1, numbers, "index_from=0"),
        ("E", numbers, "an option's label"),
        ("Paris", {}, "an option's label"),
    ]:
        with pytest.raises(ValueError, match=message):
            choice("B", expected, **case)
    with pytest.raises(ValueError, match="index_from=0"):
        choice("The answer is B.", 1)
