"""Packing an eval's project as a code snapshot, and sending the registry the pieces that it lacks."""

import json
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evalfleet_core import snapshots
from evalfleet_core.base.errors import InputError
from evalfleet_core.secrets.known import known_secrets
from evalfleet_core.snapshots import PIECE_BYTES, File, digest_of, listing_pieces, snapshot_digest
from evalfleet_workers.project.archives import unpacked

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

COPIED_BYTES = 32_000_000
"""So much of the most recently changed files is copied, as those may change again before they are sent."""

_COPIES, _SOURCES, _PACKED = "snapshot-copies", "snapshot-sources.jsonl", "snapshot.json"
_NAMED = 5
_UNPACKED_BYTES = 128_000_000
"""How much is unpacked in all to be searched, so that a folder of archives does not hold up a start."""


class _Source(NamedTuple):
    """Where a piece can be read again."""

    digest: str
    file: str
    start: int
    size: int
    is_copied: bool
    """Whether `start` is a place among the copies, and not in the file."""


class _Search:
    """A search for the secrets that this process knows, in consecutive pieces."""

    def __init__(self) -> None:
        known = known_secrets()
        self._variables = {
            os.fsencode(text): variable
            for text, variable in known.items()
            if not any(other != text and other in text for other in known)
        }
        self._overlap = max(map(len, self._variables), default=1)
        self._file, self._end = "", b""
        self._room = _UNPACKED_BYTES if known else 0

    def variable_in(self, file: str, piece: bytes) -> str | None:
        is_first = file != self._file
        searched = piece if is_first else self._end + piece
        self._file, self._end = file, searched[-self._overlap :]
        for contents in unpacked(file, piece) if is_first and self._room > 0 else ():
            self._room -= len(contents)
            if variable := self._find(contents):
                return variable
        return self._find(searched)

    def _find(self, data: bytes) -> str | None:
        return next((name for secret, name in self._variables.items() if secret in data), None)


def project_root(eval_file: Path) -> Path:
    """Return the nearest folder with a `pyproject.toml`, else the eval file's own."""
    eval_file = eval_file.resolve()
    return next((up for up in eval_file.parents if (up / "pyproject.toml").is_file()), eval_file.parent)


def relative(path: Path, folder: Path) -> str:
    name, prefix = str(path), f"{folder}/"
    return name[len(prefix) :] if name.startswith(prefix) else os.path.relpath(path, folder)


def measure(paths: Iterable[Path], found: dict[Path, os.stat_result], eval_file: Path) -> None:
    """Add the paths to `found`, and refuse them if that is then past a limit."""
    for path in paths:
        with suppress(FileNotFoundError):
            found[path] = path.stat()
        if len(found) > snapshots.MAX_FILES:
            break
    sizes = {path: own.st_size for path, own in found.items() if stat.S_ISREG(own.st_mode)}
    if len(found) > snapshots.MAX_FILES or sum(sizes.values()) > snapshots.MAX_BYTES:
        raise _too_large(sizes, eval_file, too_many=len(found) > snapshots.MAX_FILES)


def pack(found: dict[Path, os.stat_result], eval_file: Path, folder: Path) -> str:
    """Read the files, leave in the folder what `send` needs, and return the snapshot's digest.

    It depends only on the files' names, contents and executable bits.
    """
    root, search = project_root(eval_file), _Search()
    files: list[File] = []
    leaking: dict[Path, str] = {}
    with (folder / _COPIES).open("wb") as copies, (folder / _SOURCES).open("w") as sources:

        def note(piece: bytes, file: str, start: int, copy: bool) -> str:
            source = _Source(digest_of(piece), file, copies.tell() if copy else start, len(piece), copy)
            if copy:
                copies.write(piece)
            print(json.dumps(source), file=sources)
            return source.digest

        for path, own in sorted(found.items(), key=lambda item: -item[1].st_mtime):
            if stat.S_ISDIR(own.st_mode):
                files.append(File(f"{relative(path, root)}/", 0, False, []))
                continue
            copy, size, pieces = copies.tell() + own.st_size <= COPIED_BYTES, 0, []
            for piece in _pieces(path):
                if variable := search.variable_in(str(path), piece):
                    leaking[path] = variable
                    break
                pieces.append(note(piece, str(path), size, copy))
                size += len(piece)
            files.append(File(relative(path, root), size, bool(own.st_mode & stat.S_IXUSR), pieces))
        if leaking:
            raise _holds_a_secret(leaking, eval_file)
        listing = [note(piece, "", 0, True) for piece in listing_pieces(sorted(files))]
    (folder / _PACKED).write_text(json.dumps([str(eval_file), listing]))
    return snapshot_digest(listing)


