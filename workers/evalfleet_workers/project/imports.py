"""The user's code that an eval reaches through `PYTHONPATH` or an editable install, and not through its own folders."""

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from evalfleet._boundary.origin import is_users
from evalfleet_workers.project import loading
from evalfleet_workers.project.files import Project

_IMPORT = re.compile(
    rb"""\bfrom[ \t]+(\w+)[\w.]*[ \t]+import\b|(?:^|[;:])[ \t]*import[ \t]+([\w., \t]+)"""
    rb"""|\b(?:import_module|__import__)\(\s*f?["'](\w+)""",
    re.MULTILINE,
)
_WORD_IN_QUOTES = re.compile(rb"""(?<=["'/])[\w.-]+(?=["'/])""")
_MAX_SOURCE_BYTES = 2_000_000

Import = tuple[str, Path]
"""A top-level name, and the package's folder or the module's file. A namespace package may have several."""


def reached(
    project: Project, files: Iterable[Path], loaded_before: Collection[str], add: Callable[[list[Path]], None]
) -> list[Import]:
    """Find what the files import, even within a function, and what that imports. `add` is given all their files.

    They come in the order of `sys.path`.
    """
    found: list[Import] = []
    tried = {*sys.stdlib_module_names, *loading.aliases, *loaded_before}

    def imported_by(sources: Iterable[Path]) -> Iterator[Import]:
        for name in sorted({name for source in sources for name in _imported_names(source)} - tried):
            tried.add(name)
            yield from _locate(name)

    pending = [*_loaded(loaded_before), *imported_by(files)]
    while pending:
        name, path = each = pending.pop()
        if each in found or not _is_own(name, path) or path.parent in loading.searched:
            continue
        found.append(each)
        if project.root.is_relative_to(path):
            # The project is this package, or a part of it. What lies outside it must be there too.
            own = [file for file in project.beside(path) if not file.is_relative_to(project.root)]
        else:
            own = list(project.beside(path))
        own += [file for other in _named_beside(path, own, project) for file in project.beside(other)]
        add(own)
        pending += imported_by(own)
    order = [os.path.realpath(entry) for entry in sys.path]
    return sorted(found, key=lambda each: ([*order, str(each[1].parent)].index(str(each[1].parent)), each))


def put_on_path(imports: Sequence[Import]) -> None:
    """Have this process and its children import these, in the place of any that are installed."""
    folders = [
        str(path.parent) if path.name.partition(".")[0] == name else loading.link_as(name, path)
        for name, path in imports
        if path.exists()
    ]
    if folders := list(dict.fromkeys(folders)):
        sys.path[:0] = folders
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def _text(source: Path) -> bytes:
    with suppress(OSError):
        if source.suffix == ".py" and source.stat().st_size <= _MAX_SOURCE_BYTES:
            return source.read_bytes()
    return b""


def _imported_names(source: Path) -> Iterator[str]:
    lines = [line for line in _text(source).splitlines() if b"import" in line]
    for module, listed, dynamic in _IMPORT.findall(b"\n".join(lines)):
        for each in (module or listed or dynamic).decode().split(","):
            yield from re.findall(r"^\s*(\w+)", each)


def _loaded(before: Collection[str]) -> Iterator[Import]:
    """Yield where the modules that the eval has imported came from, however it named them."""
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if name in before or top in loading.aliases or type(module) is not ModuleType:
            continue
        spec = vars(module).get("__spec__")
        if spec and spec.name == name and spec.has_location and is_users(name, spec.origin):
            file = Path(spec.origin).absolute()
            depth = name.count(".") + (spec.submodule_search_locations is not None)
            path = (file, *file.parents)[min(depth, len(file.parents))]
            if "." not in name or path.name == top:
                yield top, _real(path)


def _locate(name: str) -> list[Import]:
    """Find a top-level module without importing it."""
    try:
        spec = importlib.util.find_spec(name)
    except Exception:  # Anyone's finder may raise anything.
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [(name, _real(Path(place))) for place in places]


def _real(path: Path) -> Path:
    """Resolve all but the last part, which may be a link that gives the package its name."""
    return path.parent.resolve() / path.name


def _is_own(name: str, path: Path) -> bool:
    return path.exists() and is_users(name, f"{path}/") and not _has_installed_packages(path.parent)


@functools.cache
def _has_installed_packages(folder: Path) -> bool:
    """Say whether an installer filled the folder, as `pip install --target` does."""
    return any(folder.glob("*.dist-info/RECORD"))


def _named_beside(path: Path, files: list[Path], project: Project) -> list[Path]:
    """Return what lies beside a package and is named in its source, as in `Path(__file__).parent / "prompts"`."""
    texts = (text for text in map(_text, files) if b"__file__" in text)
    words = {word.decode() for text in texts for word in _WORD_IN_QUOTES.findall(text)} - {".", ".."}
    folders = [path.parent, *([path.parent.parent] if path.parent.name == "src" else [])]
    named = (folder / word for folder in folders for word in sorted(words) if len(word) < 256)
    return [
        other
        for other in named
        if other != path
        and other.exists()
        and not project.root.is_relative_to(other)
        and project.is_plain(other)
    ]
