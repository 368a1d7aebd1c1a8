"""Listing the third-party packages that this process can import."""

import json
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

from evalfleet_core.model.packages import Packages
from evalfleet_core.model.working import Commit, Earlier

_METADATA_FOLDER = re.compile(r"(?P<name>[^-]+)(-(?P<version>[^-]+))?(-.*)?\.(dist|egg)-info")


def installed() -> Packages:
    """Return the versions, from the names of the metadata folders. Reading them all would delay every run."""
    found = {"python": platform.python_version()}
    for entry in sys.path:
        with suppress(OSError):
            for child in sorted(os.listdir(entry or ".")):  # noqa: PTH208
                if match := _METADATA_FOLDER.fullmatch(child):
                    name = re.sub(r"[_.]+", "-", match["name"]).lower()
                    folder = Path(entry, child)
                    found.setdefault(name, (match["version"] or _version(folder)) + _commit(folder))
    return found


def with_packages(commit: Commit, digest: str | None, earlier: Earlier | None) -> Commit:
    """Name in the commit the list that ran its agent, which for one that was only scored is the earlier result's."""
    if digest := earlier["marks"].get("packages") if earlier else digest:
        commit["marks"]["packages"] = digest
    return commit


def _version(folder: Path) -> str:
    from importlib.metadata import PathDistribution

    return PathDistribution(folder).version or "unknown"


def _commit(folder: Path) -> str:
    """Tell apart the installs from a repository, which often share a version."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        origin = json.loads((folder / "direct_url.json").read_bytes())
        return f" ({origin['vcs_info']['commit_id'][:12]})"
    return ""
