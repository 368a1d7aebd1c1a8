"""A user's project folder, and the `evalfleet` command run inside it."""

import json
import os
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

from click.testing import CliRunner

from evalfleet_cli.main import main
from tests.support.processes import EVALFLEET, Finished, Process, clean_env, strict_json

_PROBE = '''
"""Lets an agent report to its test, and wait for it, from any process."""

import json
import os
import time

FOLDER = {folder!r}


def log(entry, name="calls"):
    with open(os.path.join(FOLDER, name + ".jsonl"), "ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\\n")


def wait_at(gate="gate", timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not os.path.exists(os.path.join(FOLDER, gate + ".open")):
        if time.monotonic() > deadline:
            raise TimeoutError(gate + " was never opened")
        time.sleep(0.02)
'''


class Project:
    """Use it in a `with` block, which kills whatever it started.

    The project holds a `probe` module. In the user's code, `probe.log(entry)` adds to `project.calls()`, and
    `probe.wait_at()` blocks until `project.open_gate()`. Both take a name, for a test that needs several.
    Every command gets the variables in `env`, so `project.env |= fleet.env` moves the project to a fleet.
    """

    def __init__(self, folder):
        self._folder = Path(folder)
        self.root = self._folder / "project"
        self.env = {}
        self._probe = self._folder / "probe"
        self._probe.mkdir(parents=True)
        self._started = 0
        self._stack = ExitStack()
        self.write("probe.py", _PROBE.format(folder=str(self._probe)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    # Files

    @property
    def database(self):
        """The embedded registry's SQLite file."""
        return self.root / ".evalfleet" / "registry.db"

    def write(self, name, text):
        """Write dedented text, so that line 1 is its first line that is not empty."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def write_jsonl(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def calls(self, name="calls"):
        """What the user's code has passed to `probe.log`, in order."""
        path = self._probe / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def open_gate(self, gate="gate"):
        (self._probe / f"{gate}.open").touch()

    # Commands

    def start(self, *args, program=EVALFLEET, env=None):
        """Start `evalfleet ARGS` in the background."""
        self._started += 1
        log = self._folder / f"{self._started:02}-{Path(program).name}"
        process = Process([program, *args], cwd=self.root, log=log, env=clean_env(**self.env | (env or {})))
        return self._stack.enter_context(process)

    def run(self, *args, code=0, timeout_s=120, **options):
        """Run `evalfleet ARGS` to its end, and check its exit code unless `code` is None."""
        return self.start(*args, **options).wait(timeout_s).expect(code)

    def python(self, *args, **options):
        return self.run(*args, program=sys.executable, **options)

    def json(self, *args, **options):
        return self.run(*args, "--json", **options).json

    def read(self, *args, code=0):
        """Run a command that starts no experiment in this process, which spares it starting up."""
        unset = {name: None for name in os.environ if name.startswith("EVALFLEET_")}
        env = unset | {name: value and str(value) for name, value in self.env.items()}
        env["EVALFLEET_HOME"] = str(self.root / (env.get("EVALFLEET_HOME") or ".evalfleet"))
        ended = CliRunner().invoke(main, list(map(str, args)), env=env, catch_exceptions=False)
        return Finished(ended.exit_code, ended.stdout, ended.stderr).expect(code)

    def read_json(self, *args, code=0):
        return self.read(*args, "--json", code=code).json

    def export(self, experiment="latest"):
        """Every result, in case order."""
        return [strict_json(line) for line in self.read("export", experiment).stdout.split("\n")[:-1]]

    def results(self, experiment="latest"):
        """The results by case id, for an experiment of one trial per case."""
        rows = self.export(experiment)
        by_case = {row["case_id"]: row for row in rows}
        assert len(by_case) == len(rows), "A case has several results."
        return by_case
