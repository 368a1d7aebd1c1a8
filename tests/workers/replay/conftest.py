import itertools
import shutil
import time
from pathlib import Path

import pytest

from evalfleet.testing import Reply, ScriptedServer
from tests.support import Project

KEYS = {"MODEL_API_KEY": "sk-replaying-0123456789abcdef", "VENDOR_API_KEY": "vk-replaying-fedcba9876543210"}


def drawing(draws):
    """A model whose every answer differs."""

    def answer(messages):
        draw, said = next(draws), messages[-1]["content"]
        if said.startswith("Wait"):
            time.sleep(float(said.split()[1]))
        if said == "Refuse":
            return Reply(f"No, {draw}.", status=400)
        if said == "Hang up":
            return Reply(disconnect=True)
        if said == "Leak":
            return f"It is {KEYS['VENDOR_API_KEY']}."
        text = '{"reason": "Fine.", "choice": "PASS"}' if "Is it kind?" in str(messages) else f"draw {draw}"
        return Reply(text, input_tokens=1, output_tokens=1)

    return answer


def set_up(project, model):
    shutil.copy(Path(__file__).parent / "project" / "talk.py", project.root)
    project.env |= KEYS | {"MODEL_URL": model.url, "OPENAI_BASE_URL": model.url}


@pytest.fixture
def model(project):
    with ScriptedServer(drawing(itertools.count())) as server:
        set_up(project, server)
        yield server


@pytest.fixture(scope="module")
def last_night(tmp_path_factory):
    """A project with one run of every case. Its model has stopped since, and its keys are gone."""
    with Project(tmp_path_factory.mktemp("last_night")) as project:
        with ScriptedServer(drawing(itertools.count())) as server:
            set_up(project, server)
            project.id = project.json("run", "talk.py", code=1)["experiment_id"]
        project.env |= dict.fromkeys([*KEYS, "OPENAI_BASE_URL"])
        project.rows = {(row["case_id"], row["trial"]): row for row in project.export()}
        yield project
