import json
import random
import re
from decimal import Decimal

import pytest

from evalfleet import scorers


@pytest.mark.parametrize(
    ("output", "expected", "tolerance", "value"),
    [
        (1.1, 1, {"abs_tol": 0.1}, True),
        (1.11, 1, {"abs_tol": 0.1}, False),
        (-99, -100, {"rel_tol": 0.01}, True),
        (1e-9, 0, {"rel_tol": 0.5}, False),
        ("3 items, so $1,234.50.", {"answer": "1234.5"}, {}, True),
        ({"answer": "a loss of -$5"}, -5, {}, True),
        ("\u22125", -5, {}, True),
        ("pages 10-12", 12, {}, True),
        ("about .5", 0.5, {}, True),
        ("1.5e3", 1500, {}, True),
        (9007199254740993, 9007199254740992, {}, False),
        ("1e99999999999999999999999", 1, {"rel_tol": 1}, False),
        (float("nan"), 0, {"abs_tol": 1}, False),
        (True, 1, {}, False),
        ("none", 0, {}, False),
    ],
)
def test_numeric(output, expected, tolerance, value):
    assert scorers.numeric(**tolerance)(output, expected).value is value


def test_numeric_needs_one_expected_number():
    assert scorers.numeric()(1, None) is None and scorers.numeric()(1, {"tools": []}) is None
    for expected in ("many", "2,5", "3 or 4", [1], True):
        with pytest.raises(ValueError, match="one expected number"):
            scorers.numeric()(1, expected)


