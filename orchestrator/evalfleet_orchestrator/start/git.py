"""Where in its repository's history an eval stands."""

import subprocess
from pathlib import Path

from evalfleet_core.model.experiments import Git

_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch")


def git_state(folder: Path) -> Git | None:
    """None outside a repository, and where git is absent."""
    try:
        status = subprocess.run(
            _STATUS, cwd=folder, capture_output=True, check=True, timeout=10, text=True, errors="replace"
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.splitlines()
    headers = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    commit, branch = headers.get("branch.oid"), headers.get("branch.head")
    return {
        "commit": None if commit == "(initial)" else commit,
        "branch": None if branch == "(detached)" else branch,
        "dirty": len(lines) > len(headers),
    }
