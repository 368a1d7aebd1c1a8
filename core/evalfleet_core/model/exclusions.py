"""Why a worker takes none of an experiment's trials."""

from typing import Literal

from typing_extensions import TypedDict

from evalfleet_core.model.scalars import Name

TroubleKind = Literal["load", "environment", "disk_full", "outdated_scorers"]
"""What a worker finds out by itself: that it cannot import the eval, or lacks a variable, room or the scorers."""
ExclusionKind = Literal[TroubleKind, "suspect", "sick"]
"""A `suspect` worker's failures are being checked. A `sick` one's have been shown to be its own."""


class Trouble(TypedDict):
    """What keeps a worker from loading an experiment's eval."""

    kind: TroubleKind
    reason: str


class Exclusion(TypedDict):
    """A worker that is kept from an experiment's trials."""

    worker_id: Name
    kind: ExclusionKind
    reason: str
