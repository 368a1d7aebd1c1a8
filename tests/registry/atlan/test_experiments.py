"""Experiments and results, in what the conformance script does not sample."""

from concurrent.futures import ThreadPoolExecutor

from evalfleet_core.base.ids import new_id
from tests.support.outside import Client, refusal


def start(client, **fields):
    return f"experiments/{client.create('experiments', **fields)['id']}"


def fleet_url(client, path):
    return f"{client.url}/fleet/v1/{path}"


def test_workspaces_are_kept_apart(client):
    path = start(client, name="same")
    result = client.create(f"{path}/results", name="same")
    scorer = client.create("scorers", name="same", scorer_kind="code")
    with Client(client.url, client.api_key) as other:
        for method, hidden in [
            ("GET", path),
            ("PATCH", path),
            ("POST", f"{path}/archive"),
            ("GET", f"{path}/results"),
            ("POST", f"{path}/results"),
            ("GET", f"{path}/results/{result['id']}"),
            ("PATCH", f"scorers/{scorer['id']}"),
            ("GET", f"scorers/{scorer['id']}/versions/1"),
        ]:
            assert refusal(other.request(method, hidden, json=other.named())) == (404, "not_found"), hidden
        assert other.items("experiments") == other.items("scorers") == []
        assert refusal(other.get("experiments", params={"workspace_id": client.workspace})) == (
            403,
            "forbidden",
        )
        assert refusal(other.post("experiments", json=client.named())) == (403, "forbidden")
        baseline = other.named(baseline_experiment_id=result["experiment_id"])
        assert refusal(other.post("experiments", json=baseline)) == (422, "validation_failed")
        other.create(f"{start(other, name='same')}/results", name="same")


def test_a_name_is_unique_across_parents_and_outlives_archiving(client):
    first, second = start(client, name="taken"), start(client)
    result = client.create(f"{first}/results", name="result")
    assert refusal(client.get(f"{second}/results/{result['id']}")) == (404, "not_found")
    client.post(f"{first}/archive")

    assert client.items(f"{first}/results") == []
    assert client.get(f"{first}/results/{result['id']}").json()["artifact_status"] == "archived"
    assert len(client.items("experiments")) == 1
    for response in (
        client.post(f"{first}/results", json=client.named()),
        client.post(f"{second}/results", json=client.named(name="result")),
        client.post("experiments", json=client.named(name="taken")),
        client.patch(second, json={"name": "taken"}),
    ):
        assert refusal(response) == (409, "conflict")


def test_patch_leaves_clears_and_replaces(client):
    path = start(client, name="n", display_name="Title", description="d", summary={"a": 1})
    patched = client.patch(path, json={"name": None, "display_name": None, "summary": {"b": None}}).json()
    assert [patched[key] for key in ("name", "display_name", "description")] == ["n", "n", "d"]
    assert patched["summary"] == {"b": None}
    assert client.patch(path, json={"summary": None}).json()["summary"] is None


def test_a_clients_summary_keys_survive_even_where_ours_have_the_same_names(client):
    path = start(client)
    client.create(f"{path}/results", scores={"s": -40})
    sent = {
        "errors": ["theirs"],
        "stats": "theirs",
        "scorers": {"s": {"scorer_id": "\0", "scorer_version": 1}},
    }
    summary = client.patch(path, json={"experiment_status": "completed", "summary": sent}).json()["summary"]
    assert summary.items() >= (sent | {"scores": {"s": {"mean": -40, "count": 1}}}).items()
    ours = client.get(fleet_url(client, "experiment?ref=latest")).json()["summary"]
    assert (ours["errors"], ours["stats"]["s"]["value"]) == (0, -40)


def test_an_imported_run_keeps_its_scores_and_is_frozen(client):
    scores = {"s": {"mean": 0.5, "count": 8}}
    path = start(client, experiment_status="completed", summary={"scores": scores})
    assert client.get(path).json()["summary"]["scores"] == scores
    assert refusal(client.patch(path, json={})) == (409, "conflict")


def test_results_come_back_as_they_were_sent(client):
    path = start(client)
    sent = {
        "input": {"value": {"a": 1}},
        "expected": {"value": None},
        "output": {"value": 1, "more": 2**80},
        "scores": {"s": None, "t": 0.25},
        "scorer_scores": [{"scorer_id": "scorer_x", "scorer_version": 3, "axis": "t", "score": 0.25}],
        "duration_ms": 1001,
        "session_id": "session_x",
        "trace_id": "not checked",
        "source_metadata": [1, None],
    }
    made = client.create(f"{path}/results", **sent)
    client.create(f"{path}/results", case_id="other")
    assert made.items() >= sent.items()
    assert client.items(f"{path}/results", session_id="session_x") == [made]
    (ours,) = client.items(fleet_url(client, f"{path}/results"), case_id="#0")
    assert [ours[key] for key in ("case_id", "input", "expected", "duration_s")] == [
        "#0",
        {"a": 1},
        None,
        1.001,
    ]


