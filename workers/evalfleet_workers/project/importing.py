"""Imports an eval file under a name by which a child process can import it too."""

import atexit
import importlib
import importlib.util
import re
import shutil
import site
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+\.", re.MULTILINE)

_shadowing: set[str] = set()
"""Folders with an eval file that is named like another module."""


def import_file(file: Path, root: Path) -> ModuleType:
    """Put the project first on `sys.path` and import the file. Both paths must be resolved."""
    top = _top_level(file, root)
    folders = [file.parent, root, root / "src", *([] if top == root else [top.parent])]
    search = [str(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
    sys.path[:] = [*search, *(entry for entry in sys.path if entry not in search)]
    if _is_taken(file.stem, file, search):
        _shadowing.add(str(file.parent))
    for folder in _shadowing.intersection(search):
        _demote(folder)
    importlib.invalidate_caches()

    name = top.stem if top == file else top.name
    # The root's name is not the same in a snapshot, and nothing above it is on the path.
    if top == root or "." in name or _is_taken(name, top, search):
        name = _alias("project" if top == root else name, top)
    module = _execute(name, top)
    if top == file:
        return module
    package = ".".join((name, *file.parent.relative_to(top).parts))
    importlib.import_module(package)
    return _execute(f"{package}.{file.stem.replace('.', '_')}", file)


def _top_level(file: Path, root: Path) -> Path:
    """The outermost package that the file is part of, or the file itself."""
    folder = file.parent
    below_root = folder != root and folder.is_relative_to(root)
    if below_root and (folder / "__init__.py").is_file() and "." not in folder.name:
        while folder.parent != root and (folder.parent / "__init__.py").is_file():
            folder = folder.parent
        return folder
    if not _RELATIVE_IMPORT.search(file.read_bytes()):
        return file
    if not below_root:
        return folder
    base = root / "src" if root / "src" in folder.parents else root
    return base / folder.relative_to(base).parts[0]


def _is_taken(name: str, path: Path, search: list[str]) -> bool:
    """Whether the name means another module: a loaded, standard or installed one, or the project's own."""
    if name in sys.modules:
        return not _is_at(getattr(sys.modules[name], "__spec__", None), path)
    if name in sys.stdlib_module_names:
        return True
    # An installed copy of the project's own package is no rival: the project comes first on the path.
    folders = search if path.is_dir() else [*search, *site.getsitepackages()]
    rivals = (PathFinder.find_spec(name, [folder]) for folder in folders)
    return any(spec and spec.origin and not _is_at(spec, path) for spec in rivals)


def _is_at(spec: ModuleSpec | None, path: Path) -> bool:
    return spec is not None and str(path) in (spec.origin, *(spec.submodule_search_locations or ()))


def _demote(folder: str) -> None:
    """Move a folder behind the libraries, so that its `json.py` or `openai.py` cannot stand in for them."""
    sys.path.remove(folder)
    libraries = site.getsitepackages()
    last = max((index for index, entry in enumerate(sys.path) if entry in libraries), default=len(sys.path))
    sys.path.insert(last + 1, folder)


def _alias(name: str, path: Path) -> str:
    """A free name for the path. A spawned process inherits only `sys.path`, so a link goes there."""
    alias = "eval_" + re.sub(r"\W", "_", name)
    while alias in sys.modules:
        if _is_at(sys.modules[alias].__spec__, path):
            return alias
        alias += "_"
    links = Path(tempfile.mkdtemp(prefix="evalfleet-"))
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    (links / (alias if path.is_dir() else f"{alias}.py")).symlink_to(path)
    sys.path.insert(0, str(links))
    return alias


def _execute(name: str, path: Path) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    source = path / "__init__.py" if path.is_dir() else path
    spec = importlib.util.spec_from_file_location(name, source) if source.is_file() else None
    if spec is None:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if source.is_file() and spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    package, _, leaf = name.rpartition(".")
    if package:
        setattr(sys.modules[package], leaf, module)
    return module
