"""Trace statistics."""

import pytest

from evalfleet_registry.store.traces.stats import MEASURES
from tests.support.otlp import START_S, new_trace_id, send, span
from tests.support.outside import refusal

DAY_S = 86_400


def call(model, given, produced, cost, cached=0, written=0):
    return {
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": given,
        "gen_ai.usage.output_tokens": produced,
        "gen_ai.usage.cache_read.input_tokens": cached,
        "gen_ai.usage.cache_creation.input_tokens": written,
        "gen_ai.usage.cost": cost,
    }


def score(name, value, version=1):
    return {
        "atlan.span.type": "score",
        "atlan.score.name": name,
        "atlan.score.value": value,
        "atlan.score.scorer_version": version,
    }


@pytest.fixture
def ask(client):
    """Three traces: two on a Friday, and one on the Monday after."""
    subject = {"subject_kind": "harness", "subject_id": "harness_1", "config": {"git": {"branch": "main"}}}
    experiment = client.create("experiments", **subject)["id"]
    a, b, c = (new_trace_id() for _ in range(3))
    monday = {"at_s": 3 * DAY_S}
    total = {"gen_ai.usage.input_tokens": 800, "gen_ai.usage.output_tokens": 100, "gen_ai.usage.cost": 0.75}
    spans = [
        span(a, 1, ms=100, attributes=total | {"user.id": "ann", "session.id": "one"}),
        span(a, 2, parent=1, attributes=call("small", 350, 50, 0.25, cached=300)),
        span(a, 3, parent=1, attributes=call("large", 450, 50, 0.5, written=100)),
        span(a, 4, parent=1, attributes={"gen_ai.tool.name": "refund"}, failed=True),
        span(a, 5, parent=1, attributes=score("exact", 1.0)),
        span(a, 6, parent=1, attributes=score("tone", 0.25, version=2)),
        span(b, 1, ms=200, failed=True, attributes={"user.id": "bo", "session.id": "one"}),
        span(b, 2, parent=1, attributes={"atlan.skill.name": "triage", "atlan.visitor.id": "v"}),
        span(c, 1, ms=900, **monday, attributes={"user.id": "ann", "vcs.ref.head.name": "fix"}),
        span(c, 2, parent=1, **monday, attributes=call("small", 200, 100, 0.125)),
        span(c, 3, parent=1, **monday, attributes=score("exact", 0.0)),
    ]
    assert send(client, experiment, spans) is None

    def ask(request_type, *queries, days=(0, 4), **more):
        window = {"start_time_unix_seconds": days[0], "end_time_unix_seconds": days[1]}
        body = {key: START_S + day * DAY_S for key, day in window.items()} | more
        named = [{"name": query["measure"]} | query for query in queries]
        path = f"experiments/{experiment}/traces/stats/query"
        return client.post(path, json=body | {"request_type": request_type, "queries": named})

    return ask


def values(data):
    return {result["query_name"]: result["value"] for result in data["results"]}


def test_every_measure(ask):
    queries = [{"measure": name, "group_by": None, "filters": None} for name in MEASURES]
    assert values(ask("scalar", *queries).json()["data"]) == {
        "cost": 0.875,
        "tokens": 1200,
        "output_tokens": 200,
        "uncached_input_tokens": 600,
        "cached_input_tokens": 300,
        "cache_write_tokens": 100,
        "tokens_per_trace": 400,
        "latency_p50": 200,
        "latency_p90": 900,
        "latency_p99": 900,
        "traces": 3,
        "spans": 11,
        "sessions": 1,
        "tool_calls": 1,
        "skill_invocations": 1,
        "error_rate": 1 / 3,
        "success_rate": 2 / 3,
        "scores": 3,
        "score_value": 1.25 / 3,
        "active_users": 2,
        "active_visitors": 1,
    }
    nothing = values(ask("scalar", *queries, days=(9, 10)).json()["data"])
    assert [nothing[name] for name in ("cost", "traces", "score_value", "latency_p50")] == [0, 0, None, None]


@pytest.mark.parametrize("served", ["sqlite"], indirect=True)
def test_filters(ask):
    cases = [
        ("cost", "model", "eq", "small", 0.375),
        ("cost", "model", "neq", "small", 0.5),
        ("cost", "user", "in", ["ann", "cy"], 0.875),
        ("cost", "branch", "eq", "main", 0.75),
        ("score_value", "scorer_version", "eq", 2.0, 0.25),
        ("traces", "tool", "exists", None, 1),
        ("traces", "tool", "not_exists", None, 2),
        ("traces", "tool", "neq", "refund", 2),
        ("traces", "harness", "eq", "harness_1", 3),
        ("traces", "model", "eq", "' OR 1=1 --", 0),
        ("latency_p50", "model", "eq", "large", 100),
        ("spans", "mcp", "exists", None, 0),
    ]
    queries = [
        {
            "name": str(case),
            "measure": case[0],
            "filters": [{"key": case[1], "op": case[2], "value": case[3]}],
        }
        for case in cases
    ]
    answer = ask("scalar", *queries).json()
    assert values(answer["data"]) == {str(case): case[-1] for case in cases}
    assert answer["meta"]["warnings"] == ["This registry records no mcp, so no span has one."]


