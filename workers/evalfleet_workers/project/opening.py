"""Standing between a runner's code and the ways in which it names a file: to `open`, and to a program."""

import builtins
import functools
import hashlib
import io
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from evalfleet._runtime.patches import patches


def wrap_open(around: Callable[..., Any]) -> None:
    """Have each call of `open` go to `around(original, file, mode, *args, **options)`."""
    stand_in = _Open(around)
    for module in (builtins, io):
        patches.replace(module, "open", stand_in)


def digest_of_file(path: str | Path) -> str:
    """Return the digest of the file that is really there, whatever `open` would give."""
    with io.FileIO(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def before_programs(listener: Callable[[Sequence[str], Path], None]) -> None:
    """Tell the listener the arguments and the working directory of each program that is about to start."""

    def tell(command: Any, cwd: Any) -> None:
        words = command if isinstance(command, list | tuple) else os.fsdecode(command).split()
        listener(list(map(os.fsdecode, words)), Path(os.path.realpath(os.fsdecode(cwd or "."))))

    def start(original: Callable[..., None], child: Any, /, args: Any, *rest: Any, **options: Any) -> None:
        if isinstance(args, list | tuple | str | bytes | os.PathLike):
            tell(args, options.get("cwd"))
        original(child, args, *rest, **options)

    def system(original: Callable[..., int], command: Any) -> int:
        tell(command, None)
        return original(command)

    patches.wrap(subprocess.Popen, "__init__", start)
    patches.wrap(os, "system", system)


class _Open:
    """A stand-in for `open`. It is no function, since a class that holds `open` must not bind it as a method."""

    def __init__(self, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, open)
        self._around = functools.partial(around, open)

    def __call__(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        return self._around(file, mode, *args, **options)

    def __reduce__(self) -> str:
        return "open"
