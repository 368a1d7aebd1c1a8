"""The chaos drill's eval, and the diary in which its agent notes every run, repeated ones included."""

import json
import os
import random
import time
from pathlib import Path
from typing import NamedTuple

from evalfleet import Eval, scorers, tool


class Run(NamedTuple):
    case_id: str
    pid: int
    start: float
    end: float
    """When it will end, if nothing interrupts it."""


def read_diary(folder):
    path = Path(folder, "diary.jsonl")
    return [Run(*json.loads(line)) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _append(path, entry):
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


@tool(side_effect=True)
def issue_refund(folder, order):
    _append(Path(folder, "real_refunds.jsonl"), order)
    return "paid"


def agent(order, case):
    os.environ["CHAOS_REGION"]  # A sick worker lacks it.
    folder, duration_s = case.config["folder"], random.Random(order).uniform(0.2, 2)
    start = time.time()
    _append(Path(folder, "diary.jsonl"), Run(case.id, os.getpid(), start, start + duration_s))
    time.sleep(duration_s / 2)
    status = issue_refund(folder, order)
    time.sleep(duration_s / 2)
    if order % 50 == 49:
        raise KeyError(order)
    return "refused" if order % 7 == 0 else status


def cases():
    return (
        {"id": f"order-{n}", "input": n, "expected": "queued"} for n in range(int(os.environ["CHAOS_TRIALS"]))
    )


refunds = Eval(
    "chaos",
    data=cases,
    task=agent,
    scores=[scorers.exact_match, scorers.tool_used("issue_refund")],
    stubs={"issue_refund": "queued"},
    config={"folder": ""},
)
