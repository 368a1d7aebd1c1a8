"""Does a model call the right functions, on the Berkeley Function Calling Leaderboard's cases?

    export BFCL_DIR=gorilla/berkeley-function-call-leaderboard/bfcl_eval/data
    export OPENAI_BASE_URL=http://127.0.0.1:8000/v1
    evalfleet run examples/bfcl/bfcl_eval.py --set model=my-model

The data is not included. It is by the Gorilla project (github.com/ShishirPatil/gorilla), under Apache-2.0.
"""

import json
import os
from pathlib import Path

from bfcl_agent import agent
from bfcl_scorer import accepted_calls

from evalfleet import Eval, InputError

CATEGORIES = ("simple_python", "parallel", "irrelevance")


def read(name):
    path = Path(os.environ.get("BFCL_DIR", "")) / name
    if not path.is_file():
        raise InputError(f"There is no {path}. Set BFCL_DIR to the folder of BFCL's data.")
    # JSON Lines, despite the suffix.
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def cases():
    for category in CATEGORIES:
        name = f"BFCL_v4_{category}.json"
        rows = read(name)
        if category == "irrelevance":
            answers = {row["id"]: [] for row in rows}
        else:
            answers = {row["id"]: row["ground_truth"] for row in read(f"possible_answer/{name}")}
        for row in rows:
            (messages,) = row["question"]
            calls = [
                {"name": function, "accepted": accepted}
                for call in answers[row["id"]]
                for function, accepted in call.items()
            ]
            yield {
                "id": row["id"],
                "input": {"messages": messages, "functions": row["function"]},
                "expected": {"calls": calls},
                "tags": [category],
            }


if not os.environ.get("OPENAI_BASE_URL"):
    raise InputError("Set OPENAI_BASE_URL to your model's endpoint, such as http://127.0.0.1:8000/v1.")

bfcl = Eval("bfcl", data=cases, task=agent, scores=[accepted_calls], config={"model": "default"})
