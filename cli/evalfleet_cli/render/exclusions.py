"""The workers that take none of an experiment's trials, as `run`, `status` and the report name them."""

from collections.abc import Sequence

from evalfleet_core.base.figures import safe
from evalfleet_core.model.exclusions import Exclusion

_REASONS_SHOWN = 5
_WORKERS_NAMED = 3


def exclusion_notices(excluded: Sequence[Exclusion], whose: str = "this experiment's") -> list[str]:
    """Return a paragraph for each reason, which names the workers that share it."""
    by_reason: dict[str, list[str]] = {}
    for one in excluded:
        by_reason.setdefault(one["reason"], []).append(safe(one["worker_id"], 80))
    notices = []
    for reason, ids in list(by_reason.items())[:_REASONS_SHOWN]:
        more = f" and {len(ids) - _WORKERS_NAMED:,} more" if len(ids) > _WORKERS_NAMED else ""
        who = (
            f"Worker {ids[0]} is" if len(ids) == 1 else f"Workers {', '.join(ids[:_WORKERS_NAMED])}{more} are"
        )
        notices.append(f"{who} kept from {whose} trials. {safe(reason, multiline=True)}")
    if len(by_reason) > _REASONS_SHOWN:
        notices.append("More workers are kept from them, which --json lists.")
    return notices
