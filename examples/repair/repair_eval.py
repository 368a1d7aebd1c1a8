"""A Node program repairs a repository in a sandbox, and is scored by running that repository's tests."""

import shutil
from pathlib import Path

from scripted_model import script

from evalfleet import Budget, Eval, Score, command_agent, run_command
from evalfleet.testing import ScriptedServer

REPOSITORIES = Path(__file__).with_name("repositories")
server = ScriptedServer(script)


def repository(case):
    shutil.copytree(REPOSITORIES / case.id, case.workdir, dirs_exist_ok=True, copy_function=shutil.copyfile)
    yield


def settings(case):
    return {"OPENAI_BASE_URL": case.config["base_url"] or server.url, "MODEL": case.config["model"]}


def tests_pass(case):
    # The tests come from the project, since the agent may have edited its copy.
    tests = (REPOSITORIES / case.id / "test.js").read_text()
    ran = run_command(["node", "-"], case.workdir, input=tests, timeout_s=60)
    return Score(ran.returncode == 0, comment=ran.stderr[-500:] or None)


repair = Eval(
    "repair",
    data="cases.jsonl",
    environment=repository,
    task=command_agent(["node", "agent.js"], env=settings),
    scores=[tests_pass],
    budget=Budget(max_llm_calls=20),
    config={"base_url": None, "model": "scripted"},
)
