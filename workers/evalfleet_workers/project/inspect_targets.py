"""The targets `inspect:FILE[@TASK]` and `inspect:PACKAGE/TASK`.

Each comes down to a file and a name, as any target does. The name is `inspect:TASK`, and is what an experiment pins.
"""

import os
import re
from pathlib import Path
from types import ModuleType

from evalfleet._eval import Eval
from evalfleet._inspect.declaring import from_inspect, tasks_in
from evalfleet_core.base.errors import InputError

PREFIX = "inspect:"
_INSTALLED = re.compile(r"[A-Za-z_][\w-]*/\w[\w.-]*(?<!\.py)")
_STAND_INS = Path(".evalfleet", "inspect")


def split(target: str) -> tuple[Path, str]:
    spec = target.removeprefix(PREFIX)
    if is_installed(target) and not Path(spec).exists():
        return _stand_in(), target
    file, separator, name = spec.partition(f".py:{PREFIX}")  # One of a file's several tasks is loaded so.
    if not (separator or Path(spec).is_file()):
        file, separator, name = spec.rpartition(".py@")
    if not (separator or spec.endswith(".py")):
        raise InputError(
            f"{target} names no Inspect task. Give inspect:FILE.py, inspect:FILE.py@TASK, or an installed one as "
            "inspect:inspect_evals/NAME."
        )
    return (Path(f"{file}.py"), PREFIX + name) if separator else (Path(spec), PREFIX)


def is_installed(name: str) -> bool:
    """Say whether a target, or an eval's pinned name, is that of a package's task."""
    return name.startswith(PREFIX) and _INSTALLED.fullmatch(name.removeprefix(PREFIX)) is not None


def _stand_in() -> Path:
    """Return the file of an empty project, which is pinned in place of a package. It has the `.env` of this folder."""
    texts = {
        ".gitignore": "*\n",
        "pyproject.toml": "\n",
        "installed_task.py": "# The task is in a package.\n",
    }
    try:
        _STAND_INS.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            if not (file := _STAND_INS / name).is_file():  # Another load may be reading it.
                (draft := file.with_name(f".{os.getpid()}")).write_text(text)
                draft.replace(file)
    except OSError as error:
        raise InputError(
            f"Cannot write {_STAND_INS}: {error.strerror}. Run from a folder of your own."
        ) from None
    return _STAND_INS / "installed_task.py"


def candidates(module: ModuleType, name: str, shown: str) -> list[Eval]:
    """Return the eval of the task with this name, or of each in the module."""
    wanted = name.removeprefix(PREFIX)
    tasks = {wanted: wanted} if is_installed(name) else dict(tasks_in(module))
    if not tasks:
        raise InputError(f"{shown} defines no Inspect task. Mark a function that returns a Task with @task.")
    if wanted and wanted not in tasks:
        raise InputError(f"{shown} has no Inspect task named {wanted!r}. It defines {', '.join(tasks)}.")
    found = {own: from_inspect(tasks[own]) for own in ([wanted] if wanted else tasks)}
    for own, ev in found.items():
        ev.folder, ev.found_as = Path(module.__file__ or "").parent, PREFIX + own
    return list(found.values())
