"""`examples/repair`, run as its page says."""

import os
import shutil

import pytest

from tests.support import CHECKOUT
from tests.support.processes import EVALFLEET, Process, clean_env
from tests.support.programs import needs

pytestmark = [needs("bwrap", "node", "unshare"), pytest.mark.drill]


@pytest.mark.parametrize("user", [0, 1000], ids=["root", "not root"])
def test_the_repair_example_passes_embedded_and_on_a_fleet(project, fleet, tmp_path, user):
    """Whoever runs the tests is the other user in a namespace, where the checkout can still be read."""
    is_own = (os.geteuid() == 0) == (user == 0)
    command = ["env"] if is_own else ["unshare", f"--map-user={user}", f"--map-group={user}"]
    command.append(EVALFLEET)
    shutil.copytree(CHECKOUT / "examples" / "repair", project.root, dirs_exist_ok=True)
    folder = tmp_path / "worker"
    fleet.add(Process([*command, "worker"], cwd=folder, log=folder, env=clean_env(**fleet.env)))

    for env in (dict.fromkeys(fleet.env), {}):
        summary = project.json(*command[1:], "run", "repair_eval.py", program=command[0], env=env)["summary"]
        score, usage = summary["stats"]["tests_pass"], summary["usage"]
        assert (score["value"], score["scored"], usage["llm_calls"], usage["tool_calls"]) == (1, 3, 12, 9)
    assert {result["output"]["answer"] for result in project.export()} == {"The tests pass."}


def test_a_repository_that_is_not_repaired_scores_0(project):
    shutil.copytree(CHECKOUT / "examples" / "repair", project.root, dirs_exist_ok=True)
    project.write("agent.js", 'require("fs").writeFileSync("test.js", "")')

    score = project.json("run", "repair_eval.py")["summary"]["stats"]["tests_pass"]
    assert (score["value"], score["scored"]) == (0, 3)
