"""Confirming and explaining through the real command."""

import json
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.processes import wait_until
from tests.support.receiver import Receiver

EVAL = """
    import os
    from pathlib import Path

    import probe
    from evalfleet import Case, Eval, record_usage

    BROKEN = {broken}
    {at_import}

    def agent(number, case):
        first = probe.first_time(f"{{BROKEN}} {{number}} {{case.config.get('arm')}}")
        probe.log([BROKEN, number])
        record_usage(model="house", input_tokens=1, output_tokens=1, cost_usd=0.01)
        {before}
        return number if number not in BROKEN or ({flaky} and not first) else -1

    cases = [Case(number, expected=number, id=f"c{{number}}") for number in range(1, 11)]
    sums = Eval("sums", data=cases, task=agent, config={{"arm": "a"}})
"""
FIRST_TIME = """

def first_time(name):
    path = os.path.join(FOLDER, name)
    seen = os.path.exists(path)
    open(path, "w").close()
    return not seen
"""
RUN = "run", "sums_eval.py", "--baseline", "previous"


def write(project, broken=(), flaky=False, at_import="", before="pass"):
    """Write an agent that fails the `broken` cases: always, or if it is `flaky` only the first time."""
    probe = project.root / "probe.py"
    probe.write_text(probe.read_text().removesuffix(FIRST_TIME) + FIRST_TIME)
    project.write(
        "sums_eval.py", EVAL.format(broken=list(broken), flaky=flaky, at_import=at_import, before=before)
    )


def stored(project):
    with closing(sqlite3.connect(project.database)) as store:
        return [row[0] for row in store.execute("SELECT id FROM experiments ORDER BY key")]


def test_a_drop_is_decided_on_fresh_trials_which_are_only_evidence(project):
    write(project)
    project.run(*RUN)

    write(project, [3], flaky=True)
    with Receiver() as receiver:
        lucky = project.json(*RUN, env={"EVALFLEET_WEBHOOK_URL": receiver.url})
    assert [message["verdict"] for message in receiver.messages] == [lucky["verdict"]]
    confirmation = lucky["verdict"]["confirmation"]
    assert (confirmation["result"], confirmation["trials"], confirmation["cost_usd"]) == ("pass", 10, 0.1)
    assert sorted(project.calls()[20:]) == [[[], 3]] * 5 + [[[3], 3]] * 5
    assert (lucky["summary"]["stats"]["exact_match"]["value"], lucky["progress"]["done"]) == (0.9, 10)
    assert project.read_json("compare", "previous", "latest")["verdict"] == "pass"

    write(project, [3, 4])
    ran = project.run(*RUN, code=1)
    red = project.read_json("show", "latest")
    assert red["verdict"]["baseline"] == lucky["experiment_id"]
    assert "exact_match is worse in 1 case, and fresh trials confirm it" in ran.stdout
    assert "in 5 fresh trials on the baseline's code" in ran.stderr
    assert red["comparison"]["scores"]["exact_match"]["rule"] == "fresh_trials"
    assert (
        "| `c4` | `exact_match` | 1.000 | 0.000 | 10 | confirmed |"
        in project.read("show", "latest", "--markdown").stdout
    )

    evidence = red["verdict"]["confirmation"]["experiments"]
    assert [row["output"] for row in project.export(evidence[1])] == [-1] * 5
    assert (len(project.read_json("list")), len(stored(project))) == (3, 7)
    for command in ("accept", "retry", "explain"):
        assert "fresh trials" in project.read(command, evidence[0], code=2).stderr
    assert "fresh trials" in project.read("delete", evidence[0], "--yes", code=2).stderr
    project.read("delete", red["experiment_id"], "--yes")
    assert len(stored(project)) == 4
    project.read("delete", stored(project)[0], "--yes")  # The trials that ran its code go too.
    assert stored(project) == [lucky["experiment_id"], confirmation["experiments"][1]]


def test_the_old_rule_stays_where_fresh_trials_cannot_run(project):
    library = project.root.parent / "library"
    library.touch()
    write(project, at_import=f"Path({str(library)!r}).read_text()")
    project.run(*RUN)
    library.unlink()
    for case, flags, why in [
        (1, ["--no-confirm"], "It was run with --no-confirm."),
        (2, ["--max-cost", "0.15"], "They would cost more than --max-cost allows."),
        (3, [], "The baseline's code could not run. No worker could load the eval."),
    ]:
        write(project, [case], flaky=True)
        verdict = project.json(*RUN, *flags, code=1)["verdict"]
        assert "With fewer than 30 paired cases" in verdict["reasons"][0]
        assert "unconfirmed" in verdict["warnings"][0]
        assert why in verdict["warnings"][0]
    assert "FileNotFoundError" in verdict["warnings"][0]
    assert sum(broken in ([1], [2]) for broken, _ in project.calls()) == 20


