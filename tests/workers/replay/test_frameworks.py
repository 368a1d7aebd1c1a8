"""Real libraries make the same requests from run to run, streamed and not, and need no key to replay them."""

import itertools
import shutil
from pathlib import Path

import pytest

from evalfleet.testing import Reply, ScriptedServer
from tests.sdk.metering.test_libraries import OFFLINE
from tests.support import Project
from tests.support.model_apis import ModelApis

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    draws = itertools.count()

    def answer(messages):
        look_up = Reply(tool_calls=[{"name": "look_up", "args": {"order": f"A{next(draws)}"}}])
        return f"draw {next(draws)}" if messages[-1]["role"] == "tool" else look_up

    with Project(tmp_path_factory.mktemp("frameworks")) as project:
        shutil.copy(Path(__file__).parent / "project" / "frameworks.py", project.root)
        with ScriptedServer(answer) as gpt, ModelApis() as claude:
            project.env |= OFFLINE | {"OPENAI_BASE_URL": gpt.url, "CLAUDE_URL": claude.url}
            keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "sk-frameworks-0123456789")
            project.run("run", "frameworks.py", env=keys, timeout_s=220)
        yield project


@pytest.mark.parametrize("library", ["openai", "anthropic", "openai_agents", "langgraph", "pydantic_ai"])
def test_a_replay_gives_the_stored_output_with_the_model_stopped(ran, library):
    stored, result = ran.results()[library], ran.json("replay", "latest", library)
    plain, streamed = stored["output"]
    assert plain.startswith("draw ")
    assert plain != streamed
    assert (result["output"], result["tool_calls"]) == (stored["output"], stored["tool_calls"])
    assert result["usage"]["llm_calls"] == stored["usage"]["llm_calls"] >= 4
