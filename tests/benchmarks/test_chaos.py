"""The chaos drill, small."""

from collections import Counter

import pytest

from benchmarks import chaos
from benchmarks.chaos_faults import KINDS, plan


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_seed_fixes_the_faults_and_each_kind_is_both_killed_and_frozen(seed):
    faults = plan(seed, 30)

    assert faults == plan(seed, 30) != plan(seed + 1, 30)
    hits = Counter((fault.kind, fault.action) for fault in faults)
    assert hits.total() == 30
    assert all(hits[kind, action] >= 2 for kind in KINDS for action in ("kill", "freeze"))


@pytest.mark.drill
@pytest.mark.usefixtures("postgres_server", "redis_server")  # They skip the test where a server is missing.
def test_the_small_drill_keeps_every_promise(tmp_path, capsys):
    passed = chaos.drill(tmp_path, seeds=[1], trials=240, fault_count=8)

    printed = capsys.readouterr().out
    assert passed, printed
    assert all(f"kill {kind}" in printed for kind in KINDS)
