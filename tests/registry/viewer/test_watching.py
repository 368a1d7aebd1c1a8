"""Runs that are going, stuck or paused, in Chromium: stalls, waits, sick workers and live updates."""

import re
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from benchmarks.viewer_store import Played, push
from evalfleet_core.base.settings import DEFAULT_WORKSPACE, Settings
from evalfleet_core.model.working import WIRE_VERSION
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.store.db.database import now
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import lifecycle, providers
from tests.support.browser import viewing
from tests.support.driver import Driver
from tests.support.project import Project

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watching")
    with ExitStack() as stack:
        url = f"sqlite:///{folder / 'store.db'}"
        if request.param == "postgres":
            url = stack.enter_context(request.getfixturevalue("postgres_server").database())
        project = stack.enter_context(Project(folder))
        project.env["EVALFLEET_DATABASE_URL"] = url
        yield SimpleNamespace(
            registry=stack.enter_context(connect(Settings(folder, database_url=url))),
            database=stack.enter_context(closing(open_store(url))),
            url=stack.enter_context(viewing(url)),
            status=lambda: " ".join(project.read("status").stdout.split()),
            listed=lambda: project.read("list").stdout.splitlines()[1],
        )


def update(page):
    """Update the page now, as it does by itself every two seconds."""
    page.evaluate("refresh(document.querySelector('main'))")


def offer(site, worker_id, slots, standing=True):
    beat = {"worker_id": worker_id, "wire_version": WIRE_VERSION, "version": "", "standing": standing}
    site.registry.heartbeat(beat | {"slots": slots, "idle_slots": 0, "trace_ids": [], "finalizing": []})


def cancel(site, run):
    site.registry.end(run.id, {"reason": "The test is over.", "case_ids": []})


def test_a_run_whose_command_is_gone_is_stalled_wherever_it_shows(site, page, expect):
    run = Driver(site.registry)
    page.goto(f"{site.url}/experiments/latest?q=a")
    expect(page).to_have_url(f"{site.url}/experiments/{run.id}?q=a")
    expect(page.locator("#heading .badge")).to_have_text(["running"])

    offer(site, run.worker_id, 0, standing=False)
    update(page)

    expect(page.locator("#heading .badge")).to_have_text(["stalled"])
    expect(page.locator("#stalled")).to_contain_text("the command that ran it is gone. 3 trials of 3 have no")
    assert "stopped: resume it" in site.status() and " stalled " in site.listed()
    page.goto(f"{site.url}/fleet")
    expect(page.locator(f"#{run.id} .badge")).to_have_text("stalled")
    page.goto(f"{site.url}/compare?candidate={run.id}")
    expect(page.locator(f"[data-run={run.id}]")).to_have_text(["stalled", "Stalled"])
    cancel(site, run)


def test_a_run_with_workers_but_no_orchestrator_is_stalled_until_one_drives_it(site, page, expect):
    run = Driver(site.registry, driver="fleet", driver_id="fleet")
    page.goto(f"{site.url}/experiments/{run.id}")
    expect(page.locator("#stalled")).to_contain_text(
        "No workers are running. Start one with evalfleet worker"
    )

    offer(site, "idle", 4)
    with site.database.write() as conn:
        experiments.change(conn, experiments.get(conn, run.id), created_at=now(conn) - 3600, driven_at=0)
    update(page)
    expect(page.locator("#stalled")).to_contain_text("Stalled: waiting for an orchestrator.")
    assert "waiting for an orchestrator" in site.status()

    site.registry.dispatch(run.id, "fleet")
    update(page)
    expect(page.locator("#heading .badge")).to_have_text(["running"])
    assert not page.locator("#stalled").count() and "waiting for" not in site.status()
    cancel(site, run)
    offer(site, "idle", 0)


def test_a_quota_only_paces_a_run_and_an_outage_stalls_it(site, page, expect, monkeypatch):
    monkeypatch.setattr(providers, "_SHOWN_S", 600)
    run = Driver(site.registry)
    wait = {"origin": "models.test", "model": "small", "requests_per_min": 120, "tokens_per_min": None}
    for error, word, said in [
        (None, "running", "Requests to small at models.test are paced at 120 requests a minute."),
        ("503 <down>", "stalled", "The provider of small at models.test is taking no requests (503 <down>)."),
    ]:
        with site.database.write() as conn:
            row = experiments.get(conn, run.id)
            experiments.change(conn, row, provider_wait=wait | {"error": error}, provider_wait_at=now(conn))
        run.beat()
        assert said in site.status()
        for path in (f"/experiments/{run.id}", "/fleet"):
            page.goto(site.url + path)
            expect(page.locator(f"[data-run={run.id}]")).to_have_text(word)
            expect(page.locator("main")).to_contain_text(said)
    cancel(site, run)


def test_a_sick_worker_is_named_on_the_fleets_page_and_on_its_run(site, page, expect):
    run = Driver(site.registry, cases=30, driver="fleet", driver_id="fleet", name="nightly")

    def play(run_on, case_ids):
        run.worker_id = run_on
        for case_id in case_ids:
            if attempt := run.claim(case_id):
                run.commit(attempt, outcome="ok" if run_on == "well" else "error")

    for worker_id in ("well", "<ill>"):
        offer(site, worker_id, 8)
    site.registry.dispatch(run.id, "fleet")
    play("well", [f"c{n}" for n in range(10)])
    play("<ill>", [f"c{n}" for n in range(10, 16)])
    for worker_id in ("well", "<ill>") * 2:
        play(worker_id, [trial[0] for trial in site.registry.dispatch(run.id, "fleet")["trials"]])
    site.registry.dispatch(run.id, "fleet")
    [excluded] = run.show()["excluded_workers"]
    assert excluded["kind"] == "sick"
    for worker_id in ("well", "<ill>"):
        offer(site, worker_id, 8)

    page.goto(f"{site.url}/fleet")
    expect(page.locator("#workers tr", has_text="<ill>")).to_contain_text("sick kept from nightly")
    expect(page.locator("#workers tr", has_text="well").locator(".badge")).to_have_count(0)
    expect(page.locator(".excluded")).to_contain_text(excluded["reason"])
    cancel(site, run)
    page.locator(".excluded a").click()
    said = f"Worker <ill> is kept from this experiment's trials. {excluded['reason']}"
    expect(page.locator(".excluded")).to_have_text(said)
    for worker_id in ("well", "<ill>"):
        offer(site, worker_id, 0)


