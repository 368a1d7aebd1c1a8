"""Cases of one model call each, with prompts of 100 to 900 tokens."""

import random


def prompts(cases):
    return [f"{number} " + "word" * random.Random(number).randint(100, 900) for number in range(cases)]
