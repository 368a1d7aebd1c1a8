"""Loading an eval file in a child process.

The orchestrator's own process holds the leases, so no code of the user's runs in it, not even an import.
"""

import json
import os
import sys
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalfleet import Eval
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import redact, to_json
from evalfleet_core.model.experiments import Code, Plan, Selection
from evalfleet_orchestrator.cases import read_cases, spool
from evalfleet_orchestrator.cases.reading import NoCases
from evalfleet_orchestrator.start.submission import SNAPSHOT_FILE, Submission, add_case_secrets, prepare
from evalfleet_workers.execution.secrets import hide_environment_secrets
from evalfleet_workers.project.loading import load_eval, split_target
from evalfleet_workers.project.snapshot import pack, project_root, unpack
from evalfleet_workers.runners.child import Child, describe_exit

_REQUEST_FILE = "request.json"
_ANSWER_FILE = "answer.json"
_STDERR = 2


class Loader:
    """A child process that loads an eval while the caller starts up.

    `scoring` says that the eval is only to score the outputs of a run of that selection. Its cases then give only
    their `expected`. `pinned` is the archive and the place of stored code, in which `target` is a name.
    """

    def __init__(
        self,
        target: str,
        selection: Selection,
        *,
        overrides: Mapping[str, Any] | None = None,
        scoring: bool = False,
        pinned: tuple[bytes, Code] | None = None,
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="evalfleet-")
        self._folder = Path(self._temporary.name)
        self._target = target
        if pinned:
            (self._folder / SNAPSHOT_FILE).write_bytes(pinned[0])
        request = {"target": target, "selection": selection, "scoring": scoring, "code": pinned and pinned[1]}
        (self._folder / _REQUEST_FILE).write_text(to_json(request | {"overrides": overrides}))
        self._child = Child(__name__, str(self._folder), output=_STDERR)

    def result(self) -> Submission:
        code = self._child.wait()
        if not (self._folder / _ANSWER_FILE).exists():
            raise InputError(
                f"Cannot load {self._target}: the process that was importing it {describe_exit(code)}."
            )
        answer = json.loads((self._folder / _ANSWER_FILE).read_bytes())
        if "error" in answer:
            raise InputError(answer["error"])
        return Submission(**answer)

    def close(self) -> None:
        with self._temporary:
            self._child.kill()
            self._child.wait()


def _load(
    folder: Path,
    target: str,
    selection: Selection,
    scoring: bool,
    code: Code | None,
    overrides: dict[str, Any] | None,
) -> Submission:
    if code:
        return _load_pinned(folder, code)
    file, name = split_target(target)
    # The user's code may change the working directory.
    path = file.resolve()
    ev = load_eval(file, name, project_root(file))
    submission = prepare(ev, folder, None if scoring else selection, overrides)
    if scoring and not ev.dataset:
        submission.unread = _spool_labels(ev, folder, selection, submission.plan)
    snapshot = pack(path, ev.files)
    (folder / SNAPSHOT_FILE).write_bytes(snapshot.archive)
    submission.plan["code"] = {
        "digest": snapshot.digest,
        "eval_file": snapshot.eval_file,
        "eval_name": ev.name,
        "left_out": list(snapshot.left_out),
    }
    return submission


def _load_pinned(folder: Path, code: Code) -> Submission:
    unpack((folder / SNAPSHOT_FILE).read_bytes(), root := folder / "code")
    ev = load_eval(root / code["eval_file"], code["eval_name"], root, code["left_out"])
    submission = replace(prepare(ev, folder, None), unread="")
    # Only a file in the snapshot is sure to hold what the experiment started with.
    if isinstance(ev.data, str | os.PathLike) and (ev.folder / ev.data).resolve().is_relative_to(
        root.resolve()
    ):
        with suppress(InputError):
            _spool_all(ev, folder, None, submission.plan)
            submission.unread = None
    return submission


def _spool_labels(ev: Eval, folder: Path, selection: Selection, plan: Plan) -> str | None:
    """Spool all the eval's cases, or say why there are none. A function's may have no end but the run's limit."""
    ends = isinstance(ev.data, os.PathLike | Collection) or selection.keys() != {"limit"}
    try:
        _spool_all(ev, folder, None if ends else selection, plan)
    except NoCases as error:
        return redact(str(error))
    return None


def _spool_all(ev: Eval, folder: Path, selection: Selection | None, plan: Plan) -> None:
    variables: set[str] = set()
    spool.write(folder, read_cases(ev, selection, variables), {})
    add_case_secrets(plan, variables)


def _main(folder: Path) -> None:
    hide_environment_secrets()
    request = json.loads((folder / _REQUEST_FILE).read_bytes())
    (folder / _REQUEST_FILE).unlink()  # `--set` may have given a secret.
    try:
        answer = vars(_load(folder, **request))
    except InputError as error:
        answer = {"error": redact(str(error))}
    (folder / _ANSWER_FILE).write_text(to_json(answer))
    # An orderly exit would wait for any thread that the import started.
    os._exit(0)


if __name__ == "__main__":
    _main(Path(sys.argv.pop(1)))
