"""A role's calls are its own, and are counted, recorded and paid for like any others."""

import csv
import itertools
import json
import sqlite3
from contextlib import closing

import pytest

from evalfleet import InputError, role
from evalfleet.testing import Reply, ScriptedServer
from tests.support.processes import wait_until

EVAL = "talks"


def calls(usages):
    return {name: usage["llm_calls"] for name, usage in usages.items()}


def bill(project):
    """What `--max-cost` holds the latest experiment to."""
    with closing(sqlite3.connect(project.database)) as store:
        [tally] = store.execute("select tally from experiments order by key desc").fetchone()
    return json.loads(tally).get("cost_usd", 0)


@pytest.fixture(scope="module")
def model():
    draws = itertools.count()

    def answer(messages):
        if "You are refused." in messages[0]["content"]:
            return Reply("No such model.", status=404)
        text = "[END]" if "You are ends." in messages[0]["content"] else f"draw {next(draws)}"
        return Reply(text, input_tokens=1, output_tokens=0)

    with ScriptedServer(answer) as server:
        yield server


@pytest.fixture(scope="module")
def variables(model):
    return {"MODEL_URL": model.url}


@pytest.mark.parametrize(
    ("case_id", "turns", "ended_by"),
    [
        ("plain", 2, "max_turns"),
        ("slow", 2, "max_turns"),
        ("ends", 1, "user"),
        ("child", 1, "user"),
        ("told", 1, "user"),
    ],
)
def test_the_users_calls_tools_and_time_are_not_the_agents(ran, case_id, turns, ended_by):
    row = ran.rows[case_id]
    assert (row["outcome"], row["output"]["ended_by"], row["tool_calls"]) == ("ok", ended_by, [])
    assert [turn["role"] for turn in row["output"]["transcript"]] == ["user", "assistant"] * turns
    assert (row["usage"]["llm_calls"], row["usage"]["cost_usd"], "scorer_usage" in row) == (
        turns,
        turns,
        False,
    )
    assert {name: own["cost_usd"] for name, own in row["role_usage"].items()} == {"user": 10, "grader": 100}


@pytest.mark.parametrize(
    ("case_id", "error"),
    [
        ("raises", "The role 'user' failed. KeyError: 'persona'"),
        ("refused", "The role 'user' failed. HTTPStatusError: The simulated user answered HTTP 404"),
        ("blocked", "The role 'user' failed. POST http://127.0.0.1:9/complain was blocked"),
        ("hangs", "The simulated user, or another role, did not finish within 4 s."),
        ("spends", "The role 'user' failed. It was stopped for passing its budget of max_llm_calls=0."),
    ],
)
def test_a_users_failure_is_not_the_agents(ran, case_id, error):
    row = ran.rows[case_id]
    assert (row["outcome"], row["error"][: len(error)], row["counted"]) == ("lost", error, {"graded": None})


def test_an_agent_that_fails_after_a_role_did_is_charged(ran):
    assert (ran.rows["caught"]["outcome"], ran.rows["caught"]["error"]) == (
        "error",
        "ValueError: the agent's own",
    )


def test_reports_and_exports_show_each_role(ran):
    assert calls(ran.summary["role_usage"]) == {"grader": 5, "user": 6}
    report = " ".join(ran.read("show", "latest", code=None).stdout.split())
    assert "person user 6" in report
    assert "Usage of user" in report
    rows = list(csv.DictReader(ran.read("export", "latest", "--format", "csv").stdout.splitlines()))
    assert calls(json.loads(rows[0]["role_usage"])) == {"user": 1, "grader": 1}
    spans = ran.read_json("trace", "latest", "plain")["spans"]
    names = {span["span_id"]: span["name"] for span in spans}
    assert [
        (names[span["parent_span_id"]], span["attributes"].get("evalfleet.role"))
        for span in spans
        if span["name"].startswith("chat")
    ] == [("turn 1", None), ("role user", "user"), ("turn 2", None), ("role grader", "grader")]


def test_roles_are_in_the_bill_and_are_reused_replayed_and_rescored(world, model):
    first = world.json("run", "talks.py:priced", "--max-total-cost", 323, code=1)
    first_id, usage, paid = first["experiment_id"], first["summary"]["role_usage"], len(model.requests)
    outputs = [row["output"] for row in world.export()]
    assert calls(usage) == {"environment": 1, "grader": 2, "user": 2}
    assert (bill(world), "superseded_usage" in first["summary"]) == (324, False)

    again = world.json("run", "talks.py:priced", "--reuse", first_id, "--max-total-cost", 0)
    assert [row["output"] for row in world.export()] == outputs
    assert {name: own["reused_calls"] for name, own in again["summary"]["role_usage"].items()} == calls(usage)
    replayed = world.json("replay", first_id, "seeded")
    assert (replayed["output"], calls(replayed["role_usage"])) == (outputs[1], dict.fromkeys(usage, 1))
    assert (len(model.requests), bill(world)) == (paid, 0)

    source = (world.root / "talks.py").read_text()
    world.write("talks.py", source.replace("You are {", "Play {").replace("return bool(", "return 1 * bool("))
    assert "request 1 of the role user" in world.run("replay", first_id, "plain", code=None).output
    assert world.calls("down")[4:] == ["seeded", "plain"]
    rescored = world.json("rescore", first_id, "talks.py:priced")
    assert (calls(rescored["summary"]["role_usage"]), len(model.requests)) == (calls(usage), paid + 2)

    capped = world.json(
        "run", "talks.py:priced", "--trials", 5, "--max-cost", 50, "--concurrency", 1, code=None
    )
    assert capped["progress"]["done"] < 3
    assert "--max-cost" in capped["paused"]


def test_a_trial_that_is_run_again_picks_up_its_users_replies(world, model):
    before, running = len(model.requests), world.start("run", "talks.py:crash", "--json")
    wait_until(lambda: len(model.requests) == before + 2)
    running.wait_until(lambda: bill(world) == 11)
    world.open_gate("reported")
    made = running.wait().json

    assert (len(model.requests) - before, bill(world)) == (4, 112)
    assert (calls(made["summary"]["role_usage"]), world.calls("crashed")) == ({"grader": 1, "user": 1}, [1])


def test_outside_an_eval_a_role_does_nothing_and_its_name_is_checked():
    with role("user"), pytest.raises(InputError, match="cannot be named 'agent'"):
        role("agent")
