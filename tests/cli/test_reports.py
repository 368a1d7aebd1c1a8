"""Exports and the webhook, through the real commands."""

import csv
import hmac
import json
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest

from evalfleet_core.client.registry import Registry
from tests.support.driver import Driver
from tests.support.processes import strict_json
from tests.support.receiver import TOKEN, Receiver
from tests.support.services import Serve

EVAL = r"""
import os
from evalfleet import Eval

def agent(input):
    if input == "raise":
        raise ValueError("no\x00 <such> \ud835 order")
    return [name for name in os.environ if "WEBHOOK" in name] if input == "look" else input

odd = Eval("odd", task=agent, data=[
    {"id": "=1+1", "input": "@SUM(A1) é", "expected": "other"},
    {"id": "raises", "input": "raise"},
    {"id": "environment", "input": "look", "expected": []},
])
"""


def test_an_embedded_run_announces_itself_and_exports(project):
    project.write("odd_eval.py", EVAL)
    with Receiver(503) as receiver:
        env = {"EVALFLEET_WEBHOOK_URL": receiver.url, "EVALFLEET_WEBHOOK_SECRET": "signing key"}
        run = project.run("run", "odd_eval.py", "--json", env=env, code=1)
    shown = run.json
    [_, (headers, content)] = receiver.requests
    assert (
        headers["X-Evalfleet-Signature"]
        == "sha256=" + hmac.new(b"signing key", content, "sha256").hexdigest()
    )
    message = json.loads(content)
    assert all(
        message[key] == shown[key] for key in ("experiment_id", "name", "status", "failure", "summary")
    )
    assert message["text"] == (
        f"`odd` completed: trials 3, errors 1, `exact_match` 0.333. "
        f"Verdict: error: `The run has 1 error, over --max-errors 0.` (`{shown['experiment_id']}`)"
    )
    assert TOKEN not in run.stdout + run.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in project.database.parent.glob("registry.*"))

    exported = strict_json(project.read("export", "latest", "--format", "json").stdout)
    assert [result["output"] for result in exported.pop("results")] == ["@SUM(A1) é", None, []]
    assert exported == shown
    project.read("export", "latest", "--output", "out/junit.xml")
    suite = ElementTree.parse(project.root / "out/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert ".csv" in project.read("export", "latest", "--output", "out.txt", code=2).stderr


def test_a_report_saves_itself_and_its_run_is_announced(project):
    project.write("odd_eval.py", EVAL)
    project.write("script.py", "from odd_eval import odd\nodd.run().save('odd.csv')")
    with Receiver() as receiver:
        project.python("script.py", env={"EVALFLEET_WEBHOOK_URL": receiver.url})
    assert [message["status"] for message in receiver.messages] == ["completed"]
    with (project.root / "odd.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["case_id"], row["output"], row["score:exact_match"]) for row in csv.DictReader(file)]
    assert rows == [("'=1+1", "'@SUM(A1) é", "0.0"), ("raises", "", ""), ("environment", "[]", "1.0")]


@pytest.mark.drill
def test_a_registry_that_is_killed_while_sending_sends_again(tmp_path):
    store = tmp_path / "store.db"
    with Receiver(None) as receiver:
        env = {"EVALFLEET_WEBHOOK_URL": receiver.url, "EVALFLEET_DATABASE_URL": f"sqlite:///{store}"}
        with Serve(tmp_path / "registry", env=env) as server:
            with closing(Registry(server.url, None, "workspace_default")) as registry:
                registry.end(Driver(registry).id, {"reason": "Cancelled.", "case_ids": []})
            receiver.wait_for(1)
            server.kill()
            with closing(sqlite3.connect(store)) as database, database:
                # Instead of waiting for the dead sender's claim to run out.
                assert database.execute("UPDATE webhooks SET due_at = due_at - 60").rowcount == 1
            server.start()
            receiver.wait_for(2)
    first, second = receiver.messages
    assert first == second
    assert (second["status"], second["failure"]["reason"]) == ("failed", "Cancelled.")
