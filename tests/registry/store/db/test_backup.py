import gzip
import shutil
import tracemalloc
from contextlib import closing
from importlib import import_module

import pytest
from sqlalchemy import insert, inspect, select

from evalfleet import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.store import schema
from evalfleet_registry.store.db import backup, migrate
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.scheduling.clock import tick
from tests.support.driver import Driver

NEXT_MIGRATION = """
from alembic import op

revision, down_revision = "9000", {last!r}

def upgrade():
    op.rename_table("results", "renamed")
    op.execute("UPDATE renamed SET outcome = 'migrated'")
"""


def play(registry):
    driver = Driver(registry)
    driver.dispatch()
    driver.commit(driver.claim("c0"))
    return driver


def rows(url, table):
    with closing(Database(url)) as database, database.read() as conn:
        return conn.exec_driver_sql(f"SELECT * FROM {table}").all()


def table_names(url):
    with closing(Database(url)) as database, database.read() as conn:
        return inspect(conn).get_table_names()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A backup of one experiment with one result."""
    settings = Settings(tmp_path_factory.mktemp("saved"))
    with connect(settings) as registry:
        play(registry)
    backup.back_up(settings.store_url, settings.home / "store.gz")
    return settings.home / "store.gz"


def test_every_declared_table_is_carried_and_new_rows_get_new_keys(saved, database_url, tmp_path):
    with closing(migrate.open_store(database_url)) as database, database.schedule() as conn:
        tick(conn)()  # as a registry does that has been started on the new store
    _, counts = backup.restore(database_url, saved)

    assert set(counts) == set(schema.metadata.tables) - {"workers", "providers", "uptime", "upload_parts"}
    with connect(Settings(tmp_path, database_url=database_url)) as registry:
        newer = play(registry)
        assert [found["experiment_id"] == newer.id for found in registry.experiments()] == [True, False]

    before = rows(database_url, "experiments")
    with pytest.raises(InputError, match="is not empty"):
        backup.restore(database_url, saved)
    assert rows(database_url, "experiments") == before


def test_a_backup_is_of_one_moment_and_blocks_no_commit(registry, database_url, tmp_path, monkeypatch):
    driver, write_table = play(registry), backup._write_table

    def commit_midway(conn, table, write):
        if table.name == "results":
            assert driver.commit(driver.claim("c1")) == "stored"
        return write_table(conn, table, write)

    monkeypatch.setattr(backup, "_write_table", commit_midway)
    _, counts = backup.back_up(database_url, tmp_path / "store.gz")

    assert (counts["results"], counts["traces"], counts["leases"]) == (1, 1, 2)
    assert len(driver.results()) == 2


@pytest.mark.parametrize("tables_exist", [False, True])
def test_a_later_release_restores_then_migrates(saved, database_url, tmp_path, monkeypatch, tables_exist):
    later = shutil.copytree(migrate.MIGRATIONS, tmp_path / "migrations")
    (later / "versions" / "9000_next.py").write_text(NEXT_MIGRATION.format(last=migrate.revisions()[-1]))
    monkeypatch.setattr(migrate, "MIGRATIONS", later)
    if tables_exist:
        with closing(Database(database_url)) as database, database.alter() as conn:
            migrate.upgrade(conn)

    backup.restore(database_url, saved)

    assert [row.outcome for row in rows(database_url, "renamed")] == ["migrated"]
    assert rows(database_url, "alembic_version") == [("9000",)]


def test_a_later_release_backs_up_an_older_store_without_migrating_it(saved, tmp_path, monkeypatch):
    url, revision = Settings(saved.parent).store_url, migrate.revisions()[-1]
    later = shutil.copytree(migrate.MIGRATIONS, tmp_path / "migrations")
    (later / "versions" / "9000_next.py").write_text(NEXT_MIGRATION.format(last=revision))
    monkeypatch.setattr(migrate, "MIGRATIONS", later)

    backup.back_up(url, tmp_path / "again.gz")

    assert gzip.decompress((tmp_path / "again.gz").read_bytes()) == gzip.decompress(saved.read_bytes())
    assert rows(url, "alembic_version") == [(revision,)]


def test_a_bad_file_is_refused_before_the_store_is_touched(saved, tmp_path):
    whole = saved.read_bytes()
    text = gzip.decompress(whole)
    files = [
        (b"", "not an evalfleet backup"),
        (text, "still gzipped"),
        (gzip.compress(b'{"input": 1}\n'), "not an evalfleet backup"),
        (gzip.compress(b"\xff" * 100_000), "not an evalfleet backup"),
        (gzip.compress(text.replace(b'"revision":"', b'"revision":"9', 1)), "newer evalfleet"),
        (gzip.compress(text.replace(b'"version":1', b'"version":2', 1)), "newer evalfleet"),
        (whole[:-8] + bytes(8), "damaged"),
        *((whole[:size], "cut short") for size in [*range(20, len(whole), 97), len(whole) - 1]),
    ]
    for content, cause in files:
        (tmp_path / "bad.gz").write_bytes(content)
        with pytest.raises(InputError, match=cause):
            backup.restore(Settings(tmp_path / "home").store_url, tmp_path / "bad.gz")
    assert not (tmp_path / "home").exists()


def test_a_fault_found_midway_undoes_everything(saved, database_url, tmp_path):
    lines = gzip.decompress(saved.read_bytes()).splitlines(keepends=True)
    row = max(number for number, line in enumerate(lines) if line.startswith(b"["))
    for edited, cause in [
        (lines[:-1], "rows are missing"),
        (lines[:row] + lines[row + 1 :], "rows are missing"),
        ([*lines[:row], b"[1]\n", *lines[row + 1 :]], f"line {row + 1} is not"),
        (lines[: row + 1] + lines[row:], "refused a row"),
    ]:
        (tmp_path / "bad.gz").write_bytes(gzip.compress(b"".join(edited)))
        with pytest.raises(InputError, match=cause):
            backup.restore(database_url, tmp_path / "bad.gz")
        assert table_names(database_url) == []


def test_a_backup_never_leaves_half_a_file_or_overwrites_unasked(saved, tmp_path, monkeypatch):
    url, target = Settings(saved.parent).store_url, tmp_path / "store.gz"
    target.write_text("precious")
    with pytest.raises(InputError, match="pass --overwrite"):
        backup.back_up(url, target)
    with pytest.raises(InputError, match="the store itself"):
        backup.back_up(url, saved.parent / "registry.db", overwrite=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backup, "_write_table", interrupt)
        backup.back_up(url, target, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]

    backup.back_up(url, target, overwrite=True)
    assert gzip.decompress(target.read_bytes()) == gzip.decompress(saved.read_bytes())


@pytest.mark.drill
def test_bytes_survive_and_memory_stays_flat(database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "_BATCH_BYTES", 1 << 17)
    archive = bytes(range(256)) * 600
    with closing(migrate.open_store(database_url)) as database, database.write() as conn:
        for number in range(100):
            conn.execute(insert(schema.pieces).values(digest=str(number), data=archive))
    copy = Settings(tmp_path / "copy").store_url
    import_module("alembic.command")  # Loading it is no part of the peak.

    tracemalloc.start()
    try:
        backup.back_up(database_url, tmp_path / "store.gz")
        backup.restore(copy, tmp_path / "store.gz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 100 * len(archive) / 2
    with closing(Database(copy)) as database, database.read() as conn:
        assert conn.scalars(select(schema.pieces.c.data)).all() == [archive] * 100
