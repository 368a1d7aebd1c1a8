"""Finds the `Eval` that `FILE[:NAME]` means."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from types import ModuleType

from evalfleet._eval import Eval
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import user_traceback
from evalfleet_workers.project.importing import import_file


def split_target(target: str) -> tuple[Path, str | None]:
    """Split `FILE[:NAME]`. Either part may hold colons of its own."""
    file, separator, name = target.partition(".py:")
    if separator and not Path(target).is_file():
        return Path(f"{file}.py"), name or None
    return Path(target), None


def load_eval(eval_file: Path, name: str | None, root: Path, left_out: Sequence[str] = ()) -> Eval:
    """Import the file and give the eval with that name or variable, or else its only one.

    Whatever goes wrong is an `InputError`. `left_out` lists what `root` lacks, if it is a snapshot.
    """
    _check_file(eval_file)
    path, root = eval_file.resolve(), root.resolve()
    shown = str(eval_file.relative_to(root) if eval_file.is_relative_to(root) else eval_file)
    try:
        module = import_file(path, root)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise InputError(_import_failure(shown, error, left_out)) from None
    return _choose(list(_declared(module)), name, shown)


def left_out_hint(error: BaseException, left_out: Sequence[str]) -> str:
    """A sentence that names `files=`, if the error is about something that the snapshot left out."""
    for missing in _missing_paths(error) if left_out else ():
        for name in left_out:
            if _is_about(missing, name):
                return (
                    f"{name} was left out of the code snapshot, as hidden, git-ignored, credential and "
                    "large files are. To send it to workers, name it in Eval(files=[...])."
                )
    return ""


def _check_file(file: Path) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give the Python file that declares the Eval.")
    if not file.is_file():
        raise InputError(f"There is no file {file}. Give the Python file that declares the Eval.")
    if file.resolve().suffix != ".py":
        raise InputError(f"{file} is not a .py file. Give the Python file that declares the Eval.")


def _import_failure(file: str, error: BaseException, left_out: Sequence[str]) -> str:
    advice = left_out_hint(error, left_out)
    if isinstance(error, SystemExit):
        advice = 'It exits when imported. Put that code under `if __name__ == "__main__":`.'
    return f"Cannot load {file}:\n{user_traceback(error).rstrip()}\n{advice}".rstrip()


def _declared(module: ModuleType) -> Iterator[tuple[str | None, Eval]]:
    """Each eval with its variable, which one in a list or a dict does not have."""
    for variable, value in list(vars(module).items()):
        # Not isinstance, which would wake a lazy proxy by asking for its class.
        kind = type(value)
        if issubclass(kind, Eval):
            yield variable, value
        elif kind in (list, tuple, dict):
            members = value.values() if kind is dict else value
            yield from ((None, member) for member in members if issubclass(type(member), Eval))


def _choose(declared: list[tuple[str | None, Eval]], name: str | None, file: str) -> Eval:
    evals = list({id(found): found for _, found in declared}.values())
    if not evals:
        raise InputError(
            f"{file} declares no Eval. Assign one to a variable at the top level: "
            'my_eval = Eval("name", data=..., task=...).'
        )
    names = ", ".join(repr(found.name) for found in evals)
    if name is None:
        if len(evals) > 1:
            raise InputError(f"{file} declares several evals: {names}. Choose one with {file}:NAME.")
        return evals[0]
    matches = [found for found in evals if found.name == name]
    matches += [found for variable, found in declared if variable == name]
    if not matches:
        raise InputError(f"{file} has no eval named {name!r}. It declares {names}.")
    chosen = matches[0]
    # Workers find the eval by its name alone.
    if sum(found.name == chosen.name for found in evals) > 1:
        raise InputError(f"{file} declares several evals named {chosen.name!r}. Give each its own name.")
    return chosen


def _missing_paths(error: BaseException | None) -> Iterator[str]:
    """What the error, or one that led to it, could not find."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, ImportError) and error.name:
            imported = re.match(r"cannot import name '(\w+)'", str(error.msg))
            module = error.name.replace(".", "/") + (f"/{imported[1]}" if imported else "")
            yield from (f"{module}.py", f"{module}/")
        elif isinstance(error, FileNotFoundError):
            # Some libraries give the path only in their message.
            yield from [str(error.filename)] if error.filename else re.findall(r"[^\s'\"]+", str(error))
        error = error.__cause__ or error.__context__


def _is_about(missing: str, left_out: str) -> bool:
    """`missing` is absolute, or relative to a folder unknown here, so the paths need only overlap."""
    wanted = tuple(part for part in PurePosixPath(missing).parts if part != "..")
    absent = PurePosixPath(left_out).parts
    is_folder = left_out.endswith("/")
    for end in range(1, len(wanted) + 1) if is_folder else [len(wanted)]:
        shared = min(end, len(absent))
        overlaps = shared and wanted[end - shared : end] == absent[-shared:]
        # A folder that is there, such as the one that holds the snapshots, only shares the name.
        if overlaps and not (missing.startswith("/") and Path(*wanted[:end]).is_dir()):
            return True
    return False
