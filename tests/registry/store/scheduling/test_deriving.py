"""Filling a retry from its source."""

import json

import pytest
from sqlalchemy import delete, update

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.base.ids import new_id, new_trace_id
from evalfleet_orchestrator.drive.loop import Watcher, take_over
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.scheduling import copying
from evalfleet_workers.finalizer import verify_shard
from tests.support.driver import Driver, played


def start_retry(source):
    """Created, with one batch copied, as a kill might leave it."""
    origin = {"experiment_id": source.id, "command": "retry", "calls_agent": True, "as_stored": False}
    new = source.new | {
        "experiment_id": new_id("experiment"),
        "plan": source.new["plan"] | {"source": origin},
    }
    source.registry.create_experiment(new)
    return source.registry.call("POST", f"experiments/{new['experiment_id']}/copy")


def resume(source, retry):
    identity = {
        "driver": "caller",
        "driver_id": source.worker_id,
        "concurrency": None,
        "dead_driver_id": None,
    }
    take_over(source.registry, retry, identity, Watcher())
    due = source.registry.dispatch(retry["experiment_id"], source.worker_id)
    return [(case_id, trial) for case_id, trial, _ in due["trials"]]


def change(database_url, *statements):
    database = Database(database_url)
    with database.write() as conn:
        for statement in statements:
            conn.execute(statement)
    database.close()


@pytest.fixture
def cancelled(registry, monkeypatch):
    """Of its 4 cases of 2 trials, c0 has a trial that failed and c3 one with no result."""
    monkeypatch.setattr(copying, "_BATCH_TRIALS", 3)
    source = Driver(registry, cases=4, trials=2)
    for trial in source.dispatch()[:-1]:
        source.commit(source.claim(*trial), score=None, outcome="error" if trial == ("c0", 1) else "ok")
    with pytest.raises(RegistryError, match="have ended"):
        start_retry(source)
    registry.end(source.id, {"reason": "Cancelled.", "case_ids": []})
    return source


def test_an_interrupted_copy_goes_on_and_damaged_trials_run_again(registry, cancelled, database_url):
    before = cancelled.results()
    gone, garbled = (schema.traces.c.trace_id == before[number]["trace_id"] for number in (3, 4))
    change(
        database_url,
        delete(schema.traces).where(gone),
        update(schema.traces).where(garbled).values(spans="[]"),
    )
    retry = start_retry(cancelled)
    assert not retry["sealed"]
    assert resume(cancelled, retry) == [("c0", 1), ("c1", 1), ("c2", 0), ("c3", 1)]
    assert registry.call("POST", f"experiments/{retry['experiment_id']}/copy")["progress"] == {
        "done": 4,
        "total": 8,
    }
    assert resume(cancelled, retry) == []
    assert list(registry.results(retry["experiment_id"])) == [before[number] for number in (0, 2, 5, 6)]
    assert cancelled.results() == before


def test_a_continuation_of_an_unfinished_rescore_scores_what_that_had_not_reached(registry):
    run = played(registry, [1, 0, 1])

    def derived(source_id, command, digest):
        how = {"experiment_id": source_id, "command": command, "calls_agent": False, "as_stored": False}
        scorers = [{"name": "right", "digest": digest, "source_digest": digest}]
        new = {
            "experiment_id": new_id("experiment"),
            "plan": run.new["plan"] | {"source": how},
            "scorers": scorers,
        }
        registry.create_experiment(run.new | new)
        return registry.copy_from_source(new["experiment_id"])["experiment_id"]

    rescore = derived(run.id, "rescore", "two")
    run.id = derived(rescore, "resume", "three")
    claims = [
        {"experiment_id": run.id, "case_id": case_id, "trial": trial, "trace_id": new_trace_id()}
        for case_id, trial in run.dispatch()
    ]
    grants = registry.sync({"worker_id": run.worker_id, "commits": [], "releases": [], "claims": claims})[
        "grants"
    ]
    assert [(one["earlier"]["marks"]["scores"]["right"], one["earlier"]["settled"]) for one in grants] == [
        (1, []),
        (0, []),
        (1, []),
    ]
    assert registry.experiment(rescore)["failure"]["continued_as"] == run.id
    with pytest.raises(RegistryError, match="has ended meanwhile"):
        derived(rescore, "resume", "three")


def test_a_pruned_source_is_carried_with_outlines_of_its_traces(registry, cancelled, database_url):
    marks = {
        key: cancelled.results()[0][key]
        for key in ("outcome", "scorer_errors", "duration_s", "usage", "error")
    }
    evidence = json.dumps(
        {"output": "!", "score_details": {"right": {"scorer": "right", "scorer_version": 1}}}
    )
    change(
        database_url,
        delete(schema.traces),
        update(schema.experiments).values(pruned_at=1),
        update(schema.results)
        .where(~schema.results.c.failed)
        .values(marks=marks | {"scores": {"right": 1}}, evidence=evidence),
    )
    retry = start_retry(cancelled)
    assert resume(cancelled, retry) == [("c0", 1), ("c3", 1)]
    assert verify_shard(registry, retry["experiment_id"], 2, 7) == {"count": 0, "faults": []}
    root, score = registry.trace(retry["experiment_id"], "c1")["spans"]
    assert (root["attributes"]["atlan.eval.evidence_complete"], score["name"]) == (False, "score.right")
