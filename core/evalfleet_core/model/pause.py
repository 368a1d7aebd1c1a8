"""Why a running experiment starts no more trials."""

from typing import Literal, NamedTuple

PauseKind = Literal["asked", "cost_cap", "disk_nearly_full", "disk_full", "worker_disk_full"]
"""`asked` is any pause that a client requested. The two that name no worker are about the store's disk."""


class Pause(NamedTuple):
    """A pause has a message for people, and a kind for code."""

    message: str
    kind: PauseKind
