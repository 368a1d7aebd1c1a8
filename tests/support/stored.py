"""What a store holds, decoded, for tests that look for something in it or damage it."""

import json
from contextlib import closing

from sqlalchemy import select

from evalfleet_core import recordings
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.traces import codec


def whole_traces(database_url):
    """Every trace's whole spans, by trace id."""
    with closing(Database(database_url)) as database, database.read() as conn:
        found = {row.trace_id: codec.decode(row) for row in conn.execute(codec.STORED)}
    return {key: list(map(trace.pool.whole, trace.pooled_spans())) for key, trace in found.items()}


def recorded(database_url):
    """Every exchange of every finished trial."""
    with closing(Database(database_url)) as database, database.read() as conn:
        pools = [codec.decode(row).pool.entries for row in conn.execute(codec.STORED)]
    return [one for pool in pools for one in recordings.exchanges_in(recordings.parts_in(pool))]


def decoded_texts(database_url):
    """The JSON of every whole span, exchange and every result's evidence, which the store keeps compressed."""
    yield from (json.dumps(span) for spans in whole_traces(database_url).values() for span in spans)
    yield from (f"{one} {one.body and one.content()}" for one in recorded(database_url))
    with closing(Database(database_url)) as database, database.read() as conn:
        yield from (codec.evidence_text(*row) for row in conn.execute(select(*codec.EVIDENCE)))


def bills(database_url):
    """What each experiment is known to have spent so far."""
    with closing(Database(database_url)) as database, database.read() as conn:
        return [tally.get("cost_usd", 0) for tally in conn.scalars(select(schema.experiments.c.tally))]
