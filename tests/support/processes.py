"""Start a command, watch it, hurt it, and leave nothing of it behind."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

EVALFLEET = Path(sys.executable).with_name("evalfleet")

_INHERITED = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "TMPDIR")


def clean_env(**variables):
    """An environment without the developer's settings, keys or proxies. A value of None unsets a variable."""
    env = {name: os.environ.get(name) for name in _INHERITED}
    env["PATH"] = os.pathsep.join([str(EVALFLEET.parent), os.environ.get("PATH", os.defpath)])
    return {name: str(value) for name, value in (env | variables).items() if value is not None}


def wait_until(condition, what="the condition", *, timeout_s=60, interval_s=0.05):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_s} s for {what}.")
        time.sleep(interval_s)
    return value


def strict_json(text):
    """Parse JSON as other languages do, which have no NaN or Infinity."""

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON.")

    return json.loads(text, parse_constant=refuse)


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return strict_json(self.stdout)

    def expect(self, code):
        """Check the exit code, unless `code` is None."""
        assert code in (None, self.code), f"Exit code {self.code}, not {code}:\n{self.output[-4000:]}"
        return self


class Process:
    """A command in its own process group, with its output in `LOG.out` and `LOG.err`.

    As a context manager it starts the command, and kills it and its descendants on the way out.
    """

    starter = None
    """A `warm.Starter`, for the `evalfleet` commands that it can start."""

    def __init__(self, argv, *, cwd, log, env=None, user=None):
        self.argv = [str(word) for word in argv]
        self.cwd = Path(cwd)
        self.env = clean_env() if env is None else env
        self._user = user
        self._out, self._err = Path(f"{log}.out"), Path(f"{log}.err")
        self._popen = None
        self._seen = set()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()

    def start(self):
        assert not self.running, f"{self.argv} is already running."
        self.cwd.mkdir(parents=True, exist_ok=True)
        self._out.parent.mkdir(parents=True, exist_ok=True)
        with self._out.open("ab") as out, self._err.open("ab") as err:
            starter = self.argv[0] == str(EVALFLEET) and self._user is None and self.starter
            if starter and starter.can_start(self.env):
                self._popen = starter.start(self.argv, self.cwd, self.env, self._out, self._err)
                return self
            self._popen = subprocess.Popen(
                self.argv,
                cwd=self.cwd,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                user=self._user,
                start_new_session=True,
            )
        return self

    # Watching

    @property
    def pid(self):
        return self._popen.pid

    @property
    def running(self):
        return self._popen is not None and self._popen.poll() is None

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    def family(self):
        """The living among this process and its descendants, with orphans that an earlier call saw."""
        if self.running:
            with suppress(psutil.NoSuchProcess):
                leader = psutil.Process(self.pid)
                self._seen |= {leader, *leader.children(recursive=True)}
        self._seen = {process for process in self._seen if _alive(process)}
        return sorted(self._seen, key=lambda process: process.pid != self.pid)

    def wait(self, timeout_s=120):
        return Finished(self._popen.wait(timeout_s), self.stdout, self.stderr)

    def wait_until(self, condition, what="the condition", **timing):
        """Like `wait_until`, but gives up as soon as this process has ended."""

        def check():
            running, value = self.running, condition()
            assert value or running, f"{self.argv} ended before {what}:\n{self.wait().output[-4000:]}"
            return value

        return wait_until(check, what, **timing)

    # Faults

    def signal(self, number):
        """Signal this process alone, as a supervisor does."""
        self.family()
        self._popen.send_signal(number)

    def interrupt(self):
        """Press Ctrl-C, which a terminal sends to the whole process group."""
        assert self.running, f"{self.argv} has already ended."
        self.family()
        os.killpg(self.pid, signal.SIGINT)

    def freeze(self):
        self._signal_family(signal.SIGSTOP)

    def thaw(self):
        self._signal_family(signal.SIGCONT)

    def kill(self):
        """`kill -9` this process and all its descendants, as a power cut would."""
        # Frozen first, so that none of them sees another die, or starts a new child.
        self.freeze()
        self._signal_family(signal.SIGKILL)
        wait_until(lambda: not self.family() and not self.running, f"{self.argv} to die", interval_s=0.01)

    def restart(self):
        self.kill()
        return self.start()

    def _signal_family(self, number):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
