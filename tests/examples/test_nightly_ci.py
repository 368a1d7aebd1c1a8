"""The steps of the nightly workflow, run as GitHub would run them."""

import re
import shutil

import pytest
import yaml

from tests.support import CHECKOUT

EVAL = """
    from evalfleet import Eval

    def tool_choice(output):
        return 0.5

    orders = Eval("orders", data=[{"input": 1}], task=str, scores=[tool_choice])
"""


@pytest.mark.drill
@pytest.mark.skipif(not shutil.which("jq"), reason="The workflow needs jq")
def test_a_night_exports_the_run_that_it_made_and_no_other(project, tmp_path):
    page = (CHECKOUT / "docs/nightly-ci.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    steps = {step["name"]: step["run"] for step in workflow["jobs"]["eval"]["steps"] if "name" in step}
    output, summary = tmp_path / "output", tmp_path / "summary"
    project.env |= {"GITHUB_OUTPUT": output, "GITHUB_STEP_SUMMARY": summary}
    project.env |= {"RUNNER_TEMP": tmp_path, "GITHUB_RUN_ATTEMPT": 1}

    def run(step, code, **env):
        project.run("-eo", "pipefail", "-c", steps[step], program="bash", code=code, env=env)
        return output.read_text().splitlines()[-1].removeprefix("experiment=")

    project.write("orders_eval.py", EVAL)
    made = run("Evaluate", 1)
    run("Export", 0, EXPERIMENT=made)
    assert f'value="{made}"' in (project.root / "reports/junit.xml").read_text()
    assert "tool_choice" in summary.read_text().replace("\\", "")

    project.write("orders_eval.py", "import no_such_module")
    assert run("Evaluate", 2) == ""
