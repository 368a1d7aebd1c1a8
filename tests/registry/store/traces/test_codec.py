"""A stored trace is read by its meaning, however its JSON is laid out."""

import json
from contextlib import closing

import pytest
from sqlalchemy import select

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.base.ids import new_id
from evalfleet_core.traces import attributes as attrs
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.schema import traces
from evalfleet_registry.store.traces import codec
from tests.support.driver import Driver

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def span(status, parent=None, **attributes):
    times = {"start_ns": 1, "end_ns": 2}
    return {
        "attributes": attributes,
        "status": status,
        "span_id": "s",
        "parent_span_id": parent,
        "name": "",
        **times,
    }


def test_both_ways_in_give_the_spans_back():
    spans = [span("ok", text="\0 \ud800 \u00e9", number=2**70), span("error")]
    for encoded in (codec.encode(spans), codec.encode_commit([("s", json.dumps(one)) for one in spans], "")):
        assert (
            encoded.spans
            == codec.decode(encoded.stored)
            == json.loads(codec.as_json(encoded.stored))
            == spans
        )
        assert encoded.json_bytes == len(codec.as_json(encoded.stored))


@on_sqlite
def test_errors_are_counted_and_a_retry_is_stamped_whatever_the_order_and_spacing(registry, database_url):
    driver = Driver(registry, cases=1)
    driver.dispatch()
    decoy = {"status": "error", "attributes": {attrs.EXPERIMENT_ID: driver.id}}
    spans = [span("error", "s"), span("ok", decoy=decoy, **{attrs.EXPERIMENT_ID: driver.id})]
    texts = [json.dumps(spans[0], indent=1), json.dumps(spans[1], separators=(",", ":"))]
    driver.commit(driver.claim("c0"), score=None, spans=texts)
    registry.end(driver.id, None)

    source = {"experiment_id": driver.id, "command": "retry", "calls_agent": True, "as_stored": False}
    retry_id = new_id("experiment")
    registry.create_experiment(
        driver.new | {"experiment_id": retry_id, "plan": driver.new["plan"] | {"source": source}}
    )
    registry.call("POST", f"experiments/{retry_id}/copy")

    stamped = [span["attributes"] for span in registry.trace(retry_id, "c0")["spans"]]
    assert stamped == [{}, {"decoy": decoy, attrs.EXPERIMENT_ID: retry_id}]
    with closing(Database(database_url)) as database, database.read() as conn:
        assert conn.scalars(select(traces.c.error_count)).all() == [1, 1]


@on_sqlite
def test_a_commit_whose_spans_cannot_be_read_is_refused_whole(registry):
    driver = Driver(registry, cases=1)
    driver.dispatch()
    attempt, root = driver.claim("c0"), json.dumps(span("ok"))
    for texts in (["{", root], ["1", root], [root, "{}"], [""], ["[" * 100_000]):
        with pytest.raises(RegistryError, match="spans must"):
            driver.commit(attempt, spans=texts)
    assert driver.commit(attempt) == "stored"
