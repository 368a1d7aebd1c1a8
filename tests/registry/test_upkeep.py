"""What the registry does for PostgreSQL's planner and dead rows."""

import psycopg
import pytest

from tests.registry.driver import Driver


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_new_cases_are_analyzed_and_leases_are_vacuumed_as_trials_go_out(registry, database_url):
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
