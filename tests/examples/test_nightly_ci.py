"""The steps of the nightly workflow, run as GitHub would run them."""

import re
import shutil
from xml.etree import ElementTree

import pytest
import yaml

from tests.support import CHECKOUT

EVAL = """
    import probe
    from evalfleet import Eval

    def tool_choice(output):
        return 1 if output == "large" else 0.5

    def agent(question, case):
        probe.log(1)
        probe.wait_at()
        return case.config["model"]

    nightly = Eval({name!r}, data=[{{"input": 1}}], task=agent, scores=[tool_choice])
"""


pytestmark = [pytest.mark.drill, pytest.mark.skipif(not shutil.which("jq"), reason="The workflow needs jq")]


@pytest.fixture
def start(project, tmp_path):
    """Starts a step."""
    page = (CHECKOUT / "docs/how-to/nightly-ci.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    steps = {step["name"]: step["run"] for step in workflow["jobs"]["eval"]["steps"] if "name" in step}
    project.env |= {"GITHUB_OUTPUT": tmp_path / "output", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    project.env |= {"RUNNER_TEMP": tmp_path, "GITHUB_RUN_ATTEMPT": 1}
    return lambda step, **env: project.start("-eo", "pipefail", "-c", steps[step], program="bash", env=env)


def test_a_killed_night_is_resumed_and_exports_its_own_suite_and_no_other(project, start, tmp_path):
    def run(step, code, **env):
        """Run a step, and give the suite that the last `Evaluate` named."""
        start(step, **env).wait().expect(code)
        return (tmp_path / "output").read_text().splitlines()[-1].removeprefix("suite=")

    summary = tmp_path / "summary"
    for name in ("orders", "refunds"):
        project.write(f"evals/{name}_eval.py", EVAL.format(name=name))
    shutil.copy(project.root / "probe.py", project.root / "evals")
    first = start("Evaluate", GITHUB_RUN_ATTEMPT=2)  # A re-run that finds no store starts afresh.
    first.wait_until(project.calls, "a trial began")
    first.kill()
    project.open_gate()
    [made] = {one["suite_id"] for one in project.read_json("list")}

    assert run("Evaluate", 1, GITHUB_RUN_ATTEMPT=3) == made
    assert [one["status"] for one in project.read_json("list")] == ["completed"] * 4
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
