"""An eval's `allow`: what may act for real."""

from collections.abc import Iterable

from evalfleet._boundary.policy import Allow
from evalfleet_core.base.checks import check_name, quote
from evalfleet_core.base.errors import InputError


def check_allow(allow: object) -> list[str]:
    if allow is None:
        return []
    if isinstance(allow, str | bytes) or not isinstance(allow, Iterable):
        raise InputError(f"allow must be a list, not {quote(allow)}. Write allow=[...].")
    return Allow(check_name("In allow, the entry", entry) for entry in allow).entries
