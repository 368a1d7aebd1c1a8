"""One run of a program: its sandbox, its gateway and its pipes."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from evalfleet._boundary.gateway import providers
from evalfleet._boundary.gateway.forwarding import Terms
from evalfleet._boundary.gateway.server import Gateway
from evalfleet._boundary.policy import EVERYTHING, Policy
from evalfleet._boundary.request import Address
from evalfleet._programs.bubblewrap import Bubblewrap
from evalfleet._programs.program import Program
from evalfleet._programs.sandbox import Job, NoSandbox, Sandbox
from evalfleet._runtime import guard

_TIMED_OUT = 124
"""The exit code that `timeout` gives."""
_MAX_OUTPUT_BYTES = 8_000_000
_CHUNK_BYTES = 2**16
_LOOK_EVERY_S = 0.2
_LAST_REPLY_S = 2


def _sandbox(program: Program) -> Sandbox:
    return Bubblewrap() if program.is_sandboxed else NoSandbox()


def check(program: Program) -> None:
    """Raise `InputError` if this machine cannot run it, as far as that is known before a trial."""
    _sandbox(program).check()
    providers.upstreams(os.environ | program.env)
    if program.argv:
        program.with_files_beside(None).executable()
    program.check_readable()


class Run:
    """A run that is yet to start. An agent reaches the providers that this process has, and no other run does."""

    def __init__(self, program: Program, folder: Path, *, is_agent: bool) -> None:
        self.on_replies: Callable[[], None] = lambda: None
        """It is called whenever every reply so far has ended."""
        self._program, self._folder, self._is_agent = program, folder, is_agent
        self._process: subprocess.Popen[bytes] | None = None
        self._is_killed = False
        self._stopped_by: BaseException | None = None

    def finish(self, input: str, timeout_s: float | None) -> "subprocess.CompletedProcess[str]":
        """Run it to its end. This raises what the boundary stopped it with, such as `BudgetExceeded`."""
        program = self._program
        program.check_readable()
        settings = os.environ | program.env if self._is_agent or not program.is_sandboxed else program.env
        keys = providers.Keys(providers.upstreams(settings, with_ollama=self._is_agent))
        versions = {name: settings[name] for name in providers.VERSIONS if name in settings}

        def variables(own: dict[str, str], gateway_url: str) -> dict[str, str]:
            return keys.variables(own | versions | program.env, gateway_url)

        addresses = [*(provider.location.address for provider in keys.providers), *_named()]
        started = _sandbox(program).start(Job(program, self._folder, variables, addresses))
        terms = Terms(keys, program.is_sandboxed, on_idle=self.on_replies, on_stop=self._stop)
        with started.process as process:
            self._process = process
            gateway = None
            try:
                gateway = Gateway(started.listeners, terms)
                stdout, stderr, is_late = self._talk(process, input.encode(errors="replace"), timeout_s)
            finally:
                self.kill()
                if gateway:
                    gateway.close(_LAST_REPLY_S)
        if self._stopped_by:
            raise self._stopped_by
        self.on_replies()
        if is_late:
            stderr += f"\nIt did not finish within {timeout_s:g} s."
        code = _TIMED_OUT if is_late else process.returncode
        return subprocess.CompletedProcess(program.argv, code, stdout, stderr)

    def kill(self) -> None:
        """End the program and its group, from any thread, also before it has started."""
        self._is_killed = True
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _stop(self, error: BaseException) -> None:
        self._stopped_by = self._stopped_by or error
        self.kill()

    def _talk(
        self, process: "subprocess.Popen[bytes]", input: bytes, timeout_s: float | None
    ) -> tuple[str, str, bool]:
        """Do what `communicate` does, but keep only each stream's end, and wait for nothing that it left running."""
        assert process.stdin and process.stdout and process.stderr
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        read = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
        unsent, is_late, has_ended = memoryview(input), False, False
        with selectors.PollSelector() as selector:
            os.set_blocking(process.stdin.fileno(), False)
            selector.register(process.stdin, selectors.EVENT_WRITE)
            for descriptor in read:
                selector.register(descriptor, selectors.EVENT_READ)
            while not has_ended:
                is_late = deadline is not None and time.monotonic() > deadline
                if not selector.get_map():
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_LOOK_EVERY_S)
                has_ended = is_late or self._is_killed or process.poll() is not None
                for key, _ in selector.select(0 if has_ended or not selector.get_map() else _LOOK_EVERY_S):
                    if key.fd not in read:
                        unsent = _sent(key.fd, unsent)
                        if not unsent:
                            selector.unregister(key.fd)
                            process.stdin.close()
                    elif chunk := os.read(key.fd, 16 * _CHUNK_BYTES):
                        read[key.fd] += chunk
                        del read[key.fd][:-_MAX_OUTPUT_BYTES]
                    else:
                        selector.unregister(key.fd)
        stdout, stderr = (kept.decode(errors="replace") for kept in read.values())
        return stdout, stderr, is_late


def _sent(descriptor: int, unsent: memoryview) -> memoryview:
    """Write some, and return the rest. A program need not read its input."""
    try:
        return unsent[os.write(descriptor, unsent[:_CHUNK_BYTES]) :]
    except BlockingIOError:
        return unsent
    except BrokenPipeError:
        return unsent[:0]


def _named() -> list[Address]:
    """Return the addresses that the eval's `allow` and `stubs` name."""
    policy = guard.policy() or Policy()
    everything = [Address(EVERYTHING, None)] * policy.allow.everything
    return [*everything, *policy.allow.addresses, *policy.allow.url_addresses(), *policy.stubbed_addresses()]
