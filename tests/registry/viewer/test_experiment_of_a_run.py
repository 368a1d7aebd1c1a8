"""The page of an experiment that the real command ran, in Chromium."""

import csv
import json
from contextlib import ExitStack
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from tests.support.browser import viewing
from tests.support.project import Project
from tests.support.strained_provider import StrainedProvider

pytestmark = pytest.mark.browser

EVAL = """
    import os

    import httpx
    from evalfleet import Eval, Score, record_usage

    URL = os.environ["OPENAI_BASE_URL"]

    def agent(what, case):
        record_usage("house", input_tokens=1, output_tokens=1, cost_usd=1.0)
        if os.environ.get("MENDED"):
            return "right"
        if what == "refund":
            httpx.post(URL.removesuffix("/v1") + "/refunds", trust_env=False, verify=False)
        if what == "ask" and case.trial == 0:
            body = {"model": "small", "messages": [{"role": "user", "content": "Hello"}]}
            httpx.post(URL + "/chat/completions", json=body, trust_env=False, verify=False).raise_for_status()
        if what == "mixed" and case.trial:
            raise KeyError(f"order {case.trial}") if case.trial == 1 else ValueError("<b>no stock</b>")
        if what == "missing":
            raise KeyError(f"order {70 + case.trial}")
        return "=WRONG()" if what == "flaky" and case.trial == 2 else "right"

    def judge(output):
        record_usage("judge", input_tokens=1, output_tokens=1, cost_usd=0.25)
        return Score(output == "right", comment="Fine" if output == "right" else "Ignores the Policy")

    cases = [{"id": what, "input": what} for what in ("ask", "flaky", "mixed", "missing", "refund")]
    desk = Eval("desk", data=cases, task=agent, scores=[judge], trials=3, prices={"small": {"input": 0, "output": 0}})
"""


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def desk(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    with ExitStack() as stack:
        url = f"sqlite:///{folder / 'store.db'}"
        if request.param == "postgres":
            url = stack.enter_context(request.getfixturevalue("postgres_server").database())
        project, provider = stack.enter_context(Project(folder)), stack.enter_context(StrainedProvider())
        provider.trouble = lambda _, earlier: (
            None if earlier else (429, {"Retry-After": 1}, {"error": "Slow"})
        )
        project.env |= provider.env | {"EVALFLEET_DATABASE_URL": url}
        project.write("desk_eval.py", EVAL)
        run = project.json("run", "desk_eval.py", code=1)
        address = stack.enter_context(viewing(url))
        yield SimpleNamespace(
            project=project,
            id=run["experiment_id"],
            summary=run["summary"],
            address=address,
            url=f"{address}/experiments/{run['experiment_id']}",
        )


def trials(*names):
    return [f"{name[:-1]} trial {name[-1]}" for name in names]


def test_it_leads_with_the_verdict_and_gives_the_commands_lines_to_paste(desk, page, expect):
    page.goto(desk.url)

    expect(page.locator("#heading + #verdict")).to_contain_text("Gate failed The run has 8 errors")
    report = desk.project.read("show", desk.id, code=None).stdout.splitlines()
    printed = [line.strip() for line in report if line.startswith(("  stubs=", "  allow="))]
    assert page.locator("#blocked .paste").all_inner_texts() == printed and len(printed) == 2
    expect(page.locator("#blocked tbody")).to_contain_text("/refunds at desk_eval.py:13")
    assert desk.summary["provider"]["refused"] == 1
    expect(page.locator("#waits")).to_contain_text("1 request refused")
    page.locator("#blocked tbody a").click()
    expect(page.locator("#rows .case")).to_have_text(trials("refund0", "refund1", "refund2"))


def test_an_error_group_links_to_its_own_rows_and_trials(desk, page, expect):
    page.goto(desk.url)
    page.locator("#errors").get_by_role("link", name="KeyError").click()
    expect(page.locator("#rows .case")).to_have_text(trials("mixed1", "missing0", "missing1", "missing2"))

    page.get_by_label("Search").fill("mixed")
    page.keyboard.press("Enter")
    expect(page.locator("#rows .case")).to_have_text(trials("mixed1"))

    page.locator("#errors tr", has_text="<b>no stock</b>").get_by_role("link", name="mixed").click()
    expect(page).to_have_url(f"{desk.url}/trial?case=mixed&trial=2")


def test_a_flaky_case_opens_at_a_failing_trial(desk, page, expect):
    for case, trial in (("flaky", 2), ("mixed", 1)):
        page.goto(desk.url)
        page.locator("#flaky").get_by_role("link", name=case).click()
        expect(page).to_have_url(f"{desk.url}/trial?case={case}&trial={trial}")


def test_search_covers_comments_and_outcomes(desk, page, expect):
    page.goto(desk.url)
    for text, found in [
        ("the policy", trials("flaky2")),
        ("ERROR", trials("mixed1", "mixed2", "missing0", "missing1", "missing2")),
        ("scorer_version", []),
    ]:
        page.get_by_label("Search").fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator("#rows .case")).to_have_text(found)


def test_a_download_has_the_filtered_rows_as_export_writes_them(desk, page):
    def download(name):
        with page.expect_download() as started:
            page.locator("#downloads").get_by_role("link", name=name, exact=True).click()
        assert started.value.suggested_filename.startswith(f"{desk.id}-filtered.")
        return started.value.path().read_text(encoding="utf-8-sig")

    page.goto(f"{desk.url}?failing=judge&order=desc")
    failing = [row for row in desk.project.export(desk.id) if row["counted"]["judge"] == 0][::-1]

    assert [json.loads(line) for line in download("JSONL").splitlines()] == failing and len(failing) == 9
    assert json.loads(download("JSON"))["results"] == failing
    assert len(ElementTree.fromstring(download("JUnit")).findall(".//testcase")) == 9
    assert [row["output"] for row in csv.DictReader(download("CSV").splitlines())][8:] == ["'=WRONG()"]


def test_what_a_retry_or_a_rescore_carried_over_is_not_its_spending(desk, page, expect):
    # The agent costs $1 in each of 15 trials, and the judge $0.25 in the 7 that had no error.
    retried = desk.project.json("retry", desk.id, env={"MENDED": "1"})
    rescored = desk.project.json("rescore", retried["experiment_id"], "desk_eval.py")

    for run, labels, cost in [
        ({"experiment_id": desk.id}, [], "$16.7500"),
        (retried, ["retried"], "$10.0000 and $8.7500 carried over"),
        (rescored, ["rescored"], "$3.7500 and $15.0000 carried over"),
    ]:
        page.goto(f"{desk.address}/experiments/{run['experiment_id']}")
        expect(page.locator("#heading .label")).to_have_text(labels)
        expect(page.locator("#cost")).to_have_text(cost)
        listed = desk.project.read("list").stdout.splitlines()
        assert (
            cost.split()[0] in next(line for line in listed if line.startswith(run["experiment_id"])).split()
        )


def test_a_member_of_a_suite_links_to_it(story, page, expect):
    page.goto(f"{story.url}/experiments/{story.ids['red suite small']}")
    expect(page.locator("#heading")).to_contain_text("as model=small")
    expect(page.locator("#suite")).to_have_attribute("href", f"/suites/{story.ids['red suite']}")
