"""A client's way to the registry."""

import threading
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING

from evalfleet._settings import Settings

if TYPE_CHECKING:
    from evalfleet._client import Registry


class Link:
    """Connects on first use, and again after `close()`, so that a report outlives its client."""

    def __init__(self, settings: Settings, patience_s: float) -> None:
        self._settings = settings
        self._patience_s = patience_s
        self._lock = threading.Lock()
        self._registry: Registry | None = None
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)

    @property
    def registry(self) -> "Registry":
        with self._lock:
            if self._registry is None:
                from evalfleet_orchestrator.connection import connect

                connected = self._stack.enter_context(connect(self._settings, protocol=True))
                self._registry = connected.using(patience_s=self._patience_s)
            return self._registry

    def close(self) -> None:
        with self._lock:
            self._registry = None
            self._stack.close()
