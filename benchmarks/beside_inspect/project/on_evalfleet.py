import shop

from evalfleet import Eval, scorers

refunds = Eval(
    "refunds",
    data=[{"input": question, "expected": "Done"} for question in shop.QUESTIONS],
    task=shop.answer,
    scores=[scorers.answer_contains],
)
