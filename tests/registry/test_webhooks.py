"""The outbox and its sender, in a registry that is served from this process."""

import logging
from contextlib import closing

import pytest
from sqlalchemy import select, update

from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry import webhooks as sender
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.experiments import webhooks
from evalfleet_registry.store.schema import webhooks as table
from tests.support.driver import Driver
from tests.support.receiver import TOKEN, Receiver

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def serving(database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "RETRY_DELAYS_S", (0.01, 0.01))
    monkeypatch.setattr(sender, "_POLL_S", 0.02)
    monkeypatch.setattr(sender, "EXIT_WAIT_S", 60)
    return lambda url: connect(Settings(home=tmp_path, database_url=database_url, webhook_url=url))


def cancelled(registry):
    driver = Driver(registry)
    for _ in range(2):
        registry.end(driver.id, {"reason": "Cancelled.", "case_ids": []})
    return driver.id


def owed(database_url):
    with closing(open_store(database_url)) as database, database.read() as conn:
        return conn.scalars(select(table.c.experiment_id)).all()


def test_two_registries_announce_each_ending_once_and_no_earlier_one(serving, database_url):
    with Receiver() as receiver:
        with serving(None) as registry:
            cancelled(registry)
        with serving(receiver.url) as one, serving(receiver.url) as other:
            Driver(one)
            ended = [cancelled(registry) for registry in (one, other) * 3]
    assert sorted(message["experiment_id"] for message in receiver.messages) == sorted(ended)
    assert "X-Evalfleet-Signature" not in receiver.requests[0][0]
    assert owed(database_url) == []


@on_sqlite
@pytest.mark.parametrize(
    ("statuses", "attempts"), [((429, 200), 2), ((500,) * 9, 3), ((404,), 1), ((302,), 1)]
)
def test_retries_are_bounded_and_never_log_the_address(serving, database_url, caplog, statuses, attempts):
    caplog.set_level(logging.DEBUG)
    with Receiver(*statuses) as receiver, serving(receiver.url) as registry:
        cancelled(registry)
    assert len(receiver.requests) == attempts
    assert len({content for _, content in receiver.requests}) == 1
    assert owed(database_url) == []
    assert f"HTTP {statuses[0]}" in caplog.text
    assert TOKEN not in caplog.text


@on_sqlite
def test_a_silent_receiver_holds_up_no_exit_and_a_stale_webhook_is_dropped(
    serving, database_url, monkeypatch
):
    with Receiver(None) as receiver:
        with monkeypatch.context() as patch, serving(receiver.url) as registry:
            patch.setattr(sender, "EXIT_WAIT_S", 0.05)
            experiment_id = cancelled(registry)
            receiver.wait_for(1)
        assert owed(database_url) == [experiment_id]
        with closing(open_store(database_url)) as database, database.write() as conn:
            assert webhooks.claim(conn) is None
            conn.execute(update(table).values(created_at=0, due_at=0))
        with serving(receiver.url):
            pass
        assert (len(receiver.requests), owed(database_url)) == (1, [])


def test_the_text_line_mentions_nobody_and_links_nothing():
    odd = "`<!channel> @all [x](https://example.com)\n\x1b[2J\ud835 &" + "x" * 5000
    experiment = {"experiment_id": "e", "name": odd, "progress": {"done": 1, "total": 2}}
    stats = {f"{n}{odd}": {"value": 0.9999} for n in range(50)}
    verdict = {"result": "error", "baseline": "b", "compared_cases": 2, "reasons": [odd]}
    completed = sender.text(
        experiment | {"status": "completed", "summary": {"stats": stats}, "verdict": verdict}
    )
    failed = sender.text(experiment | {"status": "failed", "failure": {"reason": odd}})
    assert "0.999" in completed
    for line in (completed, failed):
        assert line.isprintable()
        assert len(line) < 1300
        assert not any(sign in line for sign in ("<", ">", "@", "&", "[", "://"))
        assert "channel" not in "".join(line.split("`")[::2])
