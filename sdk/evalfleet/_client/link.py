"""A client's connection to the registry."""

import os
import threading
import weakref
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


class Link:
    """A connection that is made on first use, and again after `close()`, so that a report outlives its client."""

    def __init__(self, settings: Settings, patience_s: float) -> None:
        self._settings = settings
        self._patience_s = patience_s
        self._lock = threading.Lock()
        self._registry: Registry | None = None
        self._stack = ExitStack()
        self._finalizer = weakref.finalize(self, self._stack.close)
        _links.add(self)

    @property
    def registry(self) -> "Registry":
        with self._lock:
            if self._registry is None:
                if not (self._settings.registry_url or hasattr(os, "fork")):
                    raise InputError("Windows has no local store. Set EVALFLEET_REGISTRY_URL, or use WSL.")
                from evalfleet_orchestrator.drive.connection import connect

                connected = self._stack.enter_context(connect(self._settings, protocol=True))
                self._registry = connected.using(patience_s=self._patience_s)
            return self._registry

    def close(self) -> None:
        with self._lock:
            self._registry = None
            self._stack.close()

    def leave_to_parent(self) -> None:
        """Go on in a forked child with the parent's registry, a local one too, but not on its connections."""
        self._finalizer.detach()
        _inherited.append(self._stack)
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._finalizer = weakref.finalize(self, self._stack.close)
        if self._registry:
            self._registry = self._stack.enter_context(closing(self._registry.with_own_connections()))


_links: weakref.WeakSet[Link] = weakref.WeakSet()
_inherited: list[ExitStack] = []
"""The parent's connections, which stay open: closing a SQLite connection in a child can harm the parent's."""


def _after_fork() -> None:
    for link in _links:
        link.leave_to_parent()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_after_fork)
