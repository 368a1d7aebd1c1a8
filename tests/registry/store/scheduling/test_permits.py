"""Rate-limit permits."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from evalfleet_core.base.errors import RegistryError


def test_permits_are_shared_by_name_within_a_workspace(registry):
    def reserve(client=registry, **changes):
        body = {"name": "provider", "requests_per_s": 0.001, "burst": 1, "count": 2} | changes
        return client.call("POST", "permits", body)

    with ThreadPoolExecutor(8) as pool:
        times = sorted(due for answer in pool.map(lambda _: reserve(), range(16)) for due in answer["times"])
    # On a busy machine the client repeats a request, which wastes the permits of the first.
    gaps = [round(later - due, 2) for due, later in pairwise(times)]
    assert len(gaps) == 31 and min(gaps) == 1050 and {gap % 1050 for gap in gaps} == {0}

    for answer in (reserve(name="another"), reserve(registry.using(workspace_id="workspace_other"))):
        assert answer["times"][0] == answer["now"]

    for changes in ({"requests_per_s": 0}, {"count": 10**6}, {"name": "a\0"}, {"name": "\ud800"}):
        with pytest.raises(RegistryError) as refused:
            reserve(**changes)
        assert refused.value.status in (400, 422), changes
