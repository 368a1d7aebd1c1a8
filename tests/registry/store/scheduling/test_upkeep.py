"""What the registry does for PostgreSQL's planner, dead rows and memory."""

import pytest

from evalfleet_registry.store.db.migrate import open_store
from tests.support.driver import Driver


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_new_cases_are_analyzed_and_leases_are_vacuumed_as_trials_go_out(registry, database_url):
    import psycopg

    def upkeep():
        query = "SELECT relname, analyze_count, vacuum_count FROM pg_stat_user_tables"
        with psycopg.connect(database_url) as conn:
            return {table: counts for table, *counts in conn.execute(query) if any(counts)}

    assert Driver(registry, cases=10).dispatch()
    assert upkeep() == {}

    driver = Driver(registry, cases=1000, trials=5, slots=5000)
    assert len(driver.dispatch()) == 2000
    assert upkeep() == {"cases": [1, 0]}
    assert len(driver.dispatch()) == 2000
    assert upkeep() == {"cases": [1, 0], "leases": [0, 1]}


@pytest.mark.parametrize(
    ("table", "values", "sampled"),
    [
        ("cases", "1, n, n", 6000),
        ("results", "1, n, n, 0, 'ok', false, 1, n, 1, 1, 0, '{}', '{}'", 1500),
        ("traces", "1, n, 0, 0, 0, 0, '[]'", 1500),
    ],
)
def test_analyzing_a_large_table_holds_few_of_its_rows(postgres_url, table, values, sampled):
    import psycopg

    open_store(postgres_url).close()
    said = []
    with psycopg.connect(postgres_url) as conn:
        conn.add_notice_handler(lambda notice: said.append(notice.message_primary))
        conn.execute(f"INSERT INTO {table} SELECT {values} FROM generate_series(1, 7000) AS n")
        conn.execute(f"ANALYZE VERBOSE {table}")
    assert f"; {sampled} rows in sample, 7000 estimated" in "".join(said)
