"""Loading an eval file in a child process.

The orchestrator's own process holds the leases, so no code of the user's runs in it, not even an import.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import redact, to_json
from evalfleet_core.model.experiments import Selection
from evalfleet_orchestrator.start.submission import SNAPSHOT_FILE, Submission, prepare
from evalfleet_workers.execution.secrets import hide_environment_secrets
from evalfleet_workers.project.loading import load_eval, split_target
from evalfleet_workers.project.snapshot import pack, project_root
from evalfleet_workers.runners.child import Child, describe_exit

_REQUEST_FILE = "request.json"
_ANSWER_FILE = "answer.json"
_STDERR = 2


class Loader:
    """A child process that loads an eval while the caller starts up. With no selection, it reads no data."""

    def __init__(self, target: str, selection: Selection | None) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="evalfleet-")
        self._folder = Path(self._temporary.name)
        self._target = target
        (self._folder / _REQUEST_FILE).write_text(to_json({"target": target, "selection": selection}))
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


def _load(folder: Path, target: str, selection: Selection | None) -> Submission:
    file, name = split_target(target)
    # The user's code may change the working directory.
    path = file.resolve()
    ev = load_eval(file, name, project_root(file))
    submission = prepare(ev, folder, selection)
    snapshot = pack(path, ev.files)
    (folder / SNAPSHOT_FILE).write_bytes(snapshot.archive)
    submission.plan["code"] = {
        "digest": snapshot.digest,
        "eval_file": snapshot.eval_file,
        "eval_name": ev.name,
        "left_out": list(snapshot.left_out),
    }
    return submission


def _main(folder: Path) -> None:
    try:
        answer = vars(_load(folder, **json.loads((folder / _REQUEST_FILE).read_bytes())))
    except InputError as error:
        hide_environment_secrets()
        answer = {"error": redact(str(error))}
    (folder / _ANSWER_FILE).write_text(to_json(answer))
    # An orderly exit would wait for any thread that the import started.
    os._exit(0)


if __name__ == "__main__":
    _main(Path(sys.argv.pop(1)))
