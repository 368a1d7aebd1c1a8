"""Comparisons of runs and of trials, in Chromium, over the store that real commands filled."""

import shlex

import httpx
import pytest

from tests.support.services import Serve

pytestmark = pytest.mark.browser


@pytest.fixture
def visit(story, page):
    def visit(path, status=200, **query):
        """Open a page. A value that names a run of the story stands for its id."""
        query = {key: story.ids.get(value, value) for key, value in query.items()}
        assert page.goto(str(httpx.URL(story.url + path, params=query))).status == status

    return visit


def exit_code_of_the_command_shown(story, page):
    _, *arguments = shlex.split(page.locator("#command code").inner_text())
    return story.project.read(*arguments, code=None).code


def test_other_terms_are_a_what_if_and_survive_the_breadcrumb(story, page, visit, expect):
    visit("/compare", candidate="tolerated")
    expect(page.locator("#verdict")).to_contain_text("Its gates: --tolerance 0.5")
    page.get_by_role("button", name="Try these terms").click()
    expect(page.locator("#what-if")).to_have_count(0)

    page.get_by_label("Tolerance").fill("0.125")
    page.get_by_label("Per case").check()
    page.get_by_role("button", name="Try these terms").click()
    page.get_by_role("link", name="c4", exact=True).click()
    page.get_by_label("Candidate's trials").get_by_role("link", name="1").click()
    page.get_by_label("Breadcrumb").get_by_role("link", name="Comparison").click()
    expect(page.locator("#verdict h2")).to_have_text("Passed")
    expect(page.locator("#what-if h2")).to_have_text("What if: it would fail")
    expect(page.locator("#what-if")).to_contain_text("--tolerance 0.125 --per-case")
    assert exit_code_of_the_command_shown(story, page) == 1

    page.get_by_role("link", name="Back to its own comparison").click()
    expect(page.get_by_label("Tolerance")).to_have_value("0.5")


def test_a_what_if_keeps_the_gates_that_were_not_changed(story, page, visit, expect):
    visit("/compare", candidate="floor")
    expect(page.locator("#scores tr", has_text="tone").first).to_contain_text("outside its limit")
    for terms in ({"tolerance": "0.5"}, {"baseline": "first"}):
        visit("/compare", candidate="floor", **terms)
        expect(page.locator("#what-if")).to_contain_text("tone is 0.800, and must be at least 0.9")
        assert exit_code_of_the_command_shown(story, page) == 1
    visit("/compare", candidate="errors", max_errors="2")
    expect(page.locator("#verdict h2")).to_have_text("Gate failed")
    expect(page.locator("#what-if h2")).to_have_text("What if: it would pass")
    assert exit_code_of_the_command_shown(story, page) == 0


def test_a_red_verdict_has_its_cause_or_the_command_that_finds_it(story, page, visit, expect):
    visit(f"/experiments/{story.ids['regression']}")
    expect(page.locator("#cause")).to_contain_text("Cause: code prompt.txt")
    expect(page.locator("#confirmation summary")).to_contain_text("3 confirmed")
    page.get_by_role("link", name="See what changed").click()
    expect(page.locator("#diffs .added")).to_have_text("+Refuse orders 3 4 5 <b>always</b>")
    expect(page.locator("#diffs .added")).to_be_in_viewport()
    visit("/compare", candidate="errors")
    expect(page.locator("#verdict")).to_contain_text("evalfleet accept")
    expect(page.locator("#verdict")).not_to_contain_text("evalfleet explain")


def test_compare_on_a_failed_trial_opens_that_trial_and_any_other(story, page, visit, expect):
    visit(f"/experiments/{story.ids['lucky']}/trial", case="c3", trial="1")
    page.locator("a[href^='/compare/case']").first.click()
    scores = page.locator("#scores tr", has_text="exact_match").locator("strong")
    expect(page.locator("#candidate")).to_contain_text("trial 1")
    expect(scores).to_have_text(["1.000", "0.000"])

    page.get_by_text("Compare with a trial of another run or case").click()
    page.locator("#other [name=baseline]").fill(story.ids["lucky"])
    page.locator("#other").get_by_role("button").click()
    expect(page.locator(".sides")).to_contain_text("Both of")
    expect(page.locator("#baseline")).to_contain_text("trial 0")
    expect(scores).to_have_text(["1.000", "0.000"])
    page.get_by_role("link", name="Swap sides").click()
    expect(scores).to_have_text(["0.000", "1.000"])

    page.get_by_text("Compare with a trial of another run or case").click()
    page.locator("#other [name=baseline_case]").fill("c9")
    page.locator("#other").get_by_role("button").click()
    expect(page.locator("h1")).to_have_text("Cases c9 and c3")
    expect(page.locator("#outputs pre")).to_have_text(["9", "3"])


def test_true_is_not_1_and_parallel_calls_have_no_order(story, page, visit, expect):
    def as_the_command(case):
        pair = story.ids["first"], story.ids["regression"]
        return story.project.read_json("compare", *pair, "--case", case)

    visit("/compare/case", candidate="regression", case="c4")
    expect(page.locator("#alike")).to_contain_text("Only the order of parallel calls differs")
    told = as_the_command("c4")
    firsts = [told[side]["tool_calls"][0]["args"]["what"] for side in ("baseline", "candidate")]
    assert (firsts, told["divergence"]) == (["order", "stock"], None)

    visit("/compare/case", candidate="regression", case="c3")
    expect(page.locator("#difference h2")).to_contain_text("tool call 3: the arguments differ")
    expect(page.locator("#difference mark")).to_have_text(["true", "1"])
    assert as_the_command("c3")["divergence"]["index"] == 2


def test_a_changed_scorer_is_flagged_on_the_case(page, visit, expect):
    visit("/compare/case", baseline="first", candidate="rescored", case="c1")
    expect(page.locator("#changed-scorers")).to_contain_text("tone changed, from version 1 to 2")
    expect(page.locator("#scores tbody .number")).to_have_text(["0", "scorer changed"])


def test_only_a_key_that_may_read_code_sees_a_files_diff(story, page, tmp_path, expect):
    env = {"EVALFLEET_DATABASE_URL": story.store, "EVALFLEET_API_KEY": "all", "EVALFLEET_READ_KEY": "read"}
    with Serve(tmp_path / "serve", env=env) as serve:
        address = f"{serve.url}/compare?candidate={story.ids['tolerated']}&file=prompt.txt"
        for key in ("read", "all"):
            page.goto(address)
            page.locator("[name=key]").fill(key)
            page.locator("[name=key]").press("Enter")
            expect(page.locator("#diffs mark")).to_have_text(["brief.", "thorough."])
            by_header = httpx.get(address, headers={"Authorization": f"Bearer {key}"}, trust_env=False).text
            for shown in (page.content(), by_header):
                assert ("Refuse orders" in shown, "may not see code" in shown) == (
                    key == "all",
                    key == "read",
                )
            page.get_by_role("button", name="Sign out").click()
