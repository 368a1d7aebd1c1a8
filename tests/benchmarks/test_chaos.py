"""The chaos drill, small."""

from collections import Counter

import pytest

from benchmarks import chaos
from benchmarks.chaos_faults import ACTIONS, HTTP_LINKS, LINKS, PROCESSES, plan


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_seed_fixes_the_faults_and_every_process_and_link_is_hit(seed):
    faults = plan(seed, 46)

    assert faults == plan(seed, 46) != plan(seed + 1, 46)
    hits = Counter((fault.kind, fault.action) for fault in faults)
    assert hits.total() == 46
    assert {action for _, action in hits} == set(ACTIONS)
    assert all(hits[kind, action] >= 2 for kind in PROCESSES for action in ("kill", "freeze"))
    assert all(hits[link, action] for link in LINKS for action in ("hole", "lose replies"))
    assert all(hits[link, "proxy errors"] for link in HTTP_LINKS)


@pytest.mark.drill
@pytest.mark.usefixtures("postgres_server", "redis_server")  # They skip the test where a server is missing.
def test_the_small_drill_keeps_every_promise(tmp_path, capsys):
    passed = chaos.drill(tmp_path, seeds=[1], trials=300, fault_count=12)

    printed = capsys.readouterr().out
    assert passed, printed
    assert all(f"kill {kind}" in printed for kind in PROCESSES)
    assert all(action in printed for action in set(ACTIONS) - {"freeze", "step forward"})
