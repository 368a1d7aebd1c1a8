"""A stored trace is read by its meaning, however its JSON is laid out."""

import json
import random
from contextlib import closing

import pytest
from sqlalchemy import select

from evalfleet_core.base.errors import RegistryError
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.values import to_json
from evalfleet_core.traces import attributes as attrs
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.schema import traces
from evalfleet_registry.store.traces import codec
from evalfleet_workers.tracing.pooling import PoolWriter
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
    evidence = json.dumps({"output": "long " * 2000})
    items = [("s", json.dumps(one, ensure_ascii=False)) for one in spans]
    for encoded in (codec.encode(spans, {}, evidence), codec.encode_commit(items, evidence)):
        head, rest, _ = encoded.evidence_columns(evidence).values()
        stored = codec.decode(("t", "", encoded.packed, head, rest))
        assert encoded.spans == stored.pooled_spans() == spans
        assert encoded.text_bytes == stored.text_bytes
        assert codec.evidence_text(head, rest) == evidence


@pytest.mark.parametrize(
    ("returned", "sent"),
    [(dict, json.dumps), (dict, to_json), (json.dumps, str), (to_json, str), (repr, str)],
)
def test_a_tools_result_adds_little_to_its_trace_in_any_form(returned, sent):
    rng, writer, calls, messages, items = random.Random(0), PoolWriter(), [], [], []
    for _ in range(20):
        rows = [{"id": rng.getrandbits(20), "note": f'"{rng.getrandbits(60):x}"\n'} for _ in range(50)]
        calls.append({"result": (result := returned({"rows": rows}))})
        messages.append({"role": "tool", "content": sent(result)})
        items += writer.encode(span("ok", **{attrs.OUTPUT: attrs.stored_payload(result)}))
        items += writer.encode(span("ok", **{"gen_ai.input.messages": to_json(messages)}))
    encoded = codec.encode_commit(items, to_json({"tool_calls": calls}))
    assert len(encoded.packed) < 0.25 * len(encoded.evidence_rest)


def test_what_a_trace_is_compressed_against_never_changes():
    assert codec._as_known(r'{"result":"a\n"}') == r'{"result":"a\n"}'
    assert codec._as_known(r'{"result":[{},{"a":"\n","b":1}]}') == (
        r"{\"result\": [{}, {\"a\": \"\\n\", \"b\": 1}]}"
        r"{\"result\":[{},{\"a\":\"\\n\",\"b\":1}]}"
        r'{"result":[{},{"a":"\n","b":1}]}'
    )


def test_a_trace_that_is_damaged_or_has_lost_its_result_is_not_misread():
    text = " ".join(map(str, range(3000)))
    encoded = codec.encode([span("ok", text=text)], {}, text)
    head, rest, _ = encoded.evidence_columns(text).values()
    for packed, evidence in [
        (encoded.packed[:-9], (head, rest)),
        (encoded.packed, (head.replace("7", "8"), rest)),
        (encoded.packed, (None, None)),
    ]:
        with pytest.raises(ValueError, match="decompress"):
            codec.decode(("t", "", packed, *evidence))


@on_sqlite
def test_errors_are_counted_and_a_retry_is_stamped_whatever_the_order_and_spacing(registry, database_url):
    driver = Driver(registry, cases=1)
    driver.dispatch()
    decoy = {"status": "error", "attributes": {attrs.EXPERIMENT_ID: driver.id}}
    spans = [span("error", "s"), span("ok", decoy=decoy, **{attrs.EXPERIMENT_ID: driver.id})]
    texts = [json.dumps(spans[0], separators=(" , ", " : ")), json.dumps(spans[1], separators=(",", ":"))]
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
    dangling = json.dumps(span("ok") | {"pooled": [["text", "a", "~gone", 5]]})
    for texts in ([dangling], ["{", root], ["1", root], [root, "{}"], [""], ["[" * 100_000]):
        with pytest.raises(RegistryError, match="spans must"):
            driver.commit(attempt, spans=texts)
    assert driver.commit(attempt) == "stored"
