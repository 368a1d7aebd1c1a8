"""Noting the pinned files that each scorer reads, such as a case's rubric, so that an edit shows as a changed case."""

import functools
import os
from collections.abc import Callable
from typing import Any, cast

from opentelemetry import context

from evalfleet_workers.project.opening import digest_of_file, wrap_open
from evalfleet_workers.project.unpacked import Unpacked

CONTEXT_KEY = "evalfleet.scorer_files"
"""Of the running scorer's dict, which takes each file's digest by its path in the snapshot."""
_MAX_FILES = 50
_DIGEST_CHARS = 12


def note_reads(unpacked: Unpacked) -> None:
    top = f"{unpacked.top}/"

    def around(original: Callable[..., Any], file: Any, mode: str, *args: Any, **options: Any) -> Any:
        opened = original(file, mode, *args, **options)
        read = cast(dict[str, str] | None, context.get_value(CONTEXT_KEY))
        if read is None or len(read) >= _MAX_FILES or isinstance(file, int) or opened.writable():
            return opened
        if (path := os.path.realpath(os.fsdecode(file))).startswith(top) and unpacked.holds(path):
            read[path.removeprefix(top)] = _digest(path)
        return opened

    wrap_open(around)


@functools.lru_cache(maxsize=4096)
def _digest(path: str) -> str:
    return digest_of_file(path)[:_DIGEST_CHARS]
