"""Each real library, streamed and not, against a stand-in that keeps its own counts."""

import json
import shutil
from pathlib import Path

import pytest

from evalfleet_core.traces.messages import exchange, message
from evalfleet_core.traces.model_calls import is_model_span, model_calls
from tests.support import Project
from tests.support.model_apis import SAID, ModelApis

pytestmark = pytest.mark.framework

OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "langchain",
    "HF_HUB_OFFLINE": "1",
}
COUNTS = ("llm_calls", "input_tokens", "cached_tokens", "output_tokens")


@pytest.fixture(scope="module", params=["no instrumentor", "six instrumentors"])
def ran(request, tmp_path_factory):
    with ModelApis() as apis, Project(tmp_path_factory.mktemp("libraries")) as project:
        shutil.copy(Path(__file__).parent / "project" / "libraries.py", project.root)
        project.is_instrumented = request.param != "no instrumentor"
        env = OFFLINE | {"MODEL_APIS": apis.url, "INSTRUMENTED": "1" * project.is_instrumented}
        project.run("run", "libraries.py", env=env, timeout_s=220)
        project.rows, project.served = project.results(), apis.served
        project.spans = {way: project.read_json("trace", "latest", way)["spans"] for way in project.rows}
        yield project


def test_every_way_gets_its_answer_within_a_budget_of_exactly_its_calls(ran):
    assert len(ran.rows) == (28 if ran.is_instrumented else 53)
    assert {way: row["error"] for way, row in ran.rows.items() if row["outcome"] != "ok"} == {}
    said = {way: row["output"] for way, row in ran.rows.items() if "embeddings" not in way}
    assert said == {way: [SAID] * 3 for way in said}


def test_calls_and_tokens_are_those_that_were_served(ran):
    models = {way: row["usage"]["models"].values() for way, row in ran.rows.items()}
    counted = {way: {key: sum(m[key] for m in own) for key in COUNTS} for way, own in models.items()}
    assert counted == {way: dict(served) for way, served in ran.served.items()}
    assert {served["llm_calls"] for served in ran.served.values()} == {3}


def test_the_stored_trace_gives_the_same_count(ran):
    calls = {way: model_calls(spans) for way, spans in ran.spans.items()}
    counted = {way: (len(own), sum(call.input_tokens for call in own)) for way, own in calls.items()}
    assert counted == {way: (3, served["input_tokens"]) for way, served in ran.served.items()}


def test_only_the_models_on_the_users_own_host_have_no_price(ran):
    unpriced = {way for way, row in ran.rows.items() if not row["usage"]["cost_usd"]}
    assert unpriced == {way for way in ran.rows if "ollama" in way}


def test_each_call_has_one_span_with_its_messages_and_no_key(ran):
    others = 0
    for way, spans in ran.spans.items():
        ours = [span for span in spans if span["attributes"].get("otel.scope.name") == "evalfleet.models"]
        # The anthropic package makes a span of its own, with no instrumentor.
        kept = [span for span in spans if not span["name"].startswith("anthropic.")]
        others += sum(is_model_span(span["attributes"]) for span in kept) - len(ours)
        assert len(ours) == 3, way
        assert "a-key-that" not in json.dumps(ours)
        for span in ours if "embeddings" not in way else ():
            asked, answered = exchange(span)
            read = [(role, [part.value for part in parts]) for role, parts in map(message, asked + answered)]
            assert read == [("user", [f"case:{way}; Where is A100?"]), ("assistant", [SAID])], way
    assert others > 100 if ran.is_instrumented else others == 0
