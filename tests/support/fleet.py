"""A standing fleet on this machine."""

import secrets
from contextlib import ExitStack
from pathlib import Path

from tests.support.processes import EVALFLEET, Process, clean_env
from tests.support.services import Redis, Serve, Worker


class Fleet:
    """Redis and a registry behind a key, with no workers until `add_worker`. Use it in a `with` block."""

    def __init__(self, folder, database_url=None, lease_s=None):
        self.folder = Path(folder)
        self.api_key = secrets.token_hex(16)
        self.redis = Redis(self.folder / "redis")
        self.registry = Serve(
            self.folder / "registry",
            env={
                "EVALFLEET_API_KEY": self.api_key,
                "EVALFLEET_DATABASE_URL": database_url,
                "EVALFLEET_LEASE_S": lease_s,
            },
        )
        self.workers = []
        self._stack = ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.redis)
            stack.enter_context(self.registry)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def env(self):
        """The variables that point a command at this fleet."""
        return {
            "EVALFLEET_BROKER_URL": self.redis.url,
            "EVALFLEET_REGISTRY_URL": self.registry.url,
            "EVALFLEET_API_KEY": self.api_key,
        }

    def add(self, process):
        """Start a process that ends with the fleet."""
        return self._stack.enter_context(process)

    def add_worker(self, *args, concurrency=4, env=None):
        folder = self.folder / f"worker-{len(self.workers)}"
        worker = self.add(Worker(folder, *args, concurrency=concurrency, env=self.env | (env or {})))
        self.workers.append(worker)
        return worker

    def add_orchestrator(self, *args, name="orchestrator", env=None):
        folder = self.folder / name
        process = self.add(
            Process(
                [EVALFLEET, "orchestrator", *args],
                cwd=folder,
                log=folder,
                env=clean_env(**self.env | (env or {})),
            )
        )
        process.wait_until(lambda: "Ready" in process.stderr, "it was ready")
        return process
