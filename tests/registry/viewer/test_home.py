"""The first page and a suite's page in Chromium, on both databases."""

import re
import threading
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from sqlalchemy import delete, update

from benchmarks.viewer_store import Played, sweep
from evalfleet_core.base.figures import score, usd
from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.verdicts.history import accept
from evalfleet_registry.viewer.home import overview
from evalfleet_registry.viewer.suite import page as suite_page
from tests.support.browser import viewing

pytestmark = pytest.mark.browser

SCORES = [f"a_long_name_for_score_number_{number}" for number in range(1, 11)]
FIFTH = SCORES[4]
CASES = [(f"c{number}", {"input": number}) for number in range(12)]
MARKUP = "<img src=x onerror=alert(1)>"


def scoring(failing, cost_usd=0.01, name=FIFTH):
    """Results in which the first `failing` cases fail in one score."""
    usage = {"input_tokens": 1, "output_tokens": 1, "llm_calls": 1, "tool_calls": 0, "cost_usd": cost_usd}
    return lambda case_id, trial: {
        "scores": dict.fromkeys(SCORES, 1.0) | {name: float(int(case_id[1:]) >= failing)},
        "usage": usage,
    }


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def month(request, tmp_path_factory):
    """Nights in March, of which the last two are red. A smoke run, a reused and a stalled one follow."""
    with ExitStack() as stack:
        store = f"sqlite:///{tmp_path_factory.mktemp('month') / 'store.db'}"
        if request.param == "postgres":
            store = stack.enter_context(request.getfixturevalue("postgres_server").database())
        database, ids = stack.enter_context(closing(open_store(store))), {}

        def on(day, played):
            started_at, c = datetime(2026, 3, day, 12, tzinfo=UTC).timestamp(), schema.experiments.c
            with database.write() as conn:
                conn.execute(
                    update(schema.experiments).where(c.id == played.id).values(created_at=started_at)
                )
            return played.id

        def night(day, failing, baseline=None, cases=CASES, name="support", **plan):
            gates = {"baseline": ids[baseline]} if baseline else {}
            played = Played(database, name, cases, scorers=SCORES, gates=gates, **plan)
            ids[day] = on(day, played.play(scoring(failing)).end())

        night(1, 0)
        night(2, 2, baseline=1)
        accept(database, DEFAULT_WORKSPACE, ids[2])
        night(3, 2, baseline=2)
        night(4, 2, name="quiet")
        night(5, 6, baseline=3)
        night(6, 6, baseline=3)
        night(7, 3, cases=CASES[:3], selection={"limit": 3})
        night(9, 0, reuse=ids[1])
        for day in (5, 6):
            skills = {"large": (0, 0.2), MARKUP: (1, 0.01), "old": (11, 0.05)}
            ids[f"suite {day}"], arms = sweep(database, "routing", CASES, skills, scorers=SCORES)
            for model, arm in arms.items():
                ids[model, day] = on(day, arm.play(scoring(*skills[model], SCORES[0])).end())
        ids["stalled"] = on(8, Played(database, "quiet", CASES, scorers=SCORES).play(scoring(0), 1))
        with database.write() as conn:
            conn.execute(delete(schema.workers))
            # As the first release left it.
            conn.execute(
                update(schema.experiments).where(schema.experiments.c.id == ids[5]).values(verdict=None)
            )
        yield SimpleNamespace(url=stack.enter_context(viewing(store)), ids=ids)


def runs_in(locator, attribute="data-run"):
    return locator.evaluate_all("(all, name) => all.map((one) => one.getAttribute(name))", attribute)


def test_the_first_page_says_what_is_red_since_when_and_in_which_score(month, page, expect):
    page.goto(month.url)

    expect(page.locator("#answer")).to_contain_text("1 of 3 evals is red support since 2026-03-05.")
    assert runs_in(page.locator("#overview [data-eval]"), "data-eval") == ["support", "quiet", "routing"]
    row = page.locator('#overview [data-eval="support"]')
    expect(row.locator(".state")).to_have_text("regression Red since 2026-03-05 2 runs in a row")
    expect(row.locator(".why")).to_have_text(f"{FIFTH} 0.833 → 0.500 -0.333")
    expect(row.locator(".cost")).to_have_text("$0.1200")
    expect(page.locator(f"#{month.ids[6]} .scores")).to_contain_text(
        re.compile(f"{FIFTH}\\s+0.500.*-0.333", re.S)
    )
    expect(page.locator(f"#{month.ids[9]} .label")).to_have_text("reused")
    row.locator(".streak a").click()
    expect(page).to_have_url(f"{month.url}/experiments/{month.ids[5]}")


