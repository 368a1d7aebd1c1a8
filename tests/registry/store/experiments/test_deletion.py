"""Deleting an experiment leaves nothing of it, and leaves its eval's history working."""

import secrets
from contextlib import closing

import pytest
from sqlalchemy import select

import evalfleet
from evalfleet import Eval, RegistryError
from evalfleet_core.client import comparisons, deleting
from evalfleet_core.gates.verdict import judge
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments.deletion import OWNER_COLUMNS
from evalfleet_registry.store.reports import findings
from tests.support import Serve
from tests.support.driver import Driver, played
from tests.support.pages import every_page

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
OF_THE_FLEET = {"workers", "uptime"}

RESCORING_EVAL = """
    from evalfleet import Eval

    e = Eval("nightly", data=[{"id": f"c{n}", "input": n, "expected": True} for n in range(12)], task=abs)
"""
MARKED_EVAL = """
    from evalfleet import Eval, Score, tool

    @tool
    def note(text):
        return text * 500

    def agent(input, case):
        print(input)
        return note(input)

    def noted(output):
        return Score(1, comment=output[:100])

    e = Eval(
        "MARKER",
        data=[{"id": f"MARKER-{n}", "input": f"MARKER {n}"} for n in range(40)],
        task=agent,
        scores=[{"name": "MARKER", "scorer": noted}],
        config={"note": "MARKER"},
    )
"""


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path, database_url, project):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVALFLEET_DATABASE_URL", database_url)
    project.env["EVALFLEET_DATABASE_URL"] = database_url


def every_row(database_url):
    with closing(Database(database_url)) as database, database.read() as conn:
        tables = (table for table in schema.metadata.sorted_tables if table.name not in OF_THE_FLEET)
        return {table.name: sorted(map(repr, conn.execute(select(table)))) for table in tables}


def run(wrong=0, **options):
    cases = [{"id": f"c{n}", "input": n, "expected": True} for n in range(12)]
    return Eval("nightly", data=cases, task=lambda number: number >= wrong).run(**options)


@on_sqlite
def test_every_column_that_names_an_experiment_is_one_that_deletion_follows():
    named = {column.name for table in schema.metadata.tables.values() for column in table.c}
    assert {name for name in named if "experiment" in name} - OWNER_COLUMNS.keys() == {
        "baseline_experiment_id"
    }


def test_nothing_of_it_is_left_in_any_table_or_in_sqlites_files(project, database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "KEPT_FROM_TRIALS", 0)
    marker = f"marker{secrets.token_hex(6)}"
    kept = run().experiment_id
    project.read("accept", kept)
    before = every_row(database_url)
    project.write("marked.py", MARKED_EVAL.replace("MARKER", marker))
    marked = project.json("run", "marked.py")["experiment_id"]
    evalfleet.compare(kept, marked)
    with evalfleet.Client() as client:
        outside = client.start_experiment(marker, config={"note": marker})
        with outside.trace(marker):
            outside.add_result(marker, output=marker, scores={marker: 1})
        outside.finalize()

    refused = project.read("delete", marked, code=2)
    assert "40 results, 40 traces" in refused.stdout and "Nothing was deleted" in refused.stderr
    # As a registry's would, this connection keeps SQLite from removing its log.
    with closing(Database(database_url)) as database, database.engine.connect() as conn:
        conn.exec_driver_sql("SELECT count(*) FROM experiments").all()
        assert project.read("delete", "latest", "--yes").stdout.endswith(
            f"Deleted {outside.experiment_id}.\n"
        )
        project.run("delete", marked, "--yes")
        assert [
            file.name for file in tmp_path.glob("store.db*") if marker.encode() in file.read_bytes()
        ] == []
    assert every_row(database_url) == before
    assert "No experiment matches" in project.read("delete", marked, "--yes", code=2).stderr


def test_verdicts_outlast_their_baseline_and_the_next_night_is_gated(project, database_url, tmp_path):
    first, second, third = (run(baseline="previous").experiment_id for _ in range(3))
    red = run(12, baseline="previous")
    said = project.read("delete", third, "--yes").stdout
    assert f"It is the baseline of these, whose verdicts stay:\n  {red.experiment_id}\n" in said
    said = project.read("delete", first, "--yes").stdout
    assert (
        f"stay:\n  {second}\nIt is in the anchor of these, whose verdicts stay:\n  {red.experiment_id}\n"
        in said
    )

    shown = project.read_json("show", red.experiment_id)
    assert (shown["verdict"], shown["comparison"]) == (red.verdict, None)
    for flags in ([], ["--markdown"]):
        assert "The baseline has since been deleted" in project.read("show", red.experiment_id, *flags).stdout
    assert third in project.read("export", red.experiment_id, "--format", "junit").stdout

    still_red, green = run(12, baseline="previous"), run(baseline="previous")
    assert [(one.verdict["result"], one.verdict["baseline"]) for one in (still_red, green)] == [
        ("regression", second),
        ("pass", second),
    ]
    with Serve(tmp_path / "serve", env={"EVALFLEET_DATABASE_URL": database_url}) as server:
        pages = every_page(server.url, of=lambda path: "/trial" not in path and "/case" not in path)
    assert "It has since been deleted." in pages[f"/experiments/{red.experiment_id}"]


@on_sqlite
def test_what_is_running_or_needed_by_a_run_is_refused(registry):
    done = played(registry, [1, 1])
    plan = {**done.new["plan"], "gates": {"baseline": done.id}}
    running = Driver(registry, plan=plan)
    for driver, why in (
        (running, "has not ended. End it first"),
        (done, f"{running.id} has not ended, and needs"),
    ):
        with pytest.raises(RegistryError, match=why):
            deleting.remove(registry, driver.id)
    registry.end(running.id, {"reason": "Cancelled.", "case_ids": []})
    assert deleting.plan(registry, done.id)["is_last_baseline"]
    verdict = judge(done.show(), plan["gates"], None).verdict
    assert verdict["result"] == "error", "A run that loses its baseline as it starts must not pass."


@on_sqlite
def test_deleting_changes_no_other_runs_turn_to_be_the_baseline(project, registry):
    old, *tries = (run().experiment_id for _ in range(3))
    comparisons.accept(registry, old)
    for one in tries:
        project.read("delete", one, "--yes")
    later = run(baseline="previous").experiment_id  # It has a key that a deleted one had.
    project.write("e.py", RESCORING_EVAL)
    rescored = project.json("rescore", old, "e.py")["experiment_id"]
    assert f"keep their copies of its results:\n  {rescored}\n" in project.read("delete", old, "--yes").stdout
    assert len(project.results(rescored)) == 12
    assert run(baseline="previous").verdict["baseline"] == later


@on_sqlite
def test_a_deletion_that_was_cut_short_is_finished_by_asking_again(project, registry, tmp_path):
    marker = f"marker{secrets.token_hex(6)}"
    done = played(registry, [1], config={"note": marker})
    deleting.remove(registry, done.id)
    assert any(marker.encode() in file.read_bytes() for file in tmp_path.glob("store.db*"))
    project.read("delete", done.id, "--yes", code=2)
    assert not any(marker.encode() in file.read_bytes() for file in tmp_path.glob("store.db*"))