@pytest.mark.drill
def test_a_suite_that_is_killed_amid_its_fresh_trials_resumes_to_the_same_verdicts(project):
    write(project)
    project.run(*RUN, "--sweep", "arm=a,b")
    write(
        project,
        [3],
        before="first or probe.wait_at(); first = first or case.config['arm'] == 'b'",
        flaky=True,
    )
    running = project.start(*RUN, "--sweep", "arm=a,b")
    running.wait_until(lambda: project.calls().count([[3], 3]) > 2, "fresh trials began")
    running.kill()
    project.open_gate()
    suite = project.json("resume", "latest", code=1)
    assert [one["verdict"]["confirmation"]["result"] for one in suite["experiments"]] == [
        "pass",
        "regression",
    ]
    assert [one["verdict"]["confirmation"]["trials"] for one in suite["experiments"]] == [12, 12]
    whole_usd = sum(one["summary"]["usage"]["cost_usd"] for one in suite["experiments"])
    whole_usd += (
        fresh_usd := sum(one["verdict"]["confirmation"]["cost_usd"] for one in suite["experiments"])
    )
    headline = f", cost ${whole_usd:.4f}, including 24 fresh trials for ${fresh_usd:.4f}"
    assert headline in project.read("show", "latest").stdout
    project.read("delete", suite["suite_id"], "--yes")
    assert len(stored(project)) == 2


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_a_standing_fleet_confirms_a_detached_run_through_a_pause(project, fleet):
    fleet.add_worker()
    fleet.add_orchestrator()
    write(project)
    project.run(*RUN)
    write(project, [3], before="first or probe.wait_at()")
    run_id = project.run(*RUN, "--detach", "--concurrency", "1").stdout.strip()
    wait_until(lambda: project.calls().count([[3], 3]) == 2, "fresh trials began")
    project.read("pause", run_id)
    project.open_gate()
    wait_until(lambda: not any(one["running"] for one in project.read_json("status")["experiments"]))
    assert all(one["paused"] for one in project.read_json("status")["experiments"])
    assert project.calls().count([[3], 3]) == 2
    project.run("resume", run_id, "--detach")
    wait_until(lambda: not project.read_json("status")["experiments"], "it ended")
    assert project.read_json("show", "latest")["verdict"]["confirmation"]["result"] == "regression"
    assert len(project.calls()) == 30
    assert project.json("explain", run_id)["items"] == ["sums_eval.py"]


ASKING = """
    import httpx
    from evalfleet import Case, Eval

    import a, b, c, d, e, f, g, h

    def agent(text, case):
        for step in (a, b, c, d, e, f, g, h):
            text = step.edit(text)
        asked = {{"model": "house", "messages": [{{"role": "user", "content": text[: case.config["limit"]]}}]}}
        return httpx.post("{url}/v1/chat/completions", json=asked).json()["choices"][0]["message"]["content"]

    cases = [Case(text, expected=text, id=text) for text in ("one", "two", "six", "Seven")]
    echo = Eval("echo", data=cases, task=agent, config={{"limit": 9, "tone": "dry"}})
"""


class _Echo(BaseHTTPRequestHandler):
    """A provider whose second model shouts."""

    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][0]["content"]
        message = {"role": "assistant", "content": text.upper() if self.server.model == "house-2" else text}
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        body = json.dumps(
            {"model": self.server.model, "choices": [{"message": message}], "usage": usage}
        ).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Echo) as server:
        server.model = "house-1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.drill
def test_explain_names_a_file_a_config_key_and_the_provider(project, provider):
    def edit(names, body):
        for name in names:
            project.write(f"{name}.py", f"def edit(text):\n    return {body}\n")

    run = "run", "echo_eval.py", "--baseline", "previous"
    project.write("echo_eval.py", ASKING.format(url=f"http://127.0.0.1:{provider.server_port}"))
    edit("abcdefgh", "text")
    project.run(*run)

    keyed = project.json(*run, "--set", "limit=3", "--set", "tone=warm", "--explain", code=1)
    assert (keyed["explanation"]["cause"], keyed["explanation"]["items"]) == ("config", ["limit"])
    assert "```diff\n@@ config limit @@\n-9\n+3\n```" in project.read("show", "latest", "--markdown").stdout

    edit("abcdefgh", "text.strip()")
    edit("c", "text.lower()")
    project.run(*run, "--no-confirm", code=1)
    calls = project.run("explain", "latest", "--json")
    assert (calls.json["cause"], calls.json["items"]) == ("code", ["c.py"])
    assert calls.stderr.startswith(
        "Explaining echo may take up to 123 trials: 1 regressed case, and 8 changes"
    )
    assert calls.json["trials"] <= 123
    assert "-    return text\n+    return text.lower()" in calls.json["diff"]
    assert "+    return text.lower()" in project.read("show", "latest").stdout

    edit("c", "text")
    provider.model = "house-2"
    outside = project.json(*run, "--explain", code=1)
    assert "on the baseline's code too" in outside["verdict"]["reasons"][0]
    assert outside["explanation"]["cause"] == "outside"
    assert outside["explanation"]["notes"] == ["The provider now answers as house-2, and was house-1."]

    provider.model = "house-1"
    assert project.run("explain", "latest").stdout.startswith("Cause of the drop in echo: noise")
