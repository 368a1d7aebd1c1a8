"""Blocking, in a Python process that an eval started, the functions that its stubs name by import path."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from evalfleet._runtime import guard
from evalfleet._tools.paths import Unresolved, resolve, stand_in


def block_paths() -> None:
    """Nothing is imported for it: each function is diverted when its module has run."""
    sys.meta_path.insert(0, _Finder())
    _divert_loaded()


def _divert_loaded() -> None:
    for path in guard.paths.copy():
        with suppress(Unresolved):
            stand_in(path, resolve(path, importing=False))


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not any(guarded.startswith(f"{name}.") for guarded in guard.paths.copy()):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _divert_loaded()