# An answer, and the one number that it gives. None: it gives no clear number, so nothing in it may score.
READINGS = [
    # Groups and decimal marks
    (r"\boxed{7{,}250}", 7250),
    (r"$\boxed{7,\!250}$", 7250),
    (r"\(1\,234\,567\)", 1234567),
    ("7\u202f250 euros", 7250),
    ("7\u00a0250", 7250),
    ("It costs 7 250 euros.", 7250),
    ("CHF 1'250.50", 1250.5),
    ("1\u2019250", 1250),
    ("1_000_000", 1000000),
    ("\u20b91,23,456", 123456),
    ("1.234.567", 1234567),
    ("1.234,56 \u20ac", 1234.56),
    ("1 234,5", 1234.5),
    ("0,75", 0.75),
    ("2,5 Liter", 2.5),
    ("12,5 %", 12.5),
    ("2,5", None),
    ("1.250 \u20ac", None),
    ("Es sind 12,75.", None),
    ("1,2,3", None),
    ("The point is (3,4).", None),
    ("In 2020 100 people came.", 100),
    ("In Q3 250 came.", 250),
    ("At 10:30 250 came.", 250),
    ("3.142", 3.142),
    ("Rs.500", 500),
    ("USD15", 15),
    ("\uff11\uff0c\uff12\uff15\uff10", 1250),
    ("\u0661\u0662\u066b\u0665", 12.5),
    ("\u096a\u0968", 42),
    # Signs
    *(
        (f"about {sign}7 degrees", -7)
        for sign in "-\u2212\u2013\u2014\u2010\u2011\u2012\ufe63\uff0d\u2796\u02d7"
    ),
    ("答案是-7", -7),
    ("温度は\u22127度です", -7),
    (r"-\$15", -15),
    ("$-15", -15),
    ("-\u20ac15", -15),
    ("-\u00a5 15", -15),
    ("It is **-7**.", -7),
    ("x=-7", -7),
    ("x = \u2212 7", -7),
    (r"\boxed{- 7}", -7),
    (r"x \approx-7", -7),
    ("It is minus 7 degrees.", -7),
    ("negative 7", -7),
    ("(-7)", -7),
    ("+7", 7),
    ("- 7 apples", 7),
    ("The total\u20147 apples\u2014is odd.", 7),
    ("The total \u2014 7", 7),
    ("10 - 3 = 7", 7),
    ("-.5", -0.5),
    ("-0", 0),
    *(
        (text, -7)
        for text in ("\u2212\u20097", "{-}7", r"\(-\,7\)", "-**7**", "-R$7", "-USD 7", "负7", "\u207b7")
    ),
    ("The result is - 7", None),
    ("x = \u00b13", None),
    # Fractions, powers and scales
    *((text, 0.75) for text in (r"\nicefrac{3}{4}", r"\frac3{4}", r"\frac{3}4", r"{3 \over 4}", "3\u00f74")),
    (r"$-\left(\frac{3}{4}\right)$", -0.75),
    ("5 \u00d7 10^(\u22123)", 0.005),
    ("5 x 10<sup>3</sup>", 5000),
    ("1 million 200 thousand", 1200000),
    ("3万5千", 35000),
    ("5千克", 5),
    ("(-2)^2", None),
    ("5 thousandths", None),
    ("It takes 2 hours 30 minutes.", None),
    ("The answer is 5'11\"", None),
    *(
        (rf"\boxed{{{text}}}", None)
        for text in ("(3, 4)", "x > 5", r"\pm 3", r"\sqrt[3]{2}", r"\binom{5}{2}")
    ),
    ("3/4", 0.75),
    ("3 / 4", 0.75),
    ("-3/4", -0.75),
    ("3\u20444", 0.75),
    ("\u00be", 0.75),
    ("1\u00bd cups", 1.5),
    ("2 1/2 hours", 2.5),
    ("-2 1/2", -2.5),
    ("2 and 1/2", 2.5),
    ("1/3", 1 / 3),
    (r"\frac{3}{4}", 0.75),
    (r"$\dfrac{-3}{4}$", -0.75),
    (r"-\tfrac{3}{4}", -0.75),
    (r"\frac34", 0.75),
    (r"\boxed{2\frac{1}{2}}", 2.5),
    (r"\frac{1{,}000}{8}", 125),
    ("5/0", None),
    ("$15/hour", 15),
    ("1.5 \u00d7 10^3", 1500),
    ("1.5 x 10^-3", 0.0015),
    (r"6.02 \times 10^{23}", 6.02e23),
    ("3 \u00d7 10\u2078 m/s", 3e8),
    ("2 \u00b7 10\u207b\u00b3", 0.002),
    ("10\u00b2", 100),
    ("2^10", 1024),
    ("2**10", 1024),
    (r"\boxed{2^{10}}", 1024),
    ("1E-3", 0.001),
    ("1.5 million", 1500000),
    ("$2.5M", 2500000),
    ("$40k a year", 40000),
    ("300K", 300),
    ("5 km", 5),
    ("3万", 30000),
    (r"\sqrt{2}", None),
    (r"\boxed{3\sqrt{2}}", None),
    (r"\boxed{2\pi}", None),
    ("The area is 16\u03c0.", None),
    (r"\boxed{\frac{\pi}{2}}", None),
    (r"\frac{\sqrt{3}}{2}", None),
    (r"\frac{x+1}{2}", None),
    (r"\boxed{x+2}", None),
    (r"\boxed{2x}", None),
    (r"\boxed{5!}", None),
    (r"0.\overline{3}", None),
    # Exponents, formulas and citations
    ("48 m^2", 48),
    ("48 m\u00b2", 48),
    ("48 m2", 48),
    ("48m**2", 48),
    (r"48\,\text{cm}^{3}", 48),
    (r"\boxed{48 \text{ m}^2}", 48),
    (r"9.8\ \mathrm{m\,s^{-2}}", 9.8),
    ("9.8 m s\u207b\u00b2", 9.8),
    ("9.8 m/s^2", 9.8),
    ("48 m<sup>2</sup>", 48),
    (r"\boxed{90^\circ}", 90),
    ("12 tonnes of CO2", 12),
    ("12 tonnes of CO\u2082", 12),
    (r"12 moles of $\text{CO}_2$", 12),
    ("12 moles of H_{2}O", 12),
    ("12 g of C6H12O6", 12),
    ("12 g of Ca(OH)2", 12),
    ("12 g of Al2(SO4)3", 12),
    ("There were 48 cases of COVID-19.", 48),
    ("35 units of PM2.5", 35),
    ("CO2", None),
    ("It is 48 [1]", 48),
    ("It is 48[1][2].", 48),
    ("It is 48 [1, 2].", 48),
    ("It is 48 [3\u20135].", 48),
    ("It is 48.[^1]", 48),
    ("It is 48 [doc2].", 48),
    ("It is 48 [Source 3].", 48),
    ("It is 48.\u00b9", 48),
    ("It is 48\u30104:0\u2020source\u3011.", 48),
    ("It is 48\u30101\u3011", 48),
    ("It is 48 (Smith et al., 2020).", 48),
    ("It is 48 ([1](https://example.com/2020/7)).", 48),
    ("It is 48 [1].\n\n[1] Annual report 2021, p. 7", 48),
    ("It is 48.\n\n**Sources:**\n1. Annual report 2021", 48),
    ("It was 48 on 2024-01-05.", 48),
    ("It was 48 on January 5, 2024.", 48),
    ("See [1].", None),
    ("[48]", 48),
    ("The answer is [48].", 48),
    *(
        (f"It is 48 {mark}.", 48)
        for mark in ("[1, p. 4]", "[Smith 2020]", "[cite: 3, 4]", "[1; 2]", "as of 2020")
    ),
    ("共有8颗行星\u30101\u3011。", 8),
    ("3 mol of CuSO4\u00b75H2O", 3),
    ("7 goals in the 2nd half", 7),
    ("It is 9.81 \u00b1 0.02 m/s\u00b2.", 9.81),
    ("3.14, rounded to 2 decimal places", 3.14),
    # Which number
    ("The total cost is $1,234.56 for all 3 items.", 1234.56),
    ("The population was about 2.1 million in 2023.", 2100000),
    ("It opened on January 5, 2024.", 2024),
    ("It is $3 for one, so 4 come to $12.", 12),
    ("The result is 42. This took 3 steps.", 42),
    ("The result is 12. Add 3 to get 15.", 15),
    ("The answer to 6 x 7 is 42, found in 2 steps.", 42),
    ("42 is my final answer. I used 3 steps.", 42),
    ("The answer is that she has 42 apples. That took 3 steps.", 42),
    ("**Answer:** Tom is 12 years old.\n\nCheck: 12 + 3 = 15", 12),
    ("Answer: She has 16 eggs. She eats 3. She keeps 13.", 13),
    ("$18\n\nShe sells 9 eggs at $2 each.", 18),
    ("The answer is 18.\n\nQ: What is 2 + 3?\nA: The answer is 5.", 18),
    ("The answer is 7.\n\nCorrection: it is 8.", 8),
    ("The intuitive answer is 10 cents, but the ball costs 5 cents.", 5),
    ("Ответ: 42. Шагов: 3", 42),
    ("The answer is 10 to 12.", None),
    ("It is 5\u20137 days.", None),
    ("The answer is 20% of 50, which is 10.", 10),
    ("The answer is 3 times 4, or 12.", 12),
    ("Answer: 3 boxes hold 4 each, so there are 12.", 12),
    ("Now compute the final answer:\n3 + 4 = 7\n7 * 2 = 14", 14),
    (r"I must write \boxed{answer}. 6 * 7 = 42.", 42),
    ("It will be worth $1,276.28 after 5 years. Let me know if you have 1 more.", 1276.28),
    (r"\boxed{1.6e-19}", 1.6e-19),
    (r"\boxed{2\theta}", None),
    ("3 Millionen", 3000000),
    ("5 degrees below zero", -5),
    ("x = 3 and x = 5", None),
    ("The answer is forty-two.", 42),
    ("There are **three** apples.", 3),
    ("There are three hundred.", None),
    (r"First 3 + 4 = 7, so \boxed{14}. That took 2 steps.", 14),
    (r"\boxed{5}. Wait, that is wrong: \boxed{7}", 7),
    (r"I will put it in \boxed{}. It is 7.", 7),
    (r"\boxed{x = 7}", 7),
    (r"\boxed{\textbf{18}\text{ dollars}}", 18),
    (r"\boxed{\$18.00}", 18),
    (r"\boxed{25\%}", 25),
    (r"\boxed{3} or \boxed{5}", None),
    (r"\boxed{3, 5}", None),
    (r"Tried 5. \boxed{\text{no solution}}", None),
    ("The answer is 42. It took 3 steps.", 42),
    ("The answer is 42, as 6 times 7 shows.", 42),
    ("The final answer is $42$. I hope it is correct, after 3 checks.", 42),
    ("**Final Answer:** 18 dollars (9 eggs at $2)", 18),
    ("**Answer**: 18\n\nCheck: 9 * 2", 18),
    ("Answer: 18\n\nExplanation: 16 - 3 - 4 = 9 eggs at $2", 18),
    ("### Final Answer\n\nAfter 3 days she has **18** apples in 2 bags.", 18),
    ("Final answer:\n\\[\n42\n\\]\nChecked 2 ways.", 42),
    ("Final answer: After 3 days she has 18 apples.", 18),
    ("The answer is approximately 3.14, to 2 places.", 3.14),
    ("The answer is 6 \u00d7 8 = 48 apples for 2 people.", 48),
    ("The answer is 3/4 = 0.75.", 0.75),
    ("The answer is x = 7, since 2x = 14.", 7),
    ("The answer is 5. Wait, no. The answer is 7.", 7),
    ("If the answer is 5, then 2 is left. So she has 7.", 7),
    ("I first thought the answer was 5, but it is 7.", 7),
    ("Answer:\n1. Take 16 eggs.\n2. Eat 3.\nThat leaves 13.", 13),
    ("Answer: 16 - 3 = 13 eggs. Then 13 * 2 = 26.", 26),
    ("Answer: She starts with 16 eggs and ends with 13.", 13),
    ("To answer this, take 16 and get 13.", 13),
    ("9 * 2 = 18\n#### 18", 18),
    ("#### 1. Setup\nShe has 18.", 18),
    ("<answer>18</answer> after 3 tries", 18),
    ('{"answer": 18, "confidence": 0.9}', 18),
    ('```json\n{"steps": 3, "final_answer": "18", "n": 2}\n```', 18),
    ("答案是42。共用了3步。", 42),
    ("Die Antwort ist 42, nach 3 Schritten.", 42),
    ("She makes **$18** a day from 9 eggs.", 18),
    ("**Step 2:** she has 18", 18),
    ("With **9** eggs, 9 * 2 = 18", 18),
    ("It is 48 (6 \u00d7 8).", 48),
    ("(6 + 2) * (3 + 3) = 48", 48),
    ("It is 15, not 12.", 15),
    ("He scored 15 out of 20.", 15),
    ("There are 7 per 100,000 people.", 7),
    ("It is 42.\nConfidence: 95%", 42),
    ("It is 3/4, or 0.75.", 0.75),
    ("The answer is 90 minutes, or 1.5 hours.", 90),
    ("It is 12 or 13.", None),
    ("The answer is 12 or 13.", None),
    ("The answer is either 12 or 13.", None),
    ("The answer is between 12 and 13.", None),
    ("The answer is 12-13.", None),
    ("The answer is not 12.", None),
    ("At 3:45.", None),
    ("<think>It is 5.</think>It is 7.", 7),
    ("The answer is 5?</think>7", 7),
    ("<think>It is 5", None),
    ("Three.", 3),
    ("4 less 1. The answer is three.", 3),
    ("No one knows.", None),
]


