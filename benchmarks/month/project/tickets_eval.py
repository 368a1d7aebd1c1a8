"""Two evals of one call each, which the month sweeps over models."""

import random

from agent import ask
from scripted_model import PRICES, server

from evalfleet import Eval, scorers

SKILL = {"small": 0.62, "medium": 0.88, "large": 0.95, "legacy": 0.74}
QUEUES = ("billing", "delivery", "returns", "account")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")


def answer(question, case):
    model, difficulty = case.config["model"], random.Random(question).random()
    is_right = difficulty < SKILL[model]
    said = case.metadata["topic"] if is_right else "I am not sure."
    return ask(server.url, model, [{"role": "user", "content": f"{question} Say: {said}"}])["content"]


def cases(question, answers):
    return [
        {
            "id": f"t{number}",
            "input": question.format(number),
            "expected": right,
            "metadata": {"topic": right},
        }
        for number in range(40)
        for right in [answers[number % len(answers)]]
    ]


def commits(output):
    return "not sure" not in output


shared = {"task": answer, "config": {"model": "medium"}, "prices": PRICES}
triage = Eval(
    "triage", data=cases("Which queue takes ticket {}?", QUEUES), scores=[scorers.exact_match], **shared
)
delivery = Eval(
    "delivery",
    data=cases("When does parcel {} arrive?", DAYS),
    scores=[scorers.answer_contains, commits],
    **shared,
)