def test_bulk_slots_fail_apart(client):
    path = start(client)
    items = [
        client.named(case_id="a", name="first", scores={"s": 1}),
        client.named(case_id="a", name="spare"),
        client.named(case_id="b", name="first"),
        client.named(scores={"s": "1"}),
        client.named(scores={"s": 1e308}),
        client.named(scores=dict.fromkeys(map(str, range(1000)))),
        7,
        client.named(case_id="b", name="spare", scores={"s": 0}, error=None, output=None),
    ]
    response = client.post(f"{path}/results/bulk", json={"items": items})
    assert response.status_code == 207
    assert [slot["status_code"] for slot in response.json()["items"]] == [
        201,
        409,
        409,
        422,
        422,
        422,
        422,
        201,
    ]
    ours = client.get(fleet_url(client, "experiment?ref=latest")).json()
    assert (ours["progress"], ours["tally"]["scores"]) == ({"done": 2, "total": 2}, {"s": 0.5})


def test_racing_uploads_and_a_finalize_leave_a_summary_that_equals_a_recount(client):
    path = start(client)

    def act(step):
        if step == 30:
            return client.patch(path, json={"experiment_status": "completed"})
        return client.post(f"{path}/results", json=client.named(case_id=f"c{step // 2}", scores={"s": step}))

    with ThreadPoolExecutor(6) as pool:
        statuses = [response.status_code for response in pool.map(act, range(50))]
    stored = client.items(f"{path}/results")
    assert set(statuses) == {200, 201, 409}
    assert statuses.count(201) == len(stored) == len({result["case_id"] for result in stored})
    mean = sum(result["scores"]["s"] for result in stored) / len(stored)
    assert client.get(path).json()["summary"]["scores"] == {"s": {"mean": mean, "count": len(stored)}}


def test_an_outside_harness_cannot_drive_a_fleet_experiment_nor_the_fleet_an_outside_one(client):
    experiment_id = new_id("experiment")
    plan = {"trials": 1, "verify_timeout_s": 1, "cases_digest": "d", "code": None}
    new = {"experiment_id": experiment_id, "name": "ours", "config": {"k": 1}, "plan": plan, "scorers": []}
    new |= {"driver": "caller", "driver_id": "test", "concurrency": None}
    client.post(fleet_url(client, "experiments"), json=new).raise_for_status()
    path = f"experiments/{experiment_id}"
    client.post(fleet_url(client, f"{path}/pause?reason=budget")).raise_for_status()

    read = client.get(path).json()
    assert (read["experiment_status"], read["config"]) == ("running", {"k": 1})
    outside = start(client)
    for response in (
        client.post(f"{path}/results", json=client.named()),
        client.patch(path, json={"experiment_status": "completed"}),
        client.patch(path, json={"summary": {}}),
        client.post(fleet_url(client, f"{outside}/pause?reason=r")),
        client.post(fleet_url(client, f"{outside}/end"), json={"failure": None}),
    ):
        assert refusal(response) == (409, "conflict")
    assert client.patch(path, json={"description": "noted"}).json()["description"] == "noted"

    client.post(fleet_url(client, f"{path}/end"), json={"failure": {"reason": "r", "case_ids": []}})
    read = client.get(path).json()
    assert (read["experiment_status"], read["summary"]["scores"]) == ("failed", {})


def test_filters_search_and_sorting(client):
    start(client, name="b", description="100% ÉTÉ", config={"model": "gpt:4", "llm": {"t": 0.5, "on": True}})
    start(client, name="a", description="100 etes", config={"model": "gpt", "llm": 1})
    start(client, name="c", display_name="o'clock_")

    def names(**params):
        return [item["name"] for item in client.items("experiments", **params)]

    def found(query):
        return [
            item["name"] for item in client.post("experiments/search", json={"query": query}).json()["items"]
        ]

    assert (names(), names(sort="name"), names(sort="-name", offset=1, limit=1)) == (
        [*"cab"],
        [*"abc"],
        ["b"],
    )
    assert names(config="model:gpt:4,llm.t:0.5,llm.on:true") == ["b"]
    assert (
        names(config="model:gpt,llm.t:0.5") == names(config="model:%") == names(subject_id="' OR ''='") == []
    )
    assert [found(query) for query in ("%", "été 100", "_", "'", "\0")] == [["b"], ["b"], ["c"], ["c"], []]
    for bad in (
        {"sort": "name;--"},
        {"offset": 10_001},
        {"limit": "x"},
        {"config": "x"},
        {"subject_kind": "x"},
    ):
        assert refusal(client.get("experiments", params=bad)) == (400, "invalid_query")


def test_sessions_are_found_again_after_a_conflict(client):
    url = f"{client.url}/agent/v1"
    fields = {"subject_kind": "agent", "subject_id": "agent_1", "session_status": "completed"}
    made = client.create(f"{url}/sessions", name="s", external_session_id="e1", title="t", **fields)
    client.create(f"{url}/sessions", external_session_id="e2", **fields)
    assert refusal(client.post(f"{url}/sessions", json=client.named(name="s", **fields))) == (409, "conflict")
    assert client.items(f"{url}/sessions", subject_id="agent_1", external_session_id="e1") == [made]
    assert made.items() >= (fields | {"title": "t"}).items()
    assert refusal(client.get(f"{url}/harnesses/harness_1")) == (404, "not_found")