@pytest.mark.parametrize(("answer", "value"), READINGS)
def test_an_answer_gives_one_number_and_none_of_its_other_digits(answer, value):
    numeric = scorers.numeric()
    if value is not None:
        assert (score := numeric(answer, value)).value, score.comment
    pieces = {int(piece) for piece in re.findall(r"\d+", answer)}
    wrong = {*pieces, *(-piece for piece in pieces), 25, 2.5, 1.25} - {value}
    assert [number for number in wrong if numeric(answer, number).value] == []


def test_an_amount_given_in_two_forms_is_both():
    for answer, right, wrong in [
        (r"It is $\frac{5}{36} \approx 0.139$.", ["5/36", 0.139], [0.14, 36]),
        ("The answer is 1/3 (about 0.33).", [1 / 3, 0.33], [0.3]),
        ("The answer is 0.25, or 25%.", [0.25, 25], [2.5]),
        ("The answer is 1/2 or 0.75.", [], [0.5, 0.75]),
    ]:
        assert [each for each in right + wrong if scorers.numeric()(answer, each).value] == right


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ("1/2", "0.5"),
        ("1,250", 1250),
        (r"\frac{1}{3}", 1 / 3),
        ("$18", "18"),
        ("9 * 2 = 18\n#### 18", 18),
        (0, "0"),
    ],
)
def test_the_expected_number_is_read_the_same_way(expected, answer):
    assert scorers.numeric()(answer, expected).value


