"""The Compose projects that a host folder's trials have started, so that a dead runner's can be taken down."""

from contextlib import suppress
from pathlib import Path

_FOLDER = "compose"
_PATIENCE_S = 60


def note(host: Path, project: str) -> None:
    (host / _FOLDER).mkdir(exist_ok=True)
    (host / _FOLDER / project).touch()


def forget(host: Path, project: str) -> None:
    (host / _FOLDER / project).unlink(missing_ok=True)


def take_down(host: Path) -> None:
    """Remove the containers, networks and volumes of the projects that are still noted."""
    import subprocess  # Production code that merely uses @tool should not pay for it.

    with suppress(OSError):
        stopping = [
            subprocess.Popen(
                ["docker", "compose", f"--project-name={note.name}", "down", "--volumes", "--timeout=1"],
                cwd=note.parent,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            for note in (host / _FOLDER).iterdir()
        ]
        for process in stopping:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE_S)
