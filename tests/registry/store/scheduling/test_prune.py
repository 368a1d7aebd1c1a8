from contextlib import closing, contextmanager

import pytest

from evalfleet_core.base.errors import RegistryError
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.scheduling import prune
from tests.support.driver import Driver


def test_a_run_commits_between_batches_and_keeps_its_traces(registry, database_url, monkeypatch):
    ended, running = Driver(registry, cases=5), Driver(registry, cases=6)
    for case_id, _ in ended.dispatch():
        ended.commit(ended.claim(case_id))
    registry.end(ended.id, None)
    kept, waiting = (ended.show(), ended.results()), iter(running.dispatch())
    running.commit(running.claim(*next(waiting)))

    @contextmanager
    def then_commit(database):
        yield
        assert running.commit(running.claim(*next(waiting))) == "stored"

    with closing(open_store(database_url)) as database:
        assert prune.plan(database, 1) == []
        [old] = prune.plan(database, 0)
        with monkeypatch.context() as patch:
            patch.setattr(prune, "_BATCH_TRACES", 2)
            patch.setattr(prune, "then_rest", then_commit)
            assert (old.id, old.traces, prune.drop(database, old)) == (ended.id, 5, 5)
        prune.reclaim(database)
        assert prune.plan(database, 0) == []

    assert (ended.show(), ended.results()) == kept
    assert [len(registry.trace(running.id, f"c{n}", 0)["spans"]) for n in range(4)] == [1] * 4
    with pytest.raises(RegistryError, match="were pruned") as refusal:
        registry.trace(ended.id, "c0", 0)
    assert refusal.value.code == "trace_pruned"


def test_sqlite_gives_back_a_whole_batch_of_pages_at_a_time(tmp_path):
    with closing(open_store(f"sqlite:///{tmp_path / 'store.db'}")) as database:
        with database.write() as conn:
            conn.exec_driver_sql("CREATE TABLE filler AS SELECT zeroblob(1000000)")
            conn.exec_driver_sql("DROP TABLE filler")

        assert [prune._release_pages(database) for _ in range(2)] == [True, False]
