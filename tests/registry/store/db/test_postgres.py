"""A PostgreSQL that is far away, behind a pooler, or silent."""

import threading
from contextlib import closing

import pytest
from sqlalchemy import exc

from evalfleet import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.store.db import postgres
from evalfleet_registry.store.db.database import Database, now
from tests.support import Link, PgBouncer
from tests.support.driver import Driver

ODD = "o'; DROP TABLE leases; -- \\ %s %(key)s :id é"


def test_scheduling_takes_few_round_trips(postgres_url, tmp_path, monkeypatch):
    trips, send = [], postgres._Link.send_held

    def counted(link, *args, **kwargs):
        trips.append(link)
        return send(link, *args, **kwargs)

    def count(request):
        trips.clear()
        request()
        return len(trips)

    with connect(Settings(tmp_path, database_url=postgres_url)) as registry:
        driver = Driver(registry, cases=500)
        driver.dispatch()
        first, second = driver.claim("c0"), driver.claim("c1")
        driver.commit(first)
        monkeypatch.setattr(postgres._Link, "send_held", counted)
        assert (
            count(lambda: driver.claim("c2"))
            == count(lambda: driver.commit(second))
            == count(driver.beat)
            == 2
        )
        assert count(driver.dispatch) == 3


def test_text_in_a_statement_that_was_held_back_stays_text(postgres_url, tmp_path):
    with connect(Settings(tmp_path, database_url=postgres_url)) as registry:
        driver = Driver(registry, cases=0, seal=False)
        ids = [ODD, f"{ODD}\\", "'"]
        registry.add_cases(driver.id, {"start": 0, "cases": [(case_id, '{"input": 1}') for case_id in ids]})
        registry.seal(driver.id, 3)

        assert [driver.commit(driver.claim(*trial)) for trial in driver.dispatch()] == ["stored"] * 3
        assert [result["case_id"] for result in driver.results()] == ids


def test_the_urls_own_settings_win(postgres_url):
    def settings(query=""):
        with closing(Database(postgres_url + query)) as database, database.read() as conn:
            given = conn.connection.driver_connection.info.get_parameters()
            limits = "lock_timeout", "idle_in_transaction_session_timeout"
            shown = [conn.exec_driver_sql(f"SHOW {name}").scalar() for name in limits]
            return given["connect_timeout"], given["keepalives_idle"], *shown

    assert settings() == ("4", "5", "25s", "20s")
    assert settings("?connect_timeout=9&keepalives_idle=60&options=-c%20lock_timeout%3D0") == (
        "9",
        "60",
        "0",
        "20s",
    )
    with pytest.raises(InputError, match="socket_timeout must be whole seconds"):
        settings("?socket_timeout=soon")


def test_a_silent_connection_is_given_up_and_takes_the_others_with_it(
    postgres_server, postgres_url, monkeypatch
):
    monkeypatch.setattr(postgres, "_PROMPT_S", 1.0)
    errors, asked = [], threading.Event()

    def long_statement():
        with pytest.raises(exc.OperationalError) as raised, database.read() as conn:
            asked.set()
            conn.exec_driver_sql("SELECT pg_sleep(60)")
        errors.append(str(raised.value))

    with Link(postgres_server.port) as link, closing(Database(link.via(postgres_url))) as database:
        waiting = threading.Thread(target=long_statement)
        waiting.start()
        asked.wait()
        with database.read(), database.read():  # Two more in the pool.
            pass
        link.heal()

        with pytest.raises(exc.OperationalError, match="did not answer"), database.schedule() as conn:
            pass
        with database.read() as conn:
            assert now(conn)
        waiting.join(20)
        assert ["did not answer" in error for error in errors] == [True]
        assert database.engine.pool.checkedout() == 0


@pytest.mark.drill
def test_a_store_works_through_pgbouncer_in_transaction_mode(
    project, postgres_server, postgres_url, tmp_path
):
    project.write(
        "echo.py",
        """
        from evalfleet import Eval

        echo = Eval("echo", data=[{"input": n, "expected": str(n)} for n in range(1200)], task=str)
        """,
    )
    with PgBouncer(tmp_path / "pgbouncer", postgres_server) as pooler:
        project.env["EVALFLEET_DATABASE_URL"] = postgres_url.replace(
            f":{postgres_server.port}", f":{pooler.port}"
        )
        ended = project.run("run", "echo.py", "--json").expect(0)

        assert ended.json["summary"]["outcomes"] == {"ok": 1200}
        assert "unavailable" not in ended.stderr
        assert len(project.export()) == 1200
        project.read("backup", tmp_path / "store.gz")
