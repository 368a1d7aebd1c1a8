"""What counts, and counts once, through the real command."""

import json
import shutil
from pathlib import Path

import pytest

from evalfleet_core.traces.model_calls import model_calls
from tests.support import Project
from tests.support.model_apis import ModelApis

COUNTS = ("llm_calls", "input_tokens", "output_tokens")


@pytest.fixture(scope="module")
def apis():
    with ModelApis() as apis:
        yield apis


@pytest.fixture(scope="module")
def ran(apis, tmp_path_factory):
    with Project(tmp_path_factory.mktemp("counting")) as project:
        shutil.copy(Path(__file__).parent / "project" / "plain.py", project.root)
        # One at a time, since a thread without context is a trial's only if there is no other.
        project.run("run", "plain.py", "--concurrency", "1", env={"MODEL_APIS": apis.url}, code=1)
        project.rows = project.results()
        yield project


def counts(usage):
    return [usage[key] for key in COUNTS]


def spans_of(ran, case):
    return ran.read_json("trace", "latest", case)["spans"]


@pytest.mark.parametrize(
    ("case", "outcome", "calls"),
    [
        ("recorded_each_time", "ok", 3),
        ("recorded_as_a_total", "ok", 2),
        ("recorded_with_its_cost", "ok", 1),
        ("within_spans_that_count_otherwise", "ok", 3),
        ("in_a_python_without_packages", "ok", 2),
        ("in_a_fork", "ok", 1),
        ("in_a_thread_without_context", "ok", 1),
        ("streams", "ok", 1),
        ("is_held", "ok", 1),
        ("leaves_a_stream_open", "ok", 1),
        ("never_gives_up", "over_budget", 3),
        ("over_budget_in_children", "over_budget", 3),
    ],
)
def test_the_result_and_the_trace_have_what_was_served(ran, apis, case, outcome, calls):
    row, served = ran.rows[case], apis.served[case]
    assert (row["outcome"], served["llm_calls"]) == (outcome, calls)
    assert counts(row["usage"]) == counts(served)
    fresh = served["input_tokens"] - served["cached_tokens"]
    cost_usd = (fresh * 10 + served["cached_tokens"] + served["output_tokens"] * 50) / 1e6
    assert row["usage"]["cost_usd"] == pytest.approx(0.5 if case == "recorded_with_its_cost" else cost_usd)
    traced = model_calls(spans_of(ran, case))
    assert (len(traced), sum(call.input_tokens for call in traced)) == (calls, served["input_tokens"])


def test_what_the_boundary_did_not_see_counts_as_it_is_recorded(ran, apis):
    _, input_tokens, output_tokens = counts(apis.served["beside_a_model_in_process"])
    assert counts(ran.rows["beside_a_model_in_process"]["usage"]) == [2, input_tokens + 7, output_tokens + 1]
    usage = ran.rows["recorded_where_the_reply_has_no_usage"]["usage"]
    assert (counts(usage), usage["cost_usd"]) == ([1, 40, 2], 0.0005)


def test_a_budget_is_no_error_that_an_agent_can_catch_and_stops_it_after_the_call_that_passes(ran, apis):
    assert ran.calls() == []
    assert "max_tokens=10000" in ran.rows["passes_its_tokens"]["error"]
    assert apis.served["passes_its_tokens"]["llm_calls"] == 1


def test_a_stream_is_asked_for_its_usage_and_the_agent_gets_none(ran, apis):
    assert [body["stream_options"] for body in apis.requests["streams"]] == [{"include_usage": True}]
    refused = "streams_where_the_option_is_refused"
    assert ["stream_options" in body for body in apis.requests[refused]] == [True, False, False]
    assert ran.rows[refused]["output"] == [ran.rows["streams"]["output"]] * 2
    assert (counts(ran.rows[refused]["usage"]), ran.rows[refused]["usage"]["cost_usd"]) == ([2, 0, 0], None)


def test_a_refused_call_is_free_and_its_span_has_no_key(ran):
    row, spans = ran.rows["is_refused"], spans_of(ran, "is_refused")
    assert (row["output"], counts(row["usage"]), row["usage"]["cost_usd"]) == (True, [1, 0, 0], 0)
    assert [span["status_message"] for span in spans if span["name"] == "chat mine"] == ["HTTP 401"]
    assert "a-key-that" not in json.dumps(spans)


def test_a_hold_is_under_its_call_and_is_not_the_models_time(ran):
    spans = spans_of(ran, "is_held")
    [call], [hold] = ([span for span in spans if span["name"] == name] for name in ("chat mine", "eval.hold"))
    assert hold["parent_span_id"] == call["span_id"]
    unheld_ns = call["end_ns"] - call["start_ns"] - (hold["end_ns"] - hold["start_ns"])
    duration_s = ran.rows["is_held"]["usage"]["models"]["mine"]["duration_s"]
    assert duration_s == pytest.approx(unheld_ns / 1e9, abs=1e-5)


def test_a_scorers_calls_are_not_the_agents(ran, apis):
    row = ran.rows["is_judged"]
    assert (row["usage"]["llm_calls"], counts(row["scorer_usage"])) == (0, counts(apis.served["the scorer"]))


def test_a_childs_call_is_in_the_transcript(ran):
    spans = spans_of(ran, "in_a_fork")
    [call], [task] = ([span for span in spans if span["name"] == name] for name in ("chat mine", "eval.task"))
    assert call["parent_span_id"] == task["span_id"]
    assert "case:in_a_fork;" in call["attributes"]["gen_ai.input.messages"]
    assert "It has shipped." in call["attributes"]["gen_ai.output.messages"]


def test_a_crashed_trial_keeps_what_its_last_run_spent(ran):
    row = ran.rows["crashes"]
    assert row["outcome"] == "crashed"
    assert row["usage"]["llm_calls"] >= 1
    assert row["usage"]["input_tokens"] > 1700


def test_messages_can_be_kept_out_of_the_trace(project):
    shutil.copy(Path(__file__).parent / "project" / "plain.py", project.root)
    project.write("quiet.py", "import plain; plain.declare('quiet', plain.recorded_as_a_total).run()")
    env = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "NO_CONTENT"}
    with ModelApis() as own:
        project.python("quiet.py", env=env | {"MODEL_APIS": own.url})
    spans = spans_of(project, "recorded_as_a_total")
    assert len(model_calls(spans)) == 2
    assert [key for span in spans for key in span["attributes"] if "messages" in key] == []
