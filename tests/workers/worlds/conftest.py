import shutil
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support import Project


def furnish(project, variables):
    """Give the project the evals, a temporary folder of its own, and a word that shows which processes are its."""
    shutil.copytree(Path(__file__).parent / "project", project.root, dirs_exist_ok=True)
    project.temporary = project.root.parent / "tmp"
    project.temporary.mkdir()
    project.word = f"300.{uuid.uuid4().int % 10**12}"
    project.env |= {"TMPDIR": project.temporary, "SLEEP_S": project.word, **variables}
    project.sleepers = lambda: [
        each for each in psutil.process_iter(["cmdline"]) if project.word in (each.info["cmdline"] or ())
    ]
    project.leftovers = lambda: [*project.temporary.iterdir(), *project.sleepers()]
    return project


@pytest.fixture(scope="module")
def variables():
    return {}


@pytest.fixture
def world(project, variables):
    yield furnish(project, variables)
    for sleeper in project.sleepers():
        sleeper.kill()


@pytest.fixture(scope="module", params=["command", "Eval.run"])
def ran(request, tmp_path_factory, variables):
    """A project in which the module's `EVAL` has run, in each of the two ways."""
    with Project(tmp_path_factory.mktemp("world")) as project:
        furnish(project, variables)
        if request.param == "command":
            project.run("run", f"{request.module.EVAL}.py:main", code=None)
        else:
            project.python("-c", f"import {request.module.EVAL}; {request.module.EVAL}.main.run()")
        project.rows = project.results()
        project.summary = project.read_json("show", "latest", code=None)["summary"]
        yield project
        for sleeper in project.sleepers():
            sleeper.kill()
