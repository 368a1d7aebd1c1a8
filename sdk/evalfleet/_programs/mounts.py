"""Which of the machine's files a sandbox shows: the system, the program's installation and the project."""

import functools
import os
import pwd
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from evalfleet._boundary import origin
from evalfleet._declare.case import case_files
from evalfleet._programs.program import Program
from evalfleet._runtime.patches import patches

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store")
_OF_ETC = (
    *("alternatives", "ld.so.cache", "passwd", "group", "os-release", "localtime", "mime.types", "protocols"),
    *("services", "fonts", "ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "crypto-policies", "java*", "R"),
)
"""The rest may hold secrets, which the program could read if the worker is root."""
_OF_A_PREFIX = ("bin", "lib", "lib64", "libexec", "include", "share", "conf")
_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".py", ".pyz", ".sh", ".rb", ".pl", ".php", ".lua", ".jar")
_PRIVATE = re.compile(r"\.env(\..*|rc)?|.*\.env|\.evalfleet|\.git")
_NOT_SEARCHED = ("node_modules", "site-packages", "__pycache__")
_MAX_LINKS = 20
_TMP = Path("/tmp")


def system() -> list[str]:
    """Return bubblewrap's arguments for the system alone."""
    return [word for path in _system() for word in _showing(path)]


def arguments(program: Program, executable: str, folder: Path, sockets: Iterable[Path]) -> list[str]:
    """Return bubblewrap's arguments for all that this program may see. It may write only `folder`."""
    script = next((word for word in program.argv[1:] if word.endswith(_SCRIPTS)), "")
    files = tuple(file for file in (executable, script) if file.startswith("/"))
    own = tuple(file for file in files if not Path(file).is_relative_to(folder))
    _forget_with_the_guard()
    shown = _shown(program.beside, program.env.get("PATH"), own, program.readable)
    shown = {path: is_shown for path, is_shown in shown.items() if not f"{path}/".startswith(f"{folder}/")}
    private = [path for path, is_shown in shown.items() if not is_shown and path.exists()]
    words = [word for path, is_shown in shown.items() for word in (_showing if is_shown else _hiding)(path)]
    words += [word for path in sockets for word in ("--ro-bind", str(path), str(path))]
    words += ["--bind", str(folder), str(folder)]
    # The folders on the way to those would be writable in the private /tmp, and a write there would seem to work.
    deep = (path.parts for path in (*shown, folder) if len(path.parts) > 3)
    tops = {_TMP / parts[2] for parts in deep if parts[1] == "tmp"} - shown.keys()
    tops = set() if shown.get(_TMP) else tops
    return [
        *(word for top in tops for word in ("--tmpfs", str(top))),
        *words,
        *(word for path in (*tops, *filter(Path.is_dir, private)) for word in ("--remount-ro", str(path))),
    ]


def _showing(path: Path) -> list[str]:
    if path.is_symlink() and path.parts[1] != "etc":
        return ["--symlink", os.path.realpath(path), str(path)]
    return ["--ro-bind-try", str(path), str(path)]


def _hiding(path: Path) -> list[str]:
    if path.is_dir():
        return ["--tmpfs", str(path)]
    return ["--ro-bind", os.devnull, str(path)] if path.exists() else []


@functools.cache
def _system() -> list[Path]:
    found = [
        *(Path("/", name) for name in _SYSTEM),
        *(p for glob in _OF_ETC for p in Path("/etc").glob(glob)),
    ]
    return list(filter(Path.exists, found))


@functools.lru_cache(maxsize=64)
def _shown(
    beside: Path, search: str | None, files: tuple[str, ...], more: tuple[Path, ...]
) -> dict[Path, bool]:
    """Return what to show and what to hide within that, outermost first."""
    finder = Program([], beside, True, {"PATH": search} if search else {}, ())
    wanted = [*_system(), *more]
    for file in (sys.executable, *files):
        for runs in (file, *filter(None, map(finder.find, _interpreters(file)))):
            wanted += [path for hop in _hops(Path(runs)) for path in _installation(hop)]
    root = origin.project_root
    project = root if root and beside.is_relative_to(root) else beside
    hidden = [*_homes(), Path(os.environ.get("EVALFLEET_HOME") or ".evalfleet").expanduser().resolve()]
    # An eval that lies in the home folder does not make all of that its project.
    if not any(path.is_relative_to(project) for path in (*_homes(), Path(tempfile.gettempdir()).resolve())):
        wanted.append(project)
        hidden += _private_in(project)
    hidden += [file.resolve() for file in case_files]
    wanted += [path.resolve() for path in wanted if path.parts[1:2] != ("etc",)]
    choices = dict.fromkeys(hidden, False) | dict.fromkeys(filter(Path.exists, wanted), True)
    changes: dict[Path, bool] = {}
    for path in sorted(choices, key=lambda path: len(path.parts)):
        if choices[path] != next((changes[up] for up in path.parents if up in changes), False):
            changes[path] = choices[path]
    return changes


@patches.once
def _forget_with_the_guard() -> None:
    patches.on_removal(_shown.cache_clear)


def _homes() -> set[Path]:
    homes = {Path(home) for home in [os.environ.get("HOME")] if home}
    with suppress(KeyError):
        homes.add(Path(pwd.getpwuid(os.getuid()).pw_dir))
    # A service's home may be `/`, or one of the system's folders.
    return {path for home in homes for path in (home, home.resolve())} - {Path("/"), *_system()}


def _interpreters(file: str) -> list[str]:
    """Return the programs that a script's first line names."""
    with suppress(OSError), Path(file).open("rb") as script:
        if script.read(2) == b"#!":
            words = os.fsdecode(script.readline(256)).split()
            return [word for word in words if word[0] == "/" or not set(word) & set("/-=")][:2]
    return []


def _hops(file: Path) -> Iterator[Path]:
    """Yield a file, and each link on the way to what it really is."""
    yield file.resolve()
    for _ in range(_MAX_LINKS):
        yield file
        if not file.is_symlink():
            return
        file = Path(os.path.normpath(file.parent / file.readlink()))


def _installation(file: Path) -> Iterator[Path]:
    """Yield what a program needs of the place where it is installed, which may be within the home folder."""
    yield file
    folder, prefix = file.parent, file.parent.parent
    if "node_modules" in file.parts:
        yield Path(*file.parts[: file.parts.index("node_modules") + 1])
    elif prefix in _homes() or prefix == Path("/"):
        return
    elif (settings := prefix / "pyvenv.cfg").is_file():
        yield prefix
        if base := re.search(r"^home\s*=\s*(.+)", settings.read_text(errors="replace"), re.MULTILINE):
            yield from _prefix(Path(base[1].strip()).parent)
    elif folder.name == "shims":  # pyenv, rbenv and their like
        yield prefix
    elif folder.name == "bin":
        yield from _prefix(prefix)


def _prefix(prefix: Path) -> Iterator[Path]:
    # `~/.local/share` is other programs' data, and keyrings too.
    return (prefix / name for name in _OF_A_PREFIX if (prefix.name, name) != (".local", "share"))


def _private_in(project: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(project):
        yield from (Path(folder, name).resolve() for name in (*folders, *files) if _PRIVATE.fullmatch(name))
        folders[:] = [name for name in folders if name not in _NOT_SEARCHED and not _PRIVATE.fullmatch(name)]
