"""Reading traces and spans, on both databases."""

import pytest

from tests.support.otlp import START_S, new_trace_id, send, span
from tests.support.outside import Client, refusal


@pytest.fixture
def experiment(client):
    return client.create("experiments")["id"]


def every_page(client, path, **params):
    items, cursor = [], ""
    while cursor is not None:
        answer = client.get(path, params=params | {"cursor": cursor}).raise_for_status().json()
        items += answer["items"]
        cursor = answer.get("page", answer)["next_cursor"]
    return items


def test_each_sort_pages_through_ties_and_the_window_includes_its_last_second(client, experiment):
    made = {
        new_trace_id(): {"at_s": n // 2 + 0.5, "ms": 7 * n % 5, "failed": n % 3 == 0, "cost": n % 4 / 10}
        for n in range(9)
    }
    spans = [
        span(
            trace,
            1,
            at_s=t["at_s"],
            ms=t["ms"],
            failed=t["failed"],
            attributes={"gen_ai.usage.cost": t["cost"]},
        )
        for trace, t in made.items()
    ]
    send(client, experiment, spans)
    path = f"experiments/{experiment}/traces"

    for sort, field, sign in [
        ("started_at_desc", "at_s", -1),
        ("started_at_asc", "at_s", 1),
        ("duration_desc", "ms", -1),
        ("cost_desc", "cost", -1),
        ("errors_desc", "failed", -1),
    ]:
        expected = [trace for _, trace in sorted((sign * t[field], trace) for trace, t in made.items())]
        assert [item["trace_id"] for item in every_page(client, path, sort=sort, limit=2)] == expected, sort
    within = client.items(path, start_time_unix_seconds=START_S + 1, end_time_unix_seconds=START_S + 2)
    assert [item["started_at_unix_seconds"] - START_S for item in within] == [2, 2, 1, 1]
    whole = every_page(client, f"{client.url}/fleet/v1/{path}", limit=2)
    assert [trace["trace_id"] for trace in whole] == sorted(made)


def test_a_trace_and_its_spans(client, experiment):
    trace = new_trace_id()
    usage = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 20}
    model = usage | {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m1",
        "gen_ai.provider.name": "acme",
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.input_cost": 0.1,
        "gen_ai.usage.cost": 0.25,
    }
    root = usage | {"atlan.input": "007", "atlan.output": '{"a": [1]}', "atlan.metadata.lang": "fr"}
    score = {"atlan.span.type": "score", "atlan.score.name": "s", "atlan.score.value": 0.0}
    wrong_types = {
        "atlan.score.value": "high",
        "atlan.span.type": 3,
        "session.id": True,
        "atlan.input": "[" * 5000,
    }
    spans = [
        span(trace, 1, ms=900, attributes=root),
        span(trace, 2, parent=1, attributes=model),
        span(trace, 3, parent=1, failed=True, name="lookup", attributes={"openinference.span.kind": "TOOL"}),
        span(trace, 4, parent=1, attributes=score | {"atlan.score.scorer_version": 2}),
        span(trace, 5, parent=1, attributes=wrong_types),
    ]
    send(client, experiment, spans)
    path = f"experiments/{experiment}/traces/{trace}"

    found = client.get(path).json()
    assert (found["input"], found["output"], found["trace_status"]) == ("007", {"a": [1]}, "unset")
    assert (found["models"], found["providers"], found["service_name"]) == (["m1"], ["acme"], "harness")
    assert found["summary"] == {
        "span_count": 5,
        "error_count": 1,
        "input_tokens": 100,
        "output_tokens": 20,
        "total_tokens": 120,
        "total_cost_usd": 0.25,
    }
    plain = client.items(client.url + found["links"]["spans"])
    assert [item["span_type"] for item in plain] == ["function", "llm", "tool", "score", "function"]
    assert not {"attributes", "usage", "cost", "metadata", "events"} & {key for item in plain for key in item}
    assert (plain[4]["input"], "score_value" in plain[4], "session_id" in plain[4]) == (
        "[" * 5000,
        False,
        False,
    )

    first, chat, tool, scored, _ = every_page(
        client, f"{path}/spans", limit=2, fields="metadata,usage,cost,error"
    )
    assert (first["metadata"], "input" in first) == ({"lang": "fr"}, False)
    assert (chat["usage"]["total_tokens"], chat["usage"]["cache_read_tokens"]) == (120, 60)
    assert chat["cost"] == {"input_cost_usd": 0.1, "output_cost_usd": 0, "total_cost_usd": 0.25}
    assert (tool["tool_name"], tool["span_status"], tool["status_message"]) == ("lookup", "error", "it broke")
    assert (scored["score_name"], scored["score_value"], scored["scorer_version"]) == ("s", 0, 2)

    assert refusal(client.get(f"{path}/spans?fields=all")) == (400, "invalid_request")
    assert refusal(client.get(f"{path}/spans?cursor=é")) == (400, "invalid_request")
    assert refusal(client.get(f"experiments/{client.create('experiments')['id']}/traces/{trace}"))[0] == 404
    with Client(client.url, client.api_key) as neighbour:
        for hidden in (path, f"{path}/spans", path.rpartition("/")[0]):
            assert refusal(neighbour.get(hidden)) == (404, "not_found")
