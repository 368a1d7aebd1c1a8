"""Pinning the code of an eval that is about to run, and loading an eval from its pinned code."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from evalfleet._eval import Eval
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.experiments import Code
from evalfleet_workers.execution.secrets import hide_environment_secrets
from evalfleet_workers.project import imports, left_out, scorer_files, variables
from evalfleet_workers.project.files import Project, Reason
from evalfleet_workers.project.live.paths import lead_to_checkout
from evalfleet_workers.project.loading import files_holding, load_eval
from evalfleet_workers.project.snapshot import measure, pack, project_root, relative
from evalfleet_workers.project.unpacked import Unpacked


class Pinned(NamedTuple):
    """A packed snapshot, and the lines that the start of its run says about it."""

    code: Code
    notices: list[str]


class Live:
    """An eval, imported from the project's own files with the variables of its `.env`."""

    def __init__(self, file: Path, name: str | None) -> None:
        self._file, self._root = file.resolve(), project_root(file)
        self._env_files = variables.env_files(self._file, self._root)
        self._loaded_before = set(sys.modules)
        variables.export(self._env_files, before_import=True)
        self.eval = load_eval(file, name, self._root)
        variables.export(self._env_files, before_import=False)

    def holders(self) -> list[str]:
        """Return what tells an eval that is reached twice from two of one name."""
        return [f"{self._file}:{self.eval.found_as}"] if self.eval.found_as else files_holding(self.eval)

    def pin(self, folder: Path) -> Pinned:
        """Pack the snapshot into the folder."""
        file, root = self._file, self._root
        hide_environment_secrets()
        project = Project(root, file, self.eval.files)
        found: dict[Path, os.stat_result] = {}
        measure(project.own(), found, file)
        reached = imports.reached(
            project, list(found), self._loaded_before, lambda own: measure(own, found, file)
        )
        beside = [path for _, path in reached if not path.is_relative_to(root)]
        measure(project.named({path.parents[path.parent.name == "src"] for path in beside}), found, file)

        packed = {up for path in found for up in (path, *path.parents)} if project.left_out else set()
        passed_over = {
            relative(path, root) + "/" * path.is_dir(): reason
            for path, reason in project.left_out.items()
            if path not in packed or (path.is_dir() and not self._is_whole(path, found))
        }
        absent = [path for path in self._env_files if path not in found]
        passed_over |= {relative(path, root): Reason.CREDENTIALS for path in absent}
        eval_path = relative(file, root)
        recorded, more = left_out.recorded(passed_over, root, eval_path)
        code: Code = {
            "digest": pack(found, file, folder),
            "eval_file": eval_path,
            "eval_name": self.eval.found_as or self.eval.name,
            "left_out": [name for name in recorded if root / name not in found],
            "excluded": [name for name in recorded if project.excludes(root / name)],
            "origin": str(root),
        }
        if more:
            code["more_left_out"] = more
        named = [path for _, path in reached]
        top = Path(os.path.commonpath([root, *(path.parent for path in (*found, *named, *self._env_files))]))
        if top != root:
            code["place"] = relative(root, top)
        if reached:
            code["imports"] = [(name, relative(path, root)) for name, path in reached]
        if self._env_files:
            code["env_files"] = [relative(path, root) for path in self._env_files]
            code["variables"] = variables.needed(absent, self.eval.optional_env)
        notices = [left_out.announcement(passed_over, eval_path)]
        if pinned := [relative(path, root) for path in beside if path in found or path.is_dir()]:
            notices.append(f"Pinned with the project: {', '.join(pinned)}.")
        return Pinned(code, list(filter(None, notices)))

    @staticmethod
    def _is_whole(folder: Path, found: dict[Path, os.stat_result]) -> bool:
        """Say whether `files=` has brought back all the files of a folder that was passed over."""
        paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return all(path in found for path in paths)


def load_pinned(root: Path, code: Code) -> Eval:
    """Import the eval from a checkout of its snapshot. Only an embedded worker's has the `.env` files."""
    env_files = [root / name for name in code.get("env_files", ()) if (root / name).is_file()]
    if not env_files:
        variables.stand_in(root, code)
    imports.put_on_path(
        [(name, Path(os.path.normpath(root / path))) for name, path in code.get("imports", ())]
    )
    # The first release gave no way to say that a file is not wanted, so its experiments may do without any.
    unwanted = code.get("excluded", code["left_out"])
    scorer_files.note_reads(Unpacked.at(root, code))  # First, so that it sees where a live path has been led.
    lead_to_checkout(root, code)
    misses = left_out.fail_on_missing(root, code["left_out"], unwanted, code.get("more_left_out", ()))
    variables.export(env_files, before_import=True)
    ev = load_eval(root / code["eval_file"], code["eval_name"], root, code["left_out"])
    variables.export(env_files, before_import=False)
    if missed := misses.at_import():
        raise InputError(f"Cannot load {code['eval_file']}. {missed[0]}")
    return ev
