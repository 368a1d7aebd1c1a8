"""Starts `evalfleet` commands by forking a process that has done their imports, which are half a short command's CPU.

Each is still a process of its own, with its own session, folder, environment and output. Run as a script, this file is
the process that forks.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

_IMPORTED = (
    *("evalfleet_registry.server", "evalfleet_registry.api.app", "evalfleet_orchestrator.runs"),
    *("evalfleet_orchestrator.drive.drivers", "evalfleet_workers.service", "evalfleet_workers.worker"),
    *(
        "sqlalchemy.dialects.sqlite",
        "celery.worker",
        "kombu.transport.memory",
        "httpcore",
        "rich.console",
        "click",
    ),
)
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "OTEL_", "EVALFLEET_GUARD", "CELERY")


class Starter:
    """The test's end of the process that forks. That is started when it is first needed."""

    def __init__(self, env):
        self._env = env
        self._popen = None
        self._turn = threading.Lock()

    def can_start(self, env):
        """Say whether a new interpreter would be the same under this environment."""
        return all(
            env.get(name) == self._env.get(name)
            for name in {*env, *self._env}
            if name.startswith(_READ_AT_START)
        )

    def start(self, argv, cwd, env, out, err):
        with self._turn:
            if self._popen is None:
                self._endings = tempfile.TemporaryDirectory(prefix="endings-")
                self._popen = subprocess.Popen(
                    [sys.executable, "-P", __file__, self._endings.name],
                    env=self._env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                )
            print(json.dumps([argv, str(cwd), env, str(out), str(err)]), file=self._popen.stdin, flush=True)
            pid = int(self._popen.stdout.readline())
        return Forked(pid, Path(self._endings.name, str(pid)), argv)

    def close(self):
        if self._popen:
            self._popen.communicate()
            self._endings.cleanup()


class Forked:
    """What `Process` needs of a `Popen`."""

    def __init__(self, pid, ending, argv):
        self.pid, self._ending, self._argv, self._code = pid, ending, argv, None

    def poll(self):
        if self._code is None and self._ending.is_symlink():
            self._code = int(self._ending.readlink().name)
            self._ending.unlink()  # The id may be used again.
        return self._code

    def wait(self, timeout_s):
        deadline = time.monotonic() + timeout_s
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self._argv, timeout_s)
            time.sleep(0.02)
        return self._code

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _note_endings(*_):
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            Path(_endings, str(ended[0])).symlink_to(str(os.waitstatus_to_exitcode(ended[1])))


def _fork_on_request():
    """Return in each child, once that is set up as its command."""
    signal.signal(signal.SIGCHLD, _note_endings)
    while line := sys.stdin.readline():
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            sys.argv, cwd, env, *outputs = json.loads(line)
            os.setsid()
            os.chdir(cwd)
            os.environ.clear()
            os.environ.update(env)
            print(os.getpid(), flush=True)
            for number, path in enumerate([os.devnull, *outputs]):
                os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), number)
                os.close(opened)
            return
    sys.exit()


if __name__ == "__main__":
    import gc
    import importlib

    _endings = sys.argv[1]
    for name in _IMPORTED:
        importlib.import_module(name)
    gc.freeze()
    _fork_on_request()
    from evalfleet_cli.main import main

    sys.exit(main())
