"""Writing an export to the disk, whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from evalfleet_core.base.errors import InputError


def write_whole(path: Path, chunks: Iterable[str]) -> None:
    """Write a file, and any missing folders. An earlier file stays as it was until the new one is complete."""
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device must not be replaced, and a folder refuses this.
            with path.open("w", encoding="utf-8", newline="") as stream:
                stream.writelines(chunks)
        else:
            _replace(path.resolve(), chunks)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _replace(path: Path, chunks: Iterable[str]) -> None:
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".evalfleet-{secrets.token_hex(6)}.partial")
    file = partial.open("x", encoding="utf-8", newline="")
    try:
        with file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
