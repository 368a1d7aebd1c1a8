"""The maker of the month of nights, for two of them."""

import time
from contextlib import closing

import pytest

from benchmarks.month import nights
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.experiments import listing


def test_the_real_commands_make_nights_that_are_then_moved_back(tmp_path):
    made = nights.fill(tmp_path, nights=[2, 13])

    assert {name: run["exit"] for name, run in made.items()} == {"night 2": 0, "night 13": 1}
    url = nights.Settings(home=tmp_path / "project" / ".evalfleet").store_url
    with closing(open_store(url)) as database, database.read() as conn:
        first, red = listing.remaining(conn, [run["id"] for run in made.values()])
    assert len(first.summary["stats"]) == 5
    assert (red.verdict["baseline"], red.verdict["result"]) == (first.id, "regression")
    days = [(time.time() - row.created_at) / 86_400 for row in (first, red)]
    assert days == pytest.approx([28.4, 17.4], abs=0.1)
