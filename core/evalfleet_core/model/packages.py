"""The versions of Python and of the third-party packages that ran a trial."""

import hashlib
from collections.abc import Collection

from typing_extensions import TypedDict

from evalfleet_core.base.values import to_json

Packages = dict[str, str]
"""A package list: each version, by its package's normalised name. Python's own is under `python`."""


class PackagesUsed(TypedDict):
    """One of the package lists that an experiment's results name."""

    digest: str
    trials: int
    differing: dict[str, str | None]
    """Its version of each package that is not the same in all of them, or None if it lacks that package."""


def packages_digest(packages: Packages) -> str:
    """Return the list's name. It is short, since every result holds it."""
    return hashlib.sha256(to_json(sorted(packages.items())).encode()).hexdigest()[:16]


def differing(lists: Collection[Packages]) -> list[str]:
    """Name the packages that are not the same in all the lists: Python, then those that all have, then the rest."""
    names = [name for name in set().union(*lists) if len({own.get(name) for own in lists}) > 1]
    return sorted(names, key=lambda name: (name != "python", any(name not in own for own in lists), name))
