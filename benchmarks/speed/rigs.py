"""Where the workload runs: on a peer, on an embedded evalfleet, or on Redis and PostgreSQL."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.meters import Stopwatch
from evalfleet_core.client.registry import Registry
from tests.support import Fleet, Link, Postgres, Project, wait_until

MODES = EMBEDDED, STANDING = "embedded", "Redis and PostgreSQL"
PEERS = {
    "Inspect": (["inspect-ai==0.3.298", f"openai=={version('openai')}"], "on_inspect.py"),
    "pydantic-evals": (["pydantic-evals==2.82.0"], "on_pydantic.py"),
}
PATIENCE_S = 6 * 3600

_DIARY_LINE = len("1700000000.0000 1700000000.0000\n")


class Rig:
    """A fresh project and store. On Redis and PostgreSQL, the workers are up before it is entered."""

    def __init__(self, tool, slots, workers=1, store_delay_s=0):
        self._store_delay_s = store_delay_s
        self.tool, self.slots, self._workers = tool, slots, workers
        self.fleet = self.postgres = self.registry = None

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalfleet-speed-")))
            self.diary, self.gate = self.folder / "diary", self.folder / "gate"
            self.project = stack.enter_context(Project(self.folder))
            for file in Path(__file__).with_name("project").glob("*.py"):
                shutil.copy(file, self.project.root)
            if self.tool == STANDING:
                self.postgres = stack.enter_context(Postgres(self.folder / "postgres", durable=True))
                url = self.postgres.url()
                if self._store_delay_s:
                    link = stack.enter_context(Link(self.postgres.port))
                    link.delay_s, url = self._store_delay_s, link.via(url)
                self.fleet = stack.enter_context(Fleet(self.folder / "fleet", url))
                self.registry = Registry(self.fleet.registry.url, self.fleet.api_key)
                stack.enter_context(closing(self.registry))
                self.project.env |= self.fleet.env
                for _ in range(self._workers):
                    self.fleet.add_worker(concurrency=self.slots)
                wait_until(lambda: len(self.registry.status()["workers"]) == self._workers, "the workers")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def prepare(self, cases, diary=False, **knobs):
        self._cases = cases
        self.diary.write_bytes(b"")
        knobs |= {"cases": cases, "concurrency": self.slots, "gate": str(self.gate)}
        self.project.write("knobs.json", json.dumps(knobs | ({"diary": str(self.diary)} if diary else {})))

    def start(self, *args):
        """`evalfleet run`, unless the arguments are another command's."""
        slots = ["--concurrency", self.slots] if self.tool == EMBEDDED else []
        return self.project.start(*(args or ("run", "on_evalfleet.py")), *slots, "--json")

    def finish(self, command):
        """Wait for the verdict, and check that every score of every case is right."""
        experiment = command.wait(PATIENCE_S).expect(0).json
        scores = experiment["summary"]["scores"]
        assert experiment["status"] == "completed", experiment
        assert list(scores.values()) == [{"mean": 1, "count": self._cases}] * 3, scores

    def run(self, cases, **knobs):
        """Run the workload from start to exit, and give the stopwatch."""
        self.prepare(cases, **knobs)
        if self.tool not in PEERS:
            with Stopwatch() as watch:
                self.finish(self.start())
            return watch
        python = install(self.tool)
        with Stopwatch() as watch:
            env = {"XDG_DATA_HOME": self.folder}
            ended = self.project.run(PEERS[self.tool][1], program=python, env=env, timeout_s=PATIENCE_S)
        assert int(ended.stdout.split()[-1]) == cases, ended.output
        return watch

    def agent_runs(self):
        return self.diary.stat().st_size // _DIARY_LINE

    def spans_s(self, skip=0):
        """When each run of the agent started and ended."""
        with self.diary.open("rb") as diary:
            diary.seek(skip * _DIARY_LINE)
            return [tuple(map(float, line.split())) for line in diary]

    def stored_bytes(self):
        if self.postgres:
            with self.postgres.connect() as store:
                return store.execute("SELECT pg_database_size(current_database())").fetchone()[0]
        return sum(file.stat().st_size for file in self.project.database.parent.glob("registry.db*"))


def install(peer):
    """The interpreter of the peer's own environment, which is made once."""
    requirements = PEERS[peer][0]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = cache / "evalfleet" / "peers" / "+".join(requirements)
    python = home / "bin" / "python"
    if not (home / "installed").exists():
        print(f"Installing {' and '.join(requirements)} ...", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        (home / "installed").touch()
    return python