def send(registry: "Registry", folder: Path) -> None:
    """Store the snapshot that was packed into this folder, if one was."""
    from evalfleet_core.client.snapshots import Snapshots

    if (folder / _PACKED).exists():
        eval_file, listing = json.loads((folder / _PACKED).read_text())
        Snapshots(registry).send(listing, partial(_read_again, folder, Path(eval_file)))


def _pieces(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                yield piece
    except OSError as error:
        raise InputError(f"Cannot read {path} for the code snapshot: {error.strerror}.") from None


def _read_again(folder: Path, eval_file: Path, digests: Sequence[str]) -> Iterator[bytes]:
    """Yield these pieces. They are searched again, since whoever packed them was not given the fleet's keys."""
    wanted, search = set(digests), _Search()
    with (folder / _SOURCES).open() as sources:
        for source in (_Source(*json.loads(line)) for line in sources):
            if source.digest not in wanted:
                continue
            piece, path = b"", Path(source.file)
            with suppress(OSError), (folder / _COPIES if source.is_copied else path).open("rb") as file:
                file.seek(source.start)
                piece = file.read(source.size)
            if digest_of(piece) != source.digest:
                raise InputError(
                    f"{path} changed while the run was starting. Start it again, or leave the file out with "
                    f"{_excluding([path], eval_file)}."
                )
            if source.file and (variable := search.variable_in(source.file, piece)):
                raise _holds_a_secret({path: variable}, eval_file)
            wanted.remove(source.digest)
            yield piece
    if wanted:
        raise InputError(f"The registry asked for a piece that is not of this snapshot: {min(wanted)}.")


def _excluding(paths: Iterable[Path], eval_file: Path) -> str:
    patterns = [f"!{relative(path, eval_file.parent)}" for path in paths]
    return f"Eval(files={json.dumps(patterns, ensure_ascii=False)})"


def _holds_a_secret(variables: dict[Path, str], eval_file: Path) -> InputError:
    root, paths = project_root(eval_file), sorted(variables)[:_NAMED]
    lines = [f"{relative(path, root)} holds the secret of {variables[path]}." for path in paths]
    if more := len(variables) - len(paths):
        lines.append(f"So do {more:,} more files.")
    advice = "The code snapshot would store it. Have the agent read the variable"
    if others := [path for path in paths if path != eval_file]:
        advice += f", or leave the file out with {_excluding(others, eval_file)}"
    return InputError("\n".join([*lines, f"{advice}."]))


def _too_large(sizes: dict[Path, int], eval_file: Path, too_many: bool) -> InputError:
    root = project_root(eval_file)
    weights: Counter[Path] = Counter()
    counts: Counter[Path] = Counter()
    for path, size in sizes.items():
        within = path.parent.relative_to(root).parts[:2] if path.is_relative_to(root) else None
        folder = path.parent if within is None else root.joinpath(*within)
        weights[folder] += size
        counts[folder] += 1
    files = Counter(sizes).most_common(_NAMED)
    folders = [folder for folder, _ in (counts if too_many else weights).most_common(3)]
    largest = ", ".join(f"{relative(path, root)} ({size / 1e6:,.0f} MB)" for path, size in files)
    fullest = ", ".join(
        f"{relative(folder, root)}/ ({weights[folder] / 1e6:,.0f} MB in {counts[folder]:,} files)"
        for folder in folders
    )
    worst = folders[0] if too_many and not eval_file.is_relative_to(folders[0]) else files[0][0]
    limit = f"{snapshots.MAX_FILES:,} files" if too_many else f"{snapshots.MAX_BYTES / 1e9:g} GB"
    return InputError(
        f"The project in {root} is too large for a code snapshot: over {limit}.\n"
        f"Largest files: {largest}.\nLargest folders: {fullest}.\n"
        f"Leave out what the agent does not need, as in {_excluding([worst], eval_file)}."
    )
