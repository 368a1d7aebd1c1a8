from contextlib import closing, contextmanager

import pytest

from evalfleet.errors import RegistryError
from evalfleet_registry.store import prune
from evalfleet_registry.store.migrate import open_store
from tests.registry.driver import Driver


def test_a_run_commits_between_batches_and_keeps_its_traces(registry, database_url, monkeypatch):
    ended, running = Driver(registry, cases=5), Driver(registry, cases=6)
    for case_id, _ in ended.dispatch():
        ended.commit(ended.claim(case_id))
    registry.end(ended.id, None)
    kept, waiting = (ended.show(), ended.results()), iter(running.dispatch())
    running.commit(running.claim(*next(waiting)))
    brief_write = prune._brief_write

    @contextmanager
    def after_a_commit(database):
        assert running.commit(running.claim(*next(waiting))) == "stored"
        with brief_write(database) as conn:
            yield conn

    with closing(open_store(database_url)) as database:
        assert prune.plan(database, 1) == []
        [old] = prune.plan(database, 0)
        with monkeypatch.context() as patch:
            patch.setattr(prune, "_BATCH_TRACES", 2)
            patch.setattr(prune, "_brief_write", after_a_commit)
            assert (old.id, old.traces, prune.drop(database, old)) == (ended.id, 5, 5)
        prune.reclaim(database)
        assert prune.plan(database, 0) == []

    assert (ended.show(), ended.results()) == kept
    assert [len(registry.trace(running.id, f"c{n}", 0)["spans"]) for n in range(5)] == [1] * 5
    with pytest.raises(RegistryError, match="were pruned") as refusal:
        registry.trace(ended.id, "c0", 0)
    assert refusal.value.code == "trace_pruned"
