import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, insert, inspect

from evalfleet import InputError
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.db.migrate import open_store, upgrade
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import metadata

TARGETS = """
    SELECT relname, attname, attstattarget FROM pg_attribute JOIN pg_stat_user_tables ON relid = attrelid
    WHERE attnum > 0
"""


def test_the_migrated_schema_is_the_declared_one(database_url):
    with closing(Database(database_url)) as database, database.alter() as conn:
        upgrade(conn)
        assert compare_metadata(MigrationContext.configure(conn), metadata) == []
        for table in metadata.tables.values():
            assert inspect(conn).get_pk_constraint(table.name)["constrained_columns"] == [
                column.name for column in table.primary_key
            ]


def test_a_new_store_is_what_the_migrations_make(database_url):
    def described(conn):
        found = inspect(conn)
        parts = [found.get_multi_columns(), found.get_multi_pk_constraint(), found.get_multi_foreign_keys()]
        for unordered in (found.get_multi_indexes(), found.get_multi_unique_constraints()):
            parts.append({table: sorted(map(repr, entries)) for table, entries in unordered.items()})
        version = conn.exec_driver_sql("SELECT * FROM alembic_version").all()
        if database.file is None:
            parts.append({(table, name): target for table, name, target in conn.exec_driver_sql(TARGETS)})
        return version, [{table: repr(entry) for table, entry in part.items()} for part in parts]

    with closing(open_store(database_url)) as database, database.alter() as conn:
        created = described(conn)
        metadata.drop_all(conn)
        conn.exec_driver_sql("DROP TABLE alembic_version")
        upgrade(conn)
        assert described(conn) == created


def test_several_may_open_a_new_store_at_once(database_url):
    with ThreadPoolExecutor(4) as threads:
        databases = list(threads.map(open_store, [database_url] * 4))
    for database in databases:
        with closing(database), database.read() as conn:
            assert set(inspect(conn).get_table_names()) == {*metadata.tables, "alembic_version"}


def test_a_newer_store_is_refused_untouched(database_url):
    with closing(Database(database_url)) as database:
        with database.write() as conn:
            conn.exec_driver_sql("CREATE TABLE alembic_version (version_num TEXT)")
            conn.exec_driver_sql("INSERT INTO alembic_version VALUES ('9999')")

        with pytest.raises(InputError, match=r"newer evalfleet \(format 9999"):
            open_store(database_url)

        with database.read() as conn:
            assert inspect(conn).get_table_names() == ["alembic_version"]
            assert conn.exec_driver_sql("SELECT * FROM alembic_version").all() == [("9999",)]


def test_an_experiments_row_has_its_tables_columns_in_order():
    assert list(ExperimentRow._fields) == metadata.tables["experiments"].columns.keys()


def test_0002_gives_released_pauses_their_kinds(database_url):
    kinds = {
        None: None,
        "Interrupted with Ctrl-C.": "asked",
        "Asked, as The cost has reached \0 \ud800": "asked",
        "The cost has reached --max-cost 2.5.": "cost_cap",
        "The store's disk is full: /data has under 16 MB left. Make room on it.": "disk_nearly_full",
        "The store's disk is full, so results cannot be stored. Make room on it.": "disk_full",
        "The disk of worker w is full. OSError: [Errno 28] No space left on device": "worker_disk_full",
    }
    with closing(Database(database_url)) as database, database.alter() as conn:
        upgrade(conn, "0001")
        (released := MetaData()).reflect(conn)
        experiments = released.tables["experiments"]
        blank = {
            column.name: column.type.python_type(0) for column in experiments.columns if not column.nullable
        }
        for key, paused in enumerate(kinds):
            names = {"key": key, "id": str(key), "name": str(key), "paused": paused and json.dumps(paused)}
            conn.execute(insert(experiments), blank | names)

    with closing(open_store(database_url)) as database, database.read() as conn:
        assert {
            row.paused: row.pause_kind for row in conn.execute(metadata.tables["experiments"].select())
        } == kinds