def test_a_trend_has_only_comparable_nights_each_with_its_date_and_its_mark(month, page, expect):
    ids = month.ids
    page.goto(month.url)

    trend = page.locator('#overview [data-eval="support"] .chart')
    assert runs_in(trend.locator(".night")) == [ids[day] for day in (1, 2, 3, 5, 6)]
    assert runs_in(trend.locator(".red")) == [ids[2], ids[5], ids[6]]
    assert runs_in(trend.locator(".accepted")) == [ids[2]]
    expect(trend.locator("title")).to_contain_text([f"2026-03-0{day} 12:00 UTC" for day in (1, 2, 3, 5, 6)])

    page.locator("#overview").get_by_role("link", name="support").click()
    expect(page.locator("#trends figure")).to_have_count(10)
    page.goto(f"{month.url}/?name=routing")
    page.locator("#overview tr", has_text="model=old").get_by_role("link", name="routing").click()
    assert runs_in(page.locator("#trends figure").first.locator(".night")) == [ids["old", 5], ids["old", 6]]


def test_a_streak_longer_than_what_is_read_says_so(month, page, expect, monkeypatch):
    monkeypatch.setattr(overview, "RUNS_READ", 3)
    page.goto(f"{month.url}/?name=support")
    expect(page.locator("#answer")).to_contain_text("since 2026-03-06 or earlier")


def test_a_stalled_run_says_so_in_the_list_and_beside_its_eval(month, page, expect):
    page.goto(month.url)

    expect(page.locator(f"#{month.ids['stalled']} .state")).to_contain_text(
        re.compile("stalled.*resume it", re.S)
    )
    expect(page.locator('#overview [data-eval="quiet"] .state')).to_have_text("passed Now stalled")
    expect(page.locator("#answer")).to_contain_text("Stalled or paused: quiet.")


def assert_compare_links_are_in_view(page):
    for width in (1280, 1130, 390):
        page.set_viewport_size({"width": width, "height": 800})
        clipped = "(all) => all.filter((one) => one.scrollWidth > one.clientWidth).length"
        assert page.locator("html, .table").evaluate_all(clipped) == 0, width
    assert page.get_by_role("link", name="Compare").count() > 10


def test_every_compare_link_is_in_view_with_ten_scores(month, page):
    page.goto(month.url)
    assert_compare_links_are_in_view(page)
    page.goto(f"{month.url}/?name=support")
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"] == 390


def test_a_bad_pick_is_answered_in_the_list_with_its_filter_and_its_tick(month, page, expect):
    page.goto(f"{month.url}/?verdict=regression")
    page.locator(f"#{month.ids[6]} input").check()
    page.get_by_role("button", name="Compare the two picked").click()

    expect(page.get_by_role("alert")).to_have_text("A comparison takes two experiments, not 1.")
    expect(page.locator(f"#{month.ids[6]} input")).to_be_checked()
    assert runs_in(page.locator("#list tbody tr"), "id") == [month.ids[day] for day in (6, 5, 2)]


def test_a_suite_stays_red_after_one_that_passed_without_a_baseline(tmp_path, page, expect):
    store, suite_ids, gates = f"sqlite:///{tmp_path / 'store.db'}", [], {}
    with closing(open_store(store)) as database:
        for failing in (0, 6, 6):
            suite_id, arms = sweep(database, "routing", CASES, ["small"], scorers=SCORES, gates=gates)
            played = arms["small"].play(scoring(failing)).end()
            suite_ids, gates = [*suite_ids, suite_id], {} if failing else {"baseline": played.id}
    with viewing(store) as url:
        page.goto(url)
        expect(page.locator(f"#{suite_ids[1]} .badge")).to_have_text("regression")
        expect(page.locator(f"#{suite_ids[2]}")).to_have_count(0)


