from collections import deque

import pytest

from evalfleet_core.base import values
from evalfleet_core.secrets import known


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    """Keep what a test hides from the other tests in its process."""
    monkeypatch.setattr(values, "_secrets", ())
    for name, empty in {"_seen": set(), "_values": {}, "_addresses": {}, "_from_headers": deque()}.items():
        monkeypatch.setattr(known, name, empty)
