"""Packing an eval's project into an archive that is named by its digest, and unpacking it on a worker."""

import hashlib
import io
import shutil
import stat
import tempfile
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from evalfleet_core.base.errors import InputError
from evalfleet_workers.project.files import Project

MAX_BYTES = 100_000_000
MAX_FILES = 20_000
MAX_LEFT_OUT = 200


class Snapshot(NamedTuple):
    """A packed project. Its paths are relative to the project's root."""

    digest: str
    archive: bytes
    eval_file: str
    left_out: list[str]
    """The paths that are not in it, the likeliest to be missed first. A folder ends in a slash."""


def project_root(eval_file: Path) -> Path:
    """Return the nearest folder with a `pyproject.toml`, else the eval file's own."""
    eval_file = eval_file.resolve()
    return next((up for up in eval_file.parents if (up / "pyproject.toml").is_file()), eval_file.parent)


def pack(eval_file: Path, files: Sequence[str] = ()) -> Snapshot:
    """Archive the project. The digest depends only on the files' names, contents and executable bits."""
    eval_file = eval_file.resolve()
    root = project_root(eval_file)
    project = Project(root, eval_file)
    sizes: dict[str, int] = {}
    total = 0
    for name, size in project.files(files):
        if name not in sizes:
            sizes[name] = size
            total += size
            if total > MAX_BYTES or len(sizes) > MAX_FILES:
                raise _too_large(root, sizes)
    archive = _zip(root, sorted(sizes))
    eval_path = eval_file.relative_to(root).as_posix()
    left_out = _likeliest_missed([name for name in project.left_out if name not in sizes], eval_path)
    return Snapshot(hashlib.sha256(archive).hexdigest(), archive, eval_path, left_out)


def unpack(archive: bytes, folder: Path) -> None:
    """Make `folder` appear with all of the archive in it, unless it is there already."""
    if folder.is_dir():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".unpacking-", dir=folder.parent))
    try:
        _extract(archive, staging)
        try:
            staging.rename(folder)
        except OSError:
            if not folder.is_dir():  # If it is, another process got there first.
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _zip(root: Path, names: list[str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            path, member = root / name, zipfile.ZipInfo(name)
            try:
                member.external_attr = (stat.S_IFREG | _permissions(path.stat().st_mode)) << 16
                archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
            except OSError as error:
                raise InputError(f"Cannot read {path} for the code snapshot: {error.strerror}.") from None
    return buffer.getvalue()


def _extract(archive: bytes, folder: Path) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            members = opened.infolist()
            if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_BYTES:
                raise InputError(f"The code snapshot is over the limit of {_limits()}.")
            for member in members:
                path = PurePosixPath(member.filename)
                if path.is_absolute() or ".." in path.parts:
                    raise InputError(f"The code snapshot holds a path outside itself: {member.filename!r}.")
                # zipfile makes no links, so no member can redirect a later one.
                written = Path(opened.extract(member, folder))
                if not member.is_dir():
                    written.chmod(_permissions(member.external_attr >> 16))
    except zipfile.BadZipFile as error:
        raise InputError(f"The code snapshot is damaged: {error}.") from None


def _permissions(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644


def _limits() -> str:
    return f"{MAX_BYTES // 1_000_000} MB or {MAX_FILES:,} files"


def _too_large(root: Path, sizes: dict[str, int]) -> InputError:
    weights: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for name, size in sizes.items():
        folder = "/".join(name.split("/")[:-1][:2]) or "."
        weights[folder] += size
        counts[folder] += 1
    largest = ", ".join(
        f"{folder}/ ({weights[folder] / 1e6:.0f} MB in {counts[folder]:,} files)"
        for folder, _ in (counts if len(sizes) > MAX_FILES else weights).most_common(3)
    )
    return InputError(
        f"The project in {root} is too large to send to workers: over {_limits()}. "
        f"Its largest folders so far: {largest}. List what the agent does not need in a .gitignore, "
        "narrow files=, or move the eval to a folder with a pyproject.toml of its own."
    )


def _likeliest_missed(names: list[str], eval_path: str) -> list[str]:
    """Rank one of each kind before a second of any, so that a thousand logs cannot crowd out one module."""
    beside_eval = PurePosixPath(eval_path).parent
    seen: Counter[tuple[PurePosixPath, str]] = Counter()
    ranked = []
    for name in sorted(names):
        path = PurePosixPath(name)
        kind = path.parent, path.suffix
        repeats = 0 if path.suffix == ".py" else seen[kind]
        seen[kind] += 1
        ranked.append((repeats, path.suffix != ".py", path.parent != beside_eval, len(path.parts), name))
    return [rank[-1] for rank in sorted(ranked)[:MAX_LEFT_OUT]]