def spelling(rng):
    """A number, and one of the ways in which it is written."""
    whole, cents = (
        rng.randrange(1, 10 ** rng.randint(1, 10)),
        rng.choice(["", "", f".{rng.randrange(100):02}"]),
    )
    group = rng.choice(["", ",", "{,}", r"\,", ",\\!", "\u202f", "\u00a0", "\u2009", "'"])
    sign = rng.choice(["", "", "", "-", "\u2212", "\u2013", "\uff0d"])
    text = sign + rng.choice(["", "", "$", r"\$", "\u20ac"]) + f"{whole:,}".replace(",", group) + cents
    return Decimal(f"{'-' if sign else ''}{whole}{cents}"), text


def test_every_spelling_of_a_number_is_that_number_and_no_part_of_it():
    rng, numeric = random.Random(15), scorers.numeric()
    frames = [
        *("{}", "It is {}.", "So **{}** in all", "{} m^2", "{} kg of CO2 [3]", "答案是{}。", "Total: {}\n"),
        *(
            "The answer is {}, after 77 tries.",
            "From 77 we get $\\boxed{{{}}}$ in 88 steps.",
            "<think>77</think>{}",
        ),
    ]
    for _ in range(600):
        value, text = spelling(rng)
        answer = rng.choice(frames).format(text)
        parts = {Decimal(part) for part in re.findall(r"\d+", text)} | {-value, value * 10, value + 1}
        for number in {value, *parts} - {77, 88}:
            verdicts = numeric(answer, str(number)).value, scorers.answer_contains(answer, str(number))
            facts = scorers.required_facts()(answer, {"facts": [str(number)]}).value
            assert (*verdicts, facts) == (number == value,) * 3, (answer, number)


def test_it_agrees_with_every_flag_of_gsm8k(shared):
    numeric, agreed = scorers.numeric(), []
    for line in (shared / "data/gsm8k/example_model_solutions.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        truth = row["ground_truth"].rpartition("A: ")[2]
        recorded = [value for value in row.values() if isinstance(value, dict)]
        agreed += [numeric(each["solution"], truth).value == each["is_correct"] for each in recorded]
    assert (len(agreed), sum(agreed)) == (5276, 5276)
