"""Make the fixtures beside this file with a release's own command: `python make.py PATH/TO/bin/evalfleet`."""

import gzip
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
EVALS = """
import os
import time

from evalfleet import Eval, record_usage, scorers, tool


@tool
def find_order(number):
    return {"number": number, "city": "Z\\u00fcrich"}


def agent(number):
    record_usage("some-model", input_tokens=100, output_tokens=20, cost_usd=0.25)
    if number == 3:
        raise ValueError("no such order")
    return f"It is in {find_order(number)['city']}."


def counter(number):
    with open(os.environ["CALLS"], "a") as calls:
        print(number, file=calls)
    if number >= 3 and "HANG" in os.environ:
        time.sleep(600)
    record_usage("some-model", input_tokens=10, cost_usd=1)
    return number


def order(number):
    tools = [{"name": "find_order", "args": {"number": number % 2}}]
    return {"id": f"c{number}", "input": number, "expected": {"tools": tools}, "tags": [f"odd-{number % 2}"]}


checks = [scorers.trajectory("in_order"), scorers.tool_recall, scorers.tool_used("find_order"), scorers.matches("It")]
support = Eval("support", data=[order(number) for number in range(4)], task=agent, scores=checks)
pushed = Eval("pushed", dataset="numbers", task=lambda number: number * 2)
numbers = [{"id": f"c{number}", "input": number, "expected": number} for number in range(6)]
capped = Eval("capped", data=numbers, task=counter, scores=[scorers.exact_match, scorers.trajectory()])
killed = Eval("killed", data=numbers, task=counter, scores=[scorers.exact_match, scorers.numeric()])
"""
HARNESS = """
import evalfleet

run = evalfleet.start_experiment("outside", config={"model": "candidate"})
for case in [evalfleet.Case("hi", "HI", id="c0"), evalfleet.Case("bye", "Bye", id="c1")]:
    with run.trace(case):
        output = case.input.upper()
    run.add_result(case, output=output, scores={"exact": output == case.expected})
run.finalize()
"""


def make(command, folder):
    project, calls = folder / "project", folder / "calls"
    project.mkdir()
    (project / "evals.py").write_text(EVALS)
    (folder / "harness.py").write_text(HARNESS)
    rows = [{"id": f"c{n}", "input": n, "expected": 2 * n} for n in range(3)]
    (folder / "numbers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"cwd": project, "env": {"PATH": os.defpath, "CALLS": str(calls)}}

    def run(*args, code=0, program=command):
        ended = subprocess.run([program, *args], capture_output=True, text=True, check=False, **options)
        assert ended.returncode == code, ended
        return ended.stdout

    gates = ("--max-errors", "1", "--min-score", "tool_recall=0.5", "--max-total-cost", "5")
    run("run", "evals.py:support", *gates)
    run("run", "evals.py:support", *gates, "--baseline", "previous")
    run("dataset", "push", folder / "numbers.jsonl", "--name", "numbers")
    run("run", "evals.py:pushed", "--trials", "2")
    run(folder / "harness.py", program=command.with_name("python"))
    run("run", "evals.py:capped", "--max-cost", "2", "--concurrency", "1", code=3)

    calls.write_text("")
    argv, env = [command, "run", "evals.py:killed", "--concurrency", "2"], options["env"] | {"HANG": "1"}
    with subprocess.Popen(
        argv, cwd=project, env=env, start_new_session=True, stderr=subprocess.DEVNULL
    ) as hung:
        while len(calls.read_text().split()) < 5:
            assert hung.poll() is None
            time.sleep(0.1)
        os.killpg(hung.pid, signal.SIGKILL)

    store = project / ".evalfleet" / "registry.db"
    private = [str(folder), str(command.parents[2]), sys.base_prefix + "/lib", socket.gethostname() + ":"]
    blank_out(store, private)
    made = {"registry.db.gz": store.read_bytes()}

    outputs = {}
    for experiment in json.loads(run("list", "--json")):
        name = experiment["experiment_id"]
        results = [json.loads(line) for line in run("export", name).splitlines()]
        cases = dict.fromkeys(result["case_id"] for result in (results[0], results[-1]))
        outputs[name] = {
            "show": json.loads(run("show", name, "--json")),
            "export": results,
            "trace": {case: json.loads(run("trace", name, case, "--json")) for case in cases},
        }
    made["outputs.json.gz"] = json.dumps(outputs, indent=1).encode()
    run("backup", folder / "backup.gz")
    made["backup.gz"] = gzip.decompress((folder / "backup.gz").read_bytes())

    for name, content in made.items():
        assert not [text for text in private if text.encode() in content], name
        (HERE / name).write_bytes(gzip.compress(content, mtime=0))


def blank_out(store, texts):
    """Overwrite each text with as many x's, since a result declares the length of its trace."""
    with closing(sqlite3.connect(store, isolation_level=None)) as conn:
        columns = (
            "SELECT m.name, c.name FROM sqlite_master m, pragma_table_info(m.name) c WHERE c.type = 'TEXT'"
        )
        for table, column in conn.execute(columns).fetchall():
            for text in texts:
                blank = "".join("x" if character.isalnum() else character for character in text)
                conn.execute(f'UPDATE {table} SET "{column}" = replace("{column}", ?, ?)', (text, blank))
        conn.execute("VACUUM")


if __name__ == "__main__":
    scratch = Path(tempfile.mkdtemp()).resolve()
    try:
        make(Path(sys.argv[1]).absolute(), scratch)
    finally:
        shutil.rmtree(scratch)
