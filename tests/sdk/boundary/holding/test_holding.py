"""An agent that apologises for every error never sees a provider's trouble, by any library."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import Project
from tests.support.stored import decoded_texts
from tests.support.strained_provider import StrainedProvider

pytestmark = pytest.mark.framework

LIBRARIES = ["httpx", "requests", "urllib", "aiohttp", "openai", "async-openai"]
HELD = {"429": 429, "408": 408, "529": 529, "drop": "drop", "cut body": "cut body"}
HELD_STREAMS = {"503": 503, "overloaded stream": "overloaded stream"}
BROKEN_STREAMS = ["broken stream", "short stream"]
LONG_WAIT = 429, {"retry-after-ms": 3000}, {}
TROUBLES = {
    **HELD,
    **HELD_STREAMS,
    **{name: name for name in BROKEN_STREAMS},
    "long wait": LONG_WAIT,
    "too large": (429, {}, {"error": {"message": "Request too large for m on tokens per min (TPM)."}}),
    "404": 404,
    "500": 500,
    "hang": "hang",
}
EVAL = """
    import os
    from agent import agent
    from evalfleet import Eval, scorers

    held = Eval("held", data="cases.jsonl", task=agent, timeout_s=100, provider_patience_s=20)

    if __name__ == "__main__":
        held.run(concurrency=32)
"""


def trouble(prompt, earlier):
    """A prompt is `TROUBLE/TIMES/CASE`."""
    name, _, rest = prompt.partition("/")
    return TROUBLES[name] if rest and earlier < int(rest.partition("/")[0]) else None


def case(name, way, trouble=None, times=1, model=None, stream=False, **more):
    prompt = f"{trouble}/{times}/{name}" if trouble else name
    given = {"way": way, "model": model or name.replace(" ", "-"), "prompt": prompt, "stream": stream, **more}
    return {"id": name, "input": given, "expected": "ok"}


def cases():
    for name, way, kind in (("poison", "watched", "500"), ("slow", "short-timeout", "hang")):
        yield case(f"beside {name}", "steady", model=name)
        yield case(name, way, kind, 1000, model=name)
    yield case("poison at the end", "second_turn", "500", 1000)
    for way in ("impatient", "impatient_thread", "in_a_child"):
        yield case(way, way, "long wait")
    yield case("too large", "openai", "too large")
    yield case("404", "openai", "404")
    for way in LIBRARIES:
        yield from (case(f"{way} {name}", way, name, 2) for name in HELD)
        yield from (
            case(f"{way} {name}", way, name, 2, stream=True) for name in (*HELD_STREAMS, *BROKEN_STREAMS)
        )


@pytest.fixture(scope="module", params=["command", "Eval.run"])
def ran(request, tmp_path_factory):
    with Project(tmp_path_factory.mktemp("held")) as project, StrainedProvider() as provider:
        provider.trouble = trouble
        shutil.copytree(Path(__file__).with_name("project"), project.root, dirs_exist_ok=True)
        project.env |= provider.env
        project.write("held_eval.py", EVAL)
        project.write_jsonl("cases.jsonl", cases())
        if request.param == "command":
            project.run("run", "held_eval.py", "--concurrency", "32", code=None)
        else:
            project.python("held_eval.py")
        yield SimpleNamespace(results=project.results(), provider=provider, project=project)


def seen(ran, name):
    result = ran.results[name]
    return result["outcome"], result["output"], result.get("retries", 0)


@pytest.mark.parametrize("way", LIBRARIES)
def test_a_request_is_held_and_sent_again_within_one_try(ran, way):
    for name in (*HELD, *HELD_STREAMS):
        result = ran.results[f"{way} {name}"]
        assert seen(ran, f"{way} {name}") == ("ok", "ok", 0), name
        assert (result["provider"]["refused"], result["usage"]["llm_calls"]) == (2, 1), name
        assert result["provider"]["waited_s"] > 0


@pytest.mark.parametrize("way", LIBRARIES)
def test_a_try_whose_stream_breaks_is_not_scored(ran, way):
    for name in BROKEN_STREAMS:
        assert seen(ran, f"{way} {name}") == ("ok", "ok", 2), name


@pytest.mark.parametrize("way", ["impatient", "impatient_thread"])
def test_a_try_that_gives_up_on_a_held_request_is_not_scored(ran, way):
    outcome, output, retries = seen(ran, way)
    assert (outcome, output, retries > 0) == ("ok", "ok", True)


def test_a_child_process_is_held_too(ran):
    assert seen(ran, "in_a_child") == ("ok", "ok", 0)
    assert ran.results["in_a_child"]["provider"]["waited_s"] >= 2.9


def test_a_request_that_keeps_failing_makes_its_trial_lost_though_the_agent_apologises(ran):
    for name, cause in {
        "poison": "HTTP 500: Something",
        "poison at the end": "HTTP 500",
        "too large": "TPM",
    }.items():
        result = ran.results[name]
        assert (result["outcome"], result["scores"]) == ("lost", {}), name
        assert cause in result["error"]
    assert seen(ran, "beside poison") == ("ok", "ok", 0)


def test_other_refusals_and_its_own_short_timeout_are_the_agents_to_handle(ran):
    assert seen(ran, "404")[1].endswith("NotFoundError")
    assert ran.provider.prompts["404/1/404"] == 1
    assert seen(ran, "slow")[1].endswith("APITimeoutError")


def test_the_summary_the_report_and_the_trace_show_the_waits(ran):
    summary = ran.project.read_json("show", "latest", code=None)["summary"]
    assert summary["provider"]["refused"] == ran.provider.refused - 1  # The 404 was the agent's.
    assert summary["provider"]["waited_s"] > 3
    assert "refused" in ran.project.read("show", "latest", code=None).stdout
    assert ran.project.read("trace", "latest", "openai 529").stdout.count("eval.hold") == 2


def test_the_store_knows_the_key_only_by_its_digest(ran):
    database = ran.project.database
    stored = "".join(file.read_text("latin-1") for file in database.parent.glob(f"{database.name}*"))
    stored += "".join(decoded_texts(f"sqlite:///{database}"))
    assert "openai-429" in stored
    assert ran.provider.env["OPENAI_API_KEY"] not in stored