def test_a_suite_ranks_each_score_and_plots_it_against_cost(month, page, expect):
    page.goto(month.url)
    page.get_by_role("link", name="Leaderboard").click()

    expect(page).to_have_url(f"{month.url}/suites/{month.ids['suite 6']}")
    ranked = ["model=large best frontier", f"model={MARKUP} tied frontier", "model=old"]
    expect(page.locator(".ranking tbody th")).to_have_text(ranked)
    large, cheap, old = (dot.bounding_box() for dot in page.locator(".plot .point").all())
    assert cheap["x"] < old["x"] < large["x"] and large["y"] < cheap["y"] < old["y"]
    expect(page.locator(".plot .frontier")).to_have_count(2)

    page.locator("#leaderboard").get_by_role("link", name=FIFTH).click()
    expect(page.locator(".ranking .best")).to_have_count(3)
    expect(page.locator(".plot .frontier title")).to_contain_text([MARKUP])
    assert page.goto(f"{page.url.partition('?')[0]}?workspace=another").status == 404


def test_a_slow_leaderboard_has_its_ranks_at_once_and_its_ties_later(month, page, expect, monkeypatch):
    go_on, rank = threading.Event(), suite_page.of_members
    monkeypatch.setattr(suite_page, "_WAIT_S", 0)
    monkeypatch.setattr(suite_page, "of_members", lambda *given: go_on.wait(60) and rank(*given))
    page.goto(f"{month.url}/suites/{month.ids['suite 5']}")

    try:
        expect(page.locator("#testing")).to_be_visible()
        expect(page.locator(".marks")).to_have_text(["best frontier", "frontier", ""])
    finally:
        go_on.set()
    expect(page.locator(".marks")).to_have_text(["best frontier", "tied frontier", ""], timeout=30_000)
    expect(page.locator("#testing")).to_have_count(0)


def test_runs_are_filtered_by_the_verdict_that_their_command_gave(story, page):
    exits = {run: code for run, code in story.codes.items() if run.startswith("experiment_")}
    page.goto(story.url)

    def listed(words):
        page.get_by_label("Verdict").select_option(label=words)
        with page.expect_navigation():
            page.get_by_role("button", name="Filter").click()
        return set(runs_in(page.locator("#list tbody tr"), "id")) & exits.keys()

    def exited(*codes):
        return {run for run, code in exits.items() if code in codes}

    assert listed("passed") == exited(0)
    assert listed("no verdict") == exited(3)
    assert listed("did not pass") == exited(1, 2) | {story.ids["cancelled"]}
    assert listed("gate failed") == {story.ids["errors"], story.ids["unknown score"]}
    assert listed("regression") == exited(1) - {story.ids["errors"]}


def test_runs_are_labelled_and_carried_cost_is_not_new(story, page, expect):
    page.goto(f"{story.url}/?name=shop")

    def row(name):
        return page.locator(f"#{story.ids[name]}")

    for name, label in {"smoke": "partial", "retried": "retried", "rescored": "rescored"}.items():
        expect(row(name).locator(".label")).to_have_text(label)
    expect(row("first").locator(".label")).to_have_count(0)
    expect(row("retried").locator(".cost")).to_have_text("$0.0200 and $0.1800 carried over")
    expect(row("rescored").locator(".cost")).to_have_text("$0.0000 and $0.2000 carried over")
    page.goto(story.url)
    expect(row("stopped early").locator(".label")).to_have_text("stopped early")
    assert_compare_links_are_in_view(page)


def test_a_suites_page_has_the_figures_of_its_command(story, page, expect):
    suite_id = story.ids["red suite"]
    told = story.project.json("show", suite_id)
    page.goto(story.url)
    row = page.locator(f"#{suite_id}")
    expect(row.locator(".state")).to_contain_text(re.compile(r"regression\s*Red since"))
    expect(row).to_contain_text("1 of 2 experiments passed")
    expect(row.locator(".cost")).to_have_text("$0.2400")
    row.get_by_role("link", name="Suite of arms").click()

    expect(page.locator("#verdict")).to_contain_text("arms [model=small]: ")
    expect(page.locator("#figures")).to_contain_text("$0.2400")
    assert runs_in(page.locator("#list tbody tr"), "id") == [
        one["experiment_id"] for one in told["experiments"]
    ]
    for line, arm in zip(page.locator(".ranking tbody tr").all(), told["leaderboard"], strict=True):
        own = arm["scores"]["exact_match"]
        interval = " to ".join(map(score, own["ci95"]))
        figures = [str(own["rank"]), score(own["value"]), interval, usd(arm["cost_per_trial_usd"])]
        expect(line.locator("td")).to_contain_text(figures)
        expect(line.locator(".frontier")).to_have_count(int(own["frontier"]))