@pytest.mark.parametrize("served", ["sqlite"], indirect=True)
def test_tables(ask):
    def rows(*queries):
        found = ask("table", *queries).json()["data"]["rows"]
        return [(*row["groups"].values(), *row["values"].values()) for row in found]

    by_model = [{"measure": name, "group_by": ["model"]} for name in ("cost", "traces")]
    assert rows(*by_model) == [("large", 0.5, 1), ("small", 0.375, 2)]
    assert rows(by_model[0] | {"order": {"by": "name", "direction": "desc"}, "limit": 1}) == [
        ("small", 0.375)
    ]
    assert rows({"measure": "score_value", "group_by": ["score_name", "scorer_version"]}) == [
        ("exact", "1", 0.5),
        ("tone", "2", 0.25),
    ]
    assert rows({"measure": "tokens", "group_by": ["user"]}) == [("ann", 1200), ("bo", 0)]
    assert rows({"measure": "traces"}) == [(3,)]
    assert ask("table", by_model[0]).json()["data"]["columns"] == [
        {"name": "model", "column_type": "group"},
        {"name": "cost", "column_type": "measure", "unit": "usd"},
    ]


def test_time_series_and_the_previous_period(ask):
    def points(bucket):
        (series,) = ask("time_series", {"measure": "traces"}, bucket=bucket).json()["data"]["series"]
        midnight_s = START_S - 8 * 3600
        return [((p["timestamp_unix_seconds"] - midnight_s) / DAY_S, p["value"]) for p in series["points"]]

    assert points("day") == [(0, 2), (1, 0), (2, 0), (3, 1), (4, 0)]
    assert points("week") == [(-4, 2), (3, 1)]
    answer = ask("scalar", {"measure": "traces"}, days=(3, 6), compare="previous_period").json()
    assert (values(answer["data"]), values(answer["comparison"]["data"])) == ({"traces": 1}, {"traces": 2})
    assert answer["comparison"]["start_time_unix_seconds"] == START_S


@pytest.mark.parametrize("served", ["sqlite"], indirect=True)
def test_requests_that_cannot_be_answered(ask):
    cost = {"measure": "cost"}
    for response in (
        ask("scalar", cost | {"group_by": ["model"]}),
        ask("table", {"measure": "latency_p50", "group_by": ["model"]}),
        ask("scalar", cost, cost),
        ask("scalar", cost, days=(1, 0)),
        ask("scalar", cost | {"filters": [{"key": "model", "op": "in", "value": "small"}]}),
        ask("time_series", cost, days=(0, 1_000_000)),
    ):
        assert refusal(response) == (400, "invalid_request")
    assert refusal(ask("scalar", {"measure": "joy"})) == (422, "validation_failed")


OURS = """
    from opentelemetry import trace
    from evalfleet import Eval, tool

    @tool
    def lookup(order):
        return order

    def agent(order):
        usage = {"gen_ai.usage.input_tokens": 10, "gen_ai.usage.output_tokens": 5, "gen_ai.usage.cost": 0.25}
        with trace.get_tracer("app").start_as_current_span("chat", attributes=usage | {"gen_ai.request.model": "m"}):
            pass
        return 1 // lookup(order)

    print(Eval("ours", data=[{"input": n, "expected": 1} for n in (0, 1, 2, 3)], task=agent).run().experiment_id)
"""
READ_OURS = """
    import json, os, sys, time
    from atlanai import AtlanClient

    env, experiment = os.environ, sys.argv[1]
    client = AtlanClient(env["ATLAN_BASE_URL"], bearer_token=env["ATLAN_API_KEY"], workspace=env["ATLAN_WORKSPACE_ID"])
    traces = client.experiments.traces

    def ask(kind, measures, **more):
        request = {"start_time_unix_seconds": int(time.time()) - 3600, "end_time_unix_seconds": int(time.time())}
        request |= {"request_type": kind, "queries": [{"name": m, "measure": m, **more} for m in measures]}
        return traces.query_stats(experiment, request | {"compare": "previous_period"}).data.actual_instance

    worst = traces.list(experiment, sort="errors_desc").items[0]
    spans = traces.list_spans(experiment, worst.trace_id, fields="core,io,metadata,events,usage,cost,error").items
    scalars = ask("scalar", ["cost", "tokens", "tool_calls", "error_rate", "score_value"]).results
    print(json.dumps({
        "worst": [worst.trace_status.value, traces.get(experiment, worst.trace_id).summary.total_tokens],
        "spans": sorted(span.name for span in spans),
        "scalars": [result.value for result in scalars],
        "table": [[row.groups, row.values] for row in ask("table", ["tool_calls"], group_by=["tool"]).rows],
        "series": sum(point.value for point in ask("time_series", ["traces"]).series[0].points),
    }))
"""


@pytest.mark.framework
@pytest.mark.parametrize("served", ["sqlite"], indirect=True)
def test_atlanai_reads_the_statistics_of_our_run(client, project, atlanai):
    project.env |= client.env
    experiment = project.python(project.write("ours.py", OURS)).stdout.strip()
    assert project.run(project.write("read.py", READ_OURS), experiment, program=atlanai).json == {
        "worst": ["error", 15],
        "spans": ["chat", "eval.case", "eval.task", "lookup"],
        "scalars": [1.0, 60, 4, 0.25, 1 / 3],
        "table": [[{"tool": "lookup"}, {"tool_calls": 4}]],
        "series": 4,
    }
