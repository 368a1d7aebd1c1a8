"""The steps of the nightly workflow, run as GitHub would run them."""

import re
import shutil
import signal
from xml.etree import ElementTree

import pytest
import yaml

from tests.support import CHECKOUT

EVAL = """
    from evalfleet import Eval

    def tool_choice(output):
        return 1 if output == "large" else 0.5

    def agent(question, case):
        return case.config["model"]

    nightly = Eval({name!r}, data=[{{"input": 1}}], task=agent, scores=[tool_choice])
"""


pytestmark = [pytest.mark.drill, pytest.mark.skipif(not shutil.which("jq"), reason="The workflow needs jq")]


@pytest.fixture
def run(project, tmp_path):
    """Runs a step, and gives the suite that the last `Evaluate` named."""
    page = (CHECKOUT / "docs/how-to/nightly-ci.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    steps = {step["name"]: step["run"] for step in workflow["jobs"]["eval"]["steps"] if "name" in step}
    output, summary = tmp_path / "output", tmp_path / "summary"
    project.env |= {"GITHUB_OUTPUT": output, "GITHUB_STEP_SUMMARY": summary}
    project.env |= {"RUNNER_TEMP": tmp_path, "GITHUB_RUN_ATTEMPT": 1}

    def run(step, code, **env):
        project.run("-eo", "pipefail", "-c", steps[step], program="bash", code=code, env=env)
        return output.read_text().splitlines()[-1].removeprefix("suite=")

    return run


def test_a_night_exports_the_suite_that_it_made_and_no_other(project, run, tmp_path):
    summary = tmp_path / "summary"
    for name in ("orders", "refunds"):
        project.write(f"evals/{name}_eval.py", EVAL.format(name=name))
    made = run("Evaluate", 1, GITHUB_RUN_ATTEMPT=2)  # A re-run that finds no store starts afresh.
    run("Export", 0, SUITE=made)
    junit = ElementTree.parse(project.root / "reports/junit.xml").getroot()
    assert junit.get("name") == made
    assert {one.get("name"): one.find(".//*[@name='verdict']").get("value") for one in junit} == {
        f"{name} [model={model}]": verdict
        for name in ("orders", "refunds")
        for model, verdict in (("large", "pass"), ("small", "regression"))
    }
    assert (
        summary.read_text().startswith(f"## Gate failed: `{made}`") and "Leaderboard" in summary.read_text()
    )
    for name in ("results", "leaderboard"):
        assert len((project.root / f"reports/{name}.csv").read_text().splitlines()) == 5

    project.write("evals/orders_eval.py", "import no_such_module")
    assert run("Evaluate", 2) == ""


def test_a_rerun_resumes_the_unfinished_suite(project, run):
    held = EVAL.replace(
        "        return case", "        import probe; probe.log(1); probe.wait_at()\n        return case"
    )
    project.write("evals/orders_eval.py", held.format(name="orders"))
    shutil.copy(project.root / "probe.py", project.root / "evals")
    first = project.start("run", "evals", "--sweep", "model=large,small")
    first.wait_until(project.calls, "a trial began")
    first.signal(signal.SIGKILL)
    first.wait()
    project.open_gate()
    [suite_id] = {one["suite_id"] for one in project.read_json("list")}

    assert run("Evaluate", 0, GITHUB_RUN_ATTEMPT=2) == suite_id
    assert [one["status"] for one in project.read_json("list")] == ["completed"] * 2
