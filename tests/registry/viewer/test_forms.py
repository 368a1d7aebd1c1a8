"""A bad value is answered in its form, which keeps what was typed."""

import httpx
import pytest

pytestmark = pytest.mark.browser


def refused(page, expect, name, typed, why):
    field = page.locator(f"[name={name}][aria-invalid=true]")
    expect(field).to_have_value(typed)
    expect(page.locator("form", has=field).locator(f"#refused-{name}")).to_contain_text(why)


def test_several_bad_values_are_answered_at_once_and_the_good_one_is_used(story, page, expect):
    page.goto(f"{story.url}/compare?candidate={story.ids['regression']}")
    typed = {"tolerance": '0,5"><b>', "max_errors": "150%", "baseline": "nonesuch"}
    for name, value in typed.items():
        page.locator(f"[name={name}]").fill(value)
    page.get_by_label("Per case").check()
    page.get_by_role("button", name="Try these terms").click()
    refused(page, expect, "tolerance", typed["tolerance"], "a valid number")
    refused(page, expect, "max_errors", "150%", "a share up to 100%")
    refused(page, expect, "baseline", "nonesuch", "No experiment matches 'nonesuch'")
    expect(page.locator("#verdict h2")).to_have_text("Regression")
    expect(page.locator("#what-if")).to_contain_text("--per-case")

    for name in typed:
        page.locator(f"[name={name}]").fill("0.5" if name == "tolerance" else "")
    page.get_by_role("button", name="Try these terms").click()
    expect(page.locator("#what-if")).to_contain_text("--tolerance 0.5")
    expect(page.locator(".refused")).to_have_count(0)


def test_every_field_of_every_form_answers_in_the_form(story, page, expect):
    run = story.ids["lucky"]
    page.goto(f"{story.url}/datasets")
    dataset = page.get_by_role("link", name="orders").first.get_attribute("href")
    paths = [
        "/",
        f"/experiments/{run}",
        f"/compare?candidate={run}",
        f"/compare?candidate={story.ids['first']}",
        f"/compare/case?candidate={run}&case=c3",
        dataset,
    ]
    answered = set()
    for path in paths:
        page.goto(story.url + path)
        fields = page.locator("main form :is(select, input:not([type=hidden], [type=checkbox]))[name]")
        for name in fields.evaluate_all("fields => fields.map(field => field.name)"):
            address = httpx.URL(story.url + path).copy_set_param(name, "-7")
            if page.goto(str(address)).status != 200:
                refused(page, expect, name, "-7", "")
                answered.add(name)
    assert answered >= {"tolerance", "max_errors", "baseline", "baseline_case", "baseline_trial", "revision"}
