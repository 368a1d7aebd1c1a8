"""Replays a model's recorded GSM8K solutions, redoing each `<<a*b=c>>` with a calculator tool.

    GSM8K_FILE=example_model_solutions.jsonl evalfleet run gsm8k_replay.py --set column=175b_finetuning

Only the submitting command reads the file: each case carries its solutions to the workers.
"""

import ast
import json
import operator
import os
import re
from contextlib import suppress
from pathlib import Path

from evalfleet import Eval, scorers, tool

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def value_of(node):
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(left), value_of(right))
    raise ValueError(f"Not arithmetic: {ast.unparse(node)}")


@tool
def calculator(expression: str) -> float:
    return value_of(ast.parse(expression.strip(), mode="eval").body)


def final_answer(solution):
    answers = re.findall(r"^A: (.*)$", solution, re.MULTILINE)
    return answers[-1].replace(",", "").strip() if answers else None


def cases():
    with Path(os.environ["GSM8K_FILE"]).open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            question, truth = row.pop("question"), row.pop("ground_truth")
            solutions = {column: recorded["solution"] for column, recorded in row.items()}
            yield {"input": question, "expected": final_answer(truth), "metadata": solutions}


def replay(question, case):
    solution = case.metadata[case.config["column"]]
    for annotation in re.findall(r"<<(.*?)>>", solution):
        # The models wrote some annotations that are not arithmetic.
        with suppress(SyntaxError, ValueError, ZeroDivisionError):
            calculator(annotation.partition("=")[0])
    return final_answer(solution)


gsm8k = Eval(
    "gsm8k", data=cases, task=replay, scores=[scorers.exact_match], config={"column": "175b_verification"}
)
