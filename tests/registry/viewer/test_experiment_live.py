"""Watching a real run in Chromium."""

import pytest

from tests.support.browser import viewing

EVAL = """
    import probe
    from evalfleet import Eval

    def agent(input):
        probe.log(input)
        probe.wait_at(input)
        return input

    cases = [{"id": name, "input": name, "expected": "one"} for name in ("one", "two")]
    watched = Eval("watched", data=cases, task=agent)
"""
PATIENCE_MS = 30_000


@pytest.mark.browser
def test_a_running_experiment_advances_without_a_reload(project, page, expect):
    project.write("watched.py", EVAL)
    run = project.start("run", "watched.py")
    run.wait_until(lambda: len(project.calls()) == 2, "both trials had started")
    with viewing(project.database) as address:
        page.goto(f"{address}/experiments/latest")
        loads = []
        page.on("load", loads.append)
        expect(page.locator("#running")).to_contain_text("2 trials in flight")
        expect(page.locator("#results")).to_contain_text("No results yet")
        page.get_by_label("Search").fill("two")

        project.open_gate("one")
        expect(page.locator("#done")).to_have_text("1", timeout=PATIENCE_MS)
        expect(page.locator("#scores .headline")).to_have_text("1.000")
        expect(page.locator("#rows .case")).to_have_text(["one"])

        project.open_gate("two")
        expect(page.locator("#heading .badge")).to_have_text(["passed"], timeout=PATIENCE_MS)
        expect(page.locator("#scores .headline")).to_have_text("0.500")
        expect(page.locator("#rows .case")).to_have_text(["one", "two"])
        assert not loads and not page.locator("main[data-live]").count()

        page.keyboard.press("Enter")  # The search box has kept its text and the focus.
        expect(page.locator("#rows .case")).to_have_text(["two"])
        page.locator("#rows .case a").click()
        expect(page.locator("h1")).to_contain_text("two")
    run.wait().expect(0)
