"""The client of the routes that a replay, or a run that reuses replies, reads."""

from typing import TYPE_CHECKING, cast
from urllib.parse import quote

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


def check_recordings(registry: "Registry", experiment_id: str) -> bool:
    """Raise `no_recordings`, which says why, if the experiment cannot have any. Say whether its calls seem to."""
    return not registry.call("GET", f"experiments/{quote(experiment_id, safe='')}/recordings")[
        "seems_unrecorded"
    ]


def fetch_case(registry: "Registry", experiment_id: str, case_id: str) -> str:
    """Return a pinned case as it is stored."""
    found = registry.call("GET", f"experiments/{quote(experiment_id, safe='')}/case", case_id=case_id)
    return cast(str, found["body"])
