"""The one owner of what evalfleet changes in other people's modules and objects.

Whoever needs the changes calls `patches.retain()`, and makes them with `wrap`, `replace` and `after_import`,
usually in a function marked `@patches.once`. All are taken off together when the last user releases them.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()
_IMMUTABLE_TYPE = 1 << 8


class PatchSet:
    """A set of changes that stay in place for as long as anyone retains it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._installed: set[Callable[[], None]] = set()
        self._undo = ExitStack()

    def retain(self) -> Callable[[], None]:
        """Keep the changes in place until the returned function is called.

        Only the last release takes a lock, so a forked child never waits for one that its parent held.
        """
        self._users.add(user := object())
        return functools.partial(self._release, user)

    def _release(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            with self._lock:
                if not self._users:
                    self._installed.clear()
                    self._undo.close()

    def once(self, install: Callable[[], None]) -> Callable[[], None]:
        """Decorate a function that makes changes, so that it does nothing while they are in place."""

        @functools.wraps(install)
        def install_if_absent() -> None:
            with self._lock:
                if install not in self._installed:
                    install()
                    self._installed.add(install)

        return install_if_absent

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def replace(self, owner: object, name: str, value: object) -> None:
        """Replace an attribute of a module or class. If someone else then replaces ours, theirs is left alone."""
        original = vars(owner).get(name, _INHERITED)
        _set(owner, name, value)
        self.on_removal(lambda: _set(owner, name, original) if vars(owner).get(name) is value else None)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Have a function's calls go to `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)
        # Emptied on removal, since someone may have kept the wrapper, or wrapped it in turn.
        active = {around}

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if active else original(*args, **kwargs)

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(*args, **kwargs)

        is_async = inspect.iscoroutinefunction(original)
        self.replace(owner, name, functools.wraps(original)(async_wrapper if is_async else wrapper))
        self.on_removal(active.clear)

    def after_import(self, name: str, hook: Callable[[], None]) -> None:
        """Call the hook when this module has been imported, which may be at once."""
        if name in sys.modules:
            return hook()
        finder = _ImportWatcher(name, hook)
        # A new list each time, because another thread's import may be going through the old one.
        sys.meta_path = [finder, *sys.meta_path]
        self.on_removal(lambda: setattr(sys, "meta_path", [f for f in sys.meta_path if f is not finder]))


def _set(owner: object, name: str, value: object) -> None:
    if value is _INHERITED:
        delattr(owner, name)
    elif isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        import ctypes
        import gc

        # A class that is written in C, such as psycopg2's cursor, shows its attributes only through a proxy.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)


class _ImportWatcher:
    """A finder that leaves one module to the other finders, and calls a hook once it has run."""

    def __init__(self, name: str, hook: Callable[[], None]) -> None:
        self._name = name
        self._hook = hook

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path
        if name == self._name and self in finders:
            for finder in finders[finders.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    spec.loader = spec.loader and _Loader(spec.loader, self._hook)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    """A loader that calls a hook after the one that it stands for has run a module."""

    def __init__(self, loader: Any, hook: Callable[[], None]) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook()


patches = PatchSet()