def test_a_dataset_lists_the_runs_of_the_revision_shown(site, page, expect):
    def ran(name, dataset, outcome="ok"):
        return Played(site.database, name, dataset=dataset).play(lambda *_: {"outcome": outcome}).end()

    first = push(site.database, "questions", [("one", {"input": "Where?"})])
    old = [ran(f"old {number}", first, "error" if number == 5 else "ok") for number in range(6)]
    second = push(site.database, "questions", [("one", {"input": "When?"})])
    paused, gone = (Played(site.database, name, dataset=second) for name in ("held", "gone"))
    with site.database.write() as conn:
        lifecycle.pause(conn, experiments.get(conn, paused.id), "Interrupted.")
    push(site.database, "questions", [("one", {"input": "Why?"})])
    names, badges = page.locator("#uses tbody th a"), page.locator("#uses .badge")

    page.goto(f"{site.url}/experiments/{old[0].id}")
    page.get_by_role("link", name="dataset questions at revision 1").click()
    expect(page.locator("#records")).to_contain_text("Where?")
    expect(names).to_have_text([f"old {number}" for number in (5, 4, 3, 2, 1)])
    expect(badges).to_have_text(["gate failed", *["passed"] * 4])
    page.get_by_role("link", name="Older").click()
    expect(names).to_have_text(["old 0"])

    page.get_by_role("link", name="See the latest").click()
    expect(page.locator("#uses")).to_contain_text("None. Its last run was on revision 2.")
    page.get_by_role("link", name="revision 2").click()
    expect(names).to_have_text(["gone", "held"])
    expect(badges).to_have_text(["stalled", "paused"])
    for run in (paused, gone):
        cancel(site, run)


def test_an_update_leaves_a_runs_filters_text_focus_and_open_parts_alone(site, page, expect):
    cases = [(f"c{n}", {"tags": [tag]}) for n, tag in enumerate("mmaa")]
    run = Played(site.database, "watched", cases, scorers=["right"], trials=3)
    timeout = {"outcome": "timeout", "error": "Too slow"}
    run.play(lambda _, trial: {"scores": {"right": 1.0}} if trial else timeout, 6)
    page.goto(f"{site.url}/experiments/{run.id}?failing=right")
    page.locator("#scores summary").click()
    chosen = {"outcome": "timeout", "failing": "", "slice": "tag=m"}
    for name, value in chosen.items():
        page.locator(f"[name={name}]").select_option(value)
    page.get_by_label("Search").press_sequentially("c0")
    page.keyboard.press("ArrowLeft")

    # Each list gains an option above the chosen one, and the form a field.
    block = {"destination": "db.test:5432", "tool": None, "line": None, "stub": None, "allow": "db.test"}
    run.play(lambda *_: {"outcome": "blocked", "error": "No", "blocks": [block]}).end()
    update(page)

    expect(page.locator("[name=outcome] option")).to_contain_text(["blocked", "timeout"])
    assert {name: page.locator(f"[name={name}]").input_value() for name in chosen} == chosen
    assert page.locator("#scores details[open]").count() == page.locator("[name=blocked]").count() == 1
    page.keyboard.type("!")
    expect(page.get_by_label("Search")).to_have_value("c!0")


def test_an_update_leaves_the_lists_filters_and_ticks_alone(site, page, expect):
    def ran(name):
        return Played(site.database, name, [("c", {})]).play(lambda *_: {}).end()

    middle = ran("middle")
    page.goto(site.url)
    page.locator("select[name=name]").select_option("middle")
    tick = page.locator(f"[name=pick][value={middle.id}]")
    tick.check()

    ran("an earlier name")
    update(page)

    expect(page.locator("select[name=name]")).to_contain_text("an earlier name")
    expect(page.locator("select[name=name]")).to_have_value("middle")
    expect(page.locator("[name=pick]:checked")).to_have_value(middle.id)
    expect(tick).to_be_focused()


def test_an_inspect_tasks_metrics_appear_as_it_ends_or_else_why_not(site, page, expect):
    metric = {"score": "<match>", "reducer": "max", "name": "accuracy", "value": 5 / 6, "samples": 6}
    for metrics, shown in [
        ({"task_metrics": [metric]}, r"<match>\s*accuracy \(max\)\s*0\.833\s*6"),
        ({"task_metrics_error": "ZeroDivisionError"}, "were not computed. ZeroDivisionError"),
    ]:
        run = Played(site.database, "inspected", [("c", {})], scorers=["<match>"], has_metrics=True)
        run.play(lambda *_: {"scores": {"<match>": 1.0}})
        page.goto(f"{site.url}/experiments/{run.id}")
        expect(page.locator("#task-metrics")).to_have_count(0)
        lifecycle.end(site.database, DEFAULT_WORKSPACE, run.id, None, metrics)
        update(page)
        expect(page.locator("#task-metrics")).to_contain_text(re.compile(shown))
