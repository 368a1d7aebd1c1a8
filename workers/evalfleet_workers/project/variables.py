"""A project's `.env` files. An experiment records the names that they define, and never the values."""

import fcntl
import fnmatch
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from evalfleet_core.base.errors import InputError
from evalfleet_core.model.experiments import Code
from evalfleet_core.secrets.known import hide_variables
from evalfleet_workers.project.files import TEMPLATES
from evalfleet_workers.project.gitignore import repository_of

_OURS = ("EVALFLEET_*", "PYTHONPATH")
"""What these say is the command's business, and the snapshot has the code that `PYTHONPATH` leads to."""
_OF_COMPOSE = ("REDIS_PASSWORD", "POSTGRES_PASSWORD", "WORKER_IMAGE")
_STAND_IN_DESCRIPTOR = 64
"""One that is free in every runner that has yet to import its eval."""


def env_files(eval_file: Path, root: Path) -> list[Path]:
    """Return the `.env` files from the eval's folder up to the root, nearest first.

    If there are none, it is the nearest above that is within the repository or the working directory.
    """
    found = [up / ".env" for up in eval_file.parents if os.path.isfile(up / ".env")]  # noqa: PTH113
    bounds = [top for top in (repository_of(root), Path.cwd()) if top and root.is_relative_to(top)]
    above = [file for file in found if any(map(file.is_relative_to, bounds))]
    return [file for file in found if file.is_relative_to(root)] or above[:1]


def read(file: Path) -> dict[str, str]:
    """Return the variables that `load_dotenv()` would take from the file, without evalfleet's own.

    Their secrets are redacted from now on, even those that the shell overrides.
    """
    hide_variables(defined := _parse(file))
    ours = [*_OURS, *_of_the_fleet(file.parent)]
    return {name: value for name, value in defined.items() if not _is_among(name, ours)}


def _of_the_fleet(folder: Path) -> list[str]:
    """Name the variables that evalfleet's own Compose file takes from `.env`, if that file is in the folder."""
    try:
        compose = (folder / "docker-compose.yml").read_text(errors="replace")
    except OSError:
        return []
    is_ours = "${EVALFLEET_API_KEY" in compose
    return [name for name in _OF_COMPOSE if is_ours and f"${{{name}:" in compose]


def hide_those_of(folder: Path) -> None:
    """Redact the secrets of the `.env` that belongs to a folder, where its variables are not ours to set."""
    for file in env_files(folder / ".env", folder):
        with suppress(InputError):
            read(file)


def _parse(file: Path) -> dict[str, str]:
    from dotenv.main import DotEnv

    try:
        values = DotEnv(file, encoding="utf-8-sig", override=False).dict()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if any("\0" in f"{name}{value}" for name, value in values.items()):
        raise InputError(f"{file} holds a NUL character, as UTF-16 text does. Save it as UTF-8.")
    return {
        _in_any_locale(name): _in_any_locale(value)
        for name, value in values.items()
        if value is not None and "=" not in name
    }


def needed(files: Iterable[Path], optional: Collection[str]) -> list[str]:
    """Name the variables that a worker must have."""
    return sorted({name for file in files for name in read(file) if not _is_among(name, optional)})


def export(files: Sequence[Path], *, before_import: bool) -> None:
    """Set the files' variables that are not set already.

    Until the eval is imported, a variable that several files define is left to it, since it may be about to
    choose `.env.test` over `.env`.
    """
    values = [read(file) for file in files]
    disputed: set[str] = set()
    if before_import:
        for file, own in zip(files, values, strict=True):
            others = [other for other in values if other is not own] + _variants(file)
            disputed |= {name for other in others for name in own if other.get(name, own[name]) != own[name]}
    for own in values:
        for name in own.keys() - disputed:
            os.environ.setdefault(name, own[name])


def on_this_machine(code: Code) -> dict[str, Path]:
    """Find an experiment's `.env` files: where they were at its start, or in the working directory's project."""
    if not (names := code.get("env_files")):
        return {}
    here = (up for up in (Path.cwd(), *Path.cwd().parents) if (up / code["eval_file"]).is_file())
    for root in (Path(code["origin"]), *here):
        if found := {name: root / name for name in names if os.path.isfile(root / name)}:  # noqa: PTH113
            return found
    return {}


def stand_in(root: Path, code: Code) -> None:
    """Give an agent that reads `.env` itself this process's values, in a file that is only in its memory.

    The checkout gets a link to a descriptor, which leads each runner to its own, and anyone else to nothing.
    """
    names = [name for name in code.get("variables", ()) if name in os.environ]
    if not (names and sys.platform == "linux"):
        return
    with os.fdopen(os.memfd_create(".env"), "wb") as file:
        file.write(os.fsencode("".join(f"{name}={_quoted(os.environ[name])}\n" for name in names)))
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _STAND_IN_DESCRIPTOR)
    for name in code["env_files"]:
        with suppress(FileExistsError):
            (root / name).symlink_to(f"/proc/self/fd/{descriptor}")


def _quoted(value: str) -> str:
    if re.fullmatch(r"[^\s'\"#\\]*", value):
        return value
    return '"{}"'.format(
        value.replace("\\", "\\\\").replace('"', '\\"').replace("\r", "\\r").replace("\n", "\\n")
    )


def lacking(code: Code, files: Iterable[Path]) -> str | None:
    """Say which of an experiment's variables neither this process nor these files have, if any."""
    names = set(code.get("variables", ())).difference(os.environ, *map(read, files))
    if not names:
        return None
    return (
        f"It lacks {', '.join(sorted(names))}, which the project's .env defines. Start it with "
        f"{'them' if len(names) > 1 else 'that'} set, or name what the agent can do without in "
        "Eval(optional_env=[...])."
    )


def _variants(file: Path) -> list[dict[str, str]]:
    """Read the files like `.env.local` and `test.env` that lie beside this one, or beside what it links to."""
    folder, found = file.resolve().parent, []
    for other in (*folder.glob(".env?*"), *folder.glob("?*.env")):
        if other.is_file() and not other.name.endswith(TEMPLATES) and other.name != ".envrc":
            try:
                found.append(_parse(other))
            except InputError:
                continue  # Such as an encrypted one, or an editor's.
    return found


def _in_any_locale(text: str) -> str:
    """Return the text as `os.environ` would have its UTF-8 bytes."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def _is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
