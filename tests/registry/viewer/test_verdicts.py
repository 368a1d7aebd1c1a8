"""Every verdict on every page is the one that the command's exit code gave."""

import gzip
import json
from itertools import product
from pathlib import Path

import httpx
import pytest

from evalfleet_cli.suite_report import exit_for_suite
from evalfleet_core.suites.verdict import suite_verdict
from evalfleet_registry.viewer import verdicts
from tests.support.browser import viewing

RELEASED = Path(__file__).parents[1] / "store" / "db" / "released"
CODES = {
    "passed": {0},
    "gate_failed": {1, 2},
    "no_verdict": {3},
    "running": {3},
    "paused": {3},
    "stalled": {3},
}
READ = """() => ({
    marks: [...document.querySelectorAll("[data-verdict][data-run]")].map(mark => ({
        run: mark.dataset.run,
        state: mark.dataset.verdict,
        words: mark.matches(".badge, h2") ? mark.textContent.trim().toLowerCase() : null,
        green: Boolean(mark.closest(".good")),
    })),
    comparisons: [...document.querySelectorAll("a[href^='/compare?']")]
        .filter(link => location.pathname != "/compare").map(link => link.getAttribute("href").split("#")[0]),
    greenWords: [...document.querySelectorAll(".badge.good")].map(badge => badge.textContent),
})"""


class Reader:
    """Opens pages, holds each verdict on them to its exit code, and keeps their links to comparisons."""

    def __init__(self, page, url, codes):
        self.page, self.url, self.codes, self.comparisons = page, url, codes, set()

    def open(self, path):
        """Return the ids of the runs whose verdicts the page shows."""
        assert self.page.goto(self.url + path).ok, path
        found = self.page.evaluate(READ)
        for mark in found["marks"]:
            code = self.codes[mark["run"]]
            assert code in CODES[mark["state"]], (path, mark)
            if mark["words"]:
                assert mark["green"] == (mark["words"] == "passed") == (code == 0), (path, mark)
        assert "completed" not in found["greenWords"], path
        self.comparisons.update(found["comparisons"])
        return {mark["run"] for mark in found["marks"]}

    def follow_comparisons(self, baselines):
        """Each link leads with its run's verdict, and is a what-if only for a run that had no baseline."""
        for link in sorted(self.comparisons):
            run = httpx.URL(link).params["candidate"]
            shown = self.open(link)
            assert self.page.locator("#verdict h2").get_attribute("data-run") == run, link
            if baselines[run]:
                assert shown == {run, baselines[run]} and not self.page.locator("#what-if").count(), link


def baselines_of(project):
    return {
        one["experiment_id"]: one["verdict"] and one["verdict"]["baseline"]
        for one in project.read_json("list")
    }


@pytest.mark.browser
def test_every_page_agrees_with_the_exit_code(story, page):
    ids, reader = story.ids, Reader(page, story.url, story.codes)
    runs = {run for run in story.codes if run.startswith("experiment_")}
    shop = {one["experiment_id"] for one in story.project.read_json("list") if one["name"] == "shop"}
    assert set(story.codes.values()) == {0, 1, 2, 3}

    assert reader.open("/") >= runs | {ids["red suite"]}
    assert reader.open("/?name=shop") >= shop
    for suite in ("green suite", "red suite"):
        assert reader.open(f"/suites/{ids[suite]}") >= {
            ids[suite],
            ids[f"{suite} small"],
            ids[f"{suite} large"],
        }
    page.goto(f"{story.url}/datasets")
    assert reader.open(page.get_by_role("link", name="orders").first.get_attribute("href")) >= {
        ids["accepted"]
    }
    for run in runs:
        assert run in reader.open(f"/experiments/{run}")
    assert len(reader.open(f"/experiments/{ids['accepted']}/trial?case=c3")) > 3
    assert reader.open(f"/compare/case?candidate={ids['tolerated']}&case=c3") == {
        ids["tolerated"],
        ids["first"],
    }

    baselines = baselines_of(story.project)
    linked = {httpx.URL(link).params["candidate"] for link in reader.comparisons}
    assert linked >= {run for run, baseline in baselines.items() if baseline}
    reader.follow_comparisons(baselines)


@pytest.mark.browser
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_runs_that_the_release_stored_have_the_verdict_that_it_gave(request, project, page, tmp_path, store):
    url = (
        request.getfixturevalue("postgres_url") if store == "postgres" else f"sqlite:///{tmp_path / 'old.db'}"
    )
    project.env["EVALFLEET_DATABASE_URL"] = url
    project.read("restore", RELEASED / "backup.gz")
    shown = {
        run: own["show"]
        for run, own in json.loads(gzip.decompress((RELEASED / "outputs.json.gz").read_bytes())).items()
    }
    codes = {
        run: int(not own.get("passed", True)) if own["status"] == "completed" else 3
        for run, own in shown.items()
    }
    [compared] = [run for run, own in shown.items() if own.get("comparison")]
    baseline = shown[compared]["comparison"]["baseline"]["experiment_id"]

    with viewing(url) as address:
        reader = Reader(page, address, codes)
        assert reader.open(f"/compare?candidate={compared}") == {compared, baseline}
        assert reader.open("/?verdict=pass") >= {run for run, code in codes.items() if code == 0}
        assert reader.open("/") == codes.keys()
        reader.follow_comparisons(baselines_of(project))

        project.read("delete", baseline, "--yes")
        assert compared in reader.open(f"/compare?candidate={compared}")
        assert "baseline has been deleted" in page.locator("main").inner_text()


@pytest.mark.browser
def test_runs_are_labelled(story, page, expect):
    for name, label in [("smoke", "partial"), ("retried",) * 2, ("rescored",) * 2, ("stopped early",) * 2]:
        page.goto(f"{story.url}/experiments/{story.ids[name]}")
        expect(page.locator("#heading .label")).to_have_text([label])
    page.goto(f"{story.url}/experiments/{story.ids['accepted']}")
    expect(page.locator("#heading .badge")).to_have_text(["regression", "accepted"])
    evidence = story.project.read_json("show", story.ids["lucky"])["verdict"]["confirmation"]["experiments"]
    page.goto(f"{story.url}/experiments/{evidence[0]}")
    expect(page.locator("#heading .label")).to_have_text(["fresh trials"])


def test_a_run_that_reused_replies_is_labelled():
    [label] = verdicts.labels({"plan": {"reuse": "experiment_a"}, "verdict": None})
    assert label.word == "reused" and "experiment_a" in label.why


def test_a_suite_of_any_two_runs_agrees_with_its_exit_code():
    def run(status, result=None, paused=None):
        empty = {"reasons": [], "failed": [], "warnings": [], "compared_cases": 0}
        names = {"experiment_id": "one", "name": "one", "config": {}, "plan": None, "failure": None}
        verdict = result and {"result": result, **empty}
        return {**names, "status": status, "verdict": verdict, "paused": paused, "accepted_at": None}

    ended = [run("completed", result) for result in ("pass", "regression", "error", None)]
    for members in product(
        [*ended, run("failed"), run("running"), run("running", paused="Asked.")], repeat=2
    ):
        status = min((one["status"] for one in members), key=["running", "failed", "completed"].index)
        suite = {"status": status, "verdict": suite_verdict(members), "experiments": members}
        assert exit_for_suite(suite) in CODES[verdicts.shown(suite).state], members
