"""The BFCL example, on all 840 cases, with a scripted model that knows the answers."""

import copy
import json
import random
import runpy
import shutil

import pytest

from evalfleet.testing import Reply, ScriptedServer
from tests.support import CHECKOUT

EXAMPLE = CHECKOUT / "examples/bfcl"


@pytest.fixture(scope="module")
def rows(shared):
    def read(pattern):
        paths = sorted((shared / "data/bfcl").glob(pattern))
        return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]

    answers = {row["id"]: row["ground_truth"] for row in read("possible_answer/*.json")}
    return [
        {
            **row,
            "calls": [
                {"name": name, "accepted": accepted}
                for call in answers.get(row["id"], [])
                for name, accepted in call.items()
            ],
        }
        for row in read("*.json")
    ]


def pick(accepted, rng):
    if isinstance(accepted, dict):
        chosen = {key: rng.choice(options) for key, options in accepted.items()}
        return {key: pick(option, rng) for key, option in chosen.items() if option != ""}
    return [pick(item, rng) for item in accepted] if isinstance(accepted, list) else accepted


def accepted_answer(row, rng):
    calls = [{"name": call["name"], "args": pick(call["accepted"], rng)} for call in row["calls"]]
    return rng.sample(calls, len(calls))


def leaves(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item) if isinstance(item, dict | list) else [(value, key)]


@pytest.mark.drill
def test_accepted_answers_score_1_and_wrong_ones_0(project, shared, rows):
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True)
    rng = random.Random(0)
    # Some questions occur twice, with other functions on offer.
    answers = {
        (row["question"][0][-1]["content"], row["function"][0]["description"]): accepted_answer(row, rng)
        for row in rows
    }
    spoiled = False

    def script(messages):
        request = next(r for r in reversed(server.requests) if r.body["messages"] is messages)
        offered = request.body["tools"][0]["function"]
        calls = [{"name": offered["name"], "args": {"unheard_of": 1}}]
        if not spoiled:
            calls = answers[messages[-1]["content"], offered["description"]]
        return Reply("Done.", tool_calls=[{**call, "name": call["name"].replace(".", "_")} for call in calls])

    with ScriptedServer(script) as server:
        project.env |= {"OPENAI_BASE_URL": server.url}
        assert "Set BFCL_DIR" in project.run("run", "bfcl_eval.py", code=2).stderr
        project.env |= {"BFCL_DIR": shared / "data/bfcl"}
        summary = project.json("run", "bfcl_eval.py")["summary"]
        assert summary["scores"]["accepted_calls"] == {"mean": 1, "count": 840}
        assert summary["usage"]["input_tokens"] == server.usage["input_tokens"]

        spoiled = True
        summary = project.json("run", "bfcl_eval.py", "--limit", "5")["summary"]
        assert summary["scores"]["accepted_calls"] == {"mean": 0, "count": 5}

    offered = json.dumps([request.body["tools"] for request in server.requests])
    assert not any(f'"type": "{kind}"' in offered for kind in ("dict", "float", "tuple", "any"))


def test_any_accepted_answer_passes_and_any_one_fault_fails(rows):
    accepted_calls = runpy.run_path(EXAMPLE / "bfcl_scorer.py")["accepted_calls"]
    rng = random.Random(1)

    def score(calls, row):
        return accepted_calls({"tool_calls": calls}, row).value

    for row in rows * 2:
        calls = accepted_answer(row, rng)
        assert score(calls, row) == 1, row["id"]
        assert score([*calls, {"name": row["function"][0]["name"], "args": {}}], row) == 0
        if calls:
            assert score(calls[1:], row) == 0
            wrong = copy.deepcopy(calls)
            holder, key = rng.choice([*leaves([call["args"] for call in wrong])] or [(wrong[0], "name")])
            holder[key] = "not this"
            assert score(wrong, row) == 0, row["id"]

    overlapping = {"calls": [{"name": "f", "accepted": {"x": options}} for options in ([1, 2], [1])]}
    for values, value in [((1, 2), 1), ((2, 1), 1), ((2, 2), 0), ((True, 2), 0)]:
        assert score([{"name": "f", "args": {"x": x}} for x in values], overlapping) == value
    assert score([{"name": "f", "args": {}}] * 2, overlapping) == 0
