"""Datasets in the store: versions, pushes and pins, through both sets of routes."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sqlalchemy import func, select

from evalfleet_core.base.checks import MAX_CASE_BYTES
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.settings import Settings
from evalfleet_core.client.datasets import Datasets
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry import server
from evalfleet_registry.atlan import routes
from evalfleet_registry.atlan.datasets import MAX_SNAPSHOT_RECORDS, snapshot
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments import rows as experiments

WORKSPACE = {"workspace_id": "workspace_default"}


@pytest.fixture
def registry(database_url, tmp_path, monkeypatch):
    """As the usual one, with the protocol's routes too."""

    def create_app(*args, plain=server.create_app, **options):
        app = plain(*args, **options)
        routes.mount(app)
        return app

    monkeypatch.setattr(server, "create_app", create_app)
    with connect(Settings(home=tmp_path, database_url=database_url)) as registry:
        yield registry


@pytest.fixture
def store(registry, database_url):
    database = Database(database_url)
    yield database
    database.close()


@pytest.fixture
def call(registry):
    """A request to the protocol, which must be answered with `status`."""

    def call(method, path, body=None, status=200, workspace=None, **params):
        response = client.request(
            method,
            f"{registry.url}/eval/v1/datasets{path}",
            content=None if body is None else json.dumps(body),
            params=params,
            headers={"X-Atlan-Workspace-Id": workspace or WORKSPACE["workspace_id"]},
        )
        assert response.status_code == status, response.text
        return response.json()

    headers = {
        "Authorization": registry._link._http.headers["Authorization"],
        "Content-Type": "application/json",
    }
    with httpx.Client(headers=headers, verify=False, trust_env=False, timeout=60) as client:
        yield call


def case(value, expected=None, tags=(), **metadata):
    return {"input": value, "expected": expected, "metadata": metadata, "tags": list(tags)}


def batch(by_alias, start=0):
    return {"start": start, "cases": [(alias, json.dumps(body)) for alias, body in by_alias.items()]}


def push(registry, by_alias, name="suite", **options):
    return Datasets(registry).push(name, [batch(by_alias)], **options)


def contents(registry, dataset_id, revision, page_size=1000):
    return {row["alias"]: row["case"] for row in Datasets(registry).records(dataset_id, revision, page_size)}


def new_experiment(**selection):
    plan = {"trials": 1, "verify_timeout_s": 0, "cases_digest": "", "code": None, "selection": selection}
    new = {"experiment_id": new_id("experiment"), "name": "pinning", "config": {}, "plan": plan}
    return new | {"scorers": [], "driver": "caller", "driver_id": "test", "concurrency": None}


def pinned(store, experiment):
    """The cases that workers would be granted, in order."""
    with store.read() as conn:
        key = experiments.get(conn, experiment["experiment_id"]).key
        ids = cases.ids(conn, key, 0, 10**6)
        bodies = cases.bodies(conn, key, ids.values())
    return [json.loads(bodies[ids[position]]) for position in range(len(ids))]


def count(store, table, *conditions):
    with store.read() as conn:
        return conn.scalar(select(func.count()).select_from(table).where(*conditions))


@pytest.mark.parametrize(
    ("database_url", "seed"), [("sqlite", 0), ("postgres", 1)], indirect=["database_url"]
)
def test_every_revision_and_pin_stays_as_it_was(registry, store, call, seed):
    rng, datasets = random.Random(seed), Datasets(registry)
    live, versions = {"a": case(0)}, {"a": 1}
    order = ["a"]
    dataset_id = push(registry, live)["dataset_id"]
    revisions, pins = {1: dict(live)}, []

    for _ in range(30):
        before = dict(live)
        ids = {row["alias"]: row["record_id"] for row in datasets.records(dataset_id, max(revisions))}
        action = rng.choice(["push", "push", "edit", "archive", "pin"]) if live else "push"
        if action == "push":
            file = {alias: case(rng.randrange(3)) for alias in rng.sample("abcdefgh", rng.randint(1, 6))}
            archive = rng.random() < 0.3
            missing = [alias for alias in live if alias not in file]
            pushed = push(registry, file, archive_missing=archive)
            same = sum(live.get(alias) == body for alias, body in file.items())
            added = len(file.keys() - live.keys())
            told = [pushed[key] for key in ("added", "changed", "unchanged", "missing", "archived")]
            assert told == [added, len(file) - added - same, same, len(missing), len(missing) * archive]
            order += [alias for alias in file if alias not in order]
            live = file if archive else live | file
        elif action == "edit":
            alias, value = rng.choice(sorted(live)), rng.randrange(3)
            call("PATCH", f"/{dataset_id}/records/{ids[alias]}", {"input": {"question": value}})
            live[alias] = case(value)
        elif action == "archive":
            alias = rng.choice(sorted(live))
            call("POST", f"/{dataset_id}/records/{ids[alias]}/archive")
            del live[alias]
        else:
            pins.append((datasets.start("suite", new_experiment()), max(revisions)))
        for alias in live:
            versions[alias] = versions.get(alias, 0) + (before.get(alias) != live[alias])
        if live != before:
            revisions[max(revisions) + 1] = {alias: live[alias] for alias in order if alias in live}
        found = datasets.find("suite")
        assert (found["revision"], found["record_count"]) == (max(revisions), len(live))

    for revision, then in revisions.items():
        assert list(contents(registry, dataset_id, revision, page_size=3).items()) == list(then.items())
    assert pins
    for experiment, revision in pins:
        assert pinned(store, experiment) == list(revisions[revision].values())
    for alias, last in versions.items():
        assert [row["version"] for row in datasets.history(dataset_id, alias)] == list(range(last, 0, -1))
    assert [use["revision"] for use in datasets.uses(dataset_id)] == [revision for _, revision in pins][::-1]
    assert count(store, schema.cases, schema.cases.c.body.is_not(None)) == 0, "A pin copied a body."
    assert count(store, schema.staged_records) == 0


def test_a_push_is_unseen_until_it_ends_and_each_request_can_be_repeated(registry, store):
    datasets, push_id = Datasets(registry), new_id("push")
    push(registry, {"a": case(1), "b": case(2)})
    end = {"name": "suite", "case_count": 2, "input_key": None, "archive_missing": False}
    for _ in range(2):
        registry.call("POST", "pushes", {"push_id": push_id, "name": "suite"})
        registry.call("POST", f"pushes/{push_id}/cases", batch({"a": case(10)}))

    with pytest.raises(RegistryError, match="should have 2 cases"):
        registry.call("POST", f"pushes/{push_id}/end", end)
    with pytest.raises(RegistryError, match="is not JSON with input"):
        registry.call("POST", f"pushes/{push_id}/cases", batch({"c": {"input": 1}}, 1))
    new = new_experiment()
    assert pinned(store, datasets.start("suite", new)) == [case(1), case(2)]
    assert datasets.start("suite", new)["progress"]["total"] == 2

    registry.call("POST", f"pushes/{push_id}/cases", batch({"c": case(3)}, 1))
    first, again = (registry.call("POST", f"pushes/{push_id}/end", end) for _ in range(2))
    assert first == again
    assert (first["revision"], first["added"], first["changed"], first["missing_ids"]) == (2, 1, 1, ["b"])

    def whole_file(value):
        return push(registry, dict.fromkeys("abcd", case(value)))

    with ThreadPoolExecutor(4) as threads:
        racing = list(threads.map(whole_file, range(100, 104)))
    for value, pushed in enumerate(racing, 100):
        assert contents(registry, first["dataset_id"], pushed["revision"]) == dict.fromkeys(
            "abcd", case(value)
        )


def test_the_protocol_and_a_case_carry_the_same_values(registry, store, call):
    odd = "nul \0 lone \ud800 é"
    wrapped = [
        (None, None),
        (0, {"value": 0}),
        ([], {"value": []}),
        (odd, {"value": odd}),
        ({}, {}),
        ({"value": 1, "unit": "m"}, {"value": 1, "unit": "m"}),
        ({"value": 1}, {"value": {"value": 1}}),
        ({"value": None}, {"value": {"value": None}}),
    ]
    file = {f"c{n}": case({"prompt": n}, expected, [odd], by=odd) for n, (expected, _) in enumerate(wrapped)}
    dataset_id = push(registry, file, input_key=" prompt ")["dataset_id"]

    listed = call("GET", f"/{dataset_id}/records")["items"]
    assert [row["expected"] for row in listed] == [expected for _, expected in wrapped]
    assert [row["display_name"] for row in listed] == list(file)
    assert (listed[1]["input"], listed[1]["display_input"]) == ({"prompt": {"prompt": 1}}, {"prompt": 1})

    for row in listed:  # A new label makes the case afresh from the protocol's form.
        assert call("PATCH", f"/{dataset_id}/records/{row['id']}", {"label": odd})["version_ordinal"] == 2
    assert pinned(store, Datasets(registry).start(dataset_id, new_experiment())) == list(file.values())
    push(registry, {"c0": case("new")})
    assert call("GET", f"/{dataset_id}/records/{listed[0]['id']}")["label"] == odd
    with pytest.raises(RegistryError, match="a push cannot change it"):
        push(registry, file, input_key="other")


def test_records_through_the_protocol(registry, store, call):
    dataset = call("POST", "", WORKSPACE | {"name": "orders", "description": "Refund cases"}, 201)
    other = call("POST", "", WORKSPACE | {"name": "other"}, 201)
    assert (dataset["input_key"], dataset["version_ordinal"]) == ("question", 1)
    call("POST", "", WORKSPACE | {"name": "orders"}, 409)
    call("POST", "", WORKSPACE | {"name": "dataset_x"}, 422)
    call("POST", "", WORKSPACE | {"name": "x", "input_key": " "}, 422)
    call("PATCH", f"/{other['id']}", {"name": "orders"}, 409)
    call("GET", f"/{dataset['id']}", status=404, workspace="workspace_b")
    assert [row["name"] for row in call("POST", "/search", {"query": "REFUND"})["items"]] == ["orders"]
    records = f"/{dataset['id']}/records"
    items = [
        {"name": "one", "input": {"question": 'Große "100%"', "alt": 1}, "categories": ["Eu"], "label": None},
        {"name": "two", "input": {"question": "b", "alt": 2}, "source_kind": "trace", "source_ref": "t1"},
        {"name": "one", "input": {}},
        {"name": "no input"},
        {"name": "no ref", "input": {}, "source_kind": "session"},
        {"name": "manual", "input": {}, "source_ref": "t1"},
        {"name": "huge", "input": {"question": "x" * MAX_CASE_BYTES}},
    ]
    slots = call("POST", f"{records}/bulk", {"items": [WORKSPACE | item for item in items]}, 207)["items"]
    assert [slot["status_code"] for slot in slots] == [201, 201, 409, 422, 422, 422, 413]
    one, two = (f"{records}/{slot['record']['id']}" for slot in slots[:2])
    call("GET", one.replace(dataset["id"], other["id"]), status=404)

    def names(**query):
        return [row["name"] for row in call("GET", records, **query)["items"]]

    assert names(q='GROSSE "100%') == names(q="%") == names(category="Eu") == names(limit=1) == ["one"]
    assert names(source_kind="trace") == names(source_ref="t1") == names(offset=1) == ["two"]
    assert names(category="eu") == names(q="_") == names(label="x") == []
    assert names(sort="-name") == ["two", "one"]

    assert call("PATCH", one, {"display_name": "First", "name": None})["version_ordinal"] == 1
    assert call("PATCH", one, {"name": "renamed"}, 422)["code"] == "immutable_field"
    call("PATCH", one, {"input": None}, 422)
    edited = call("PATCH", one, {"expected": {"value": None}, "categories": None})
    assert (edited["version_ordinal"], edited["categories"], edited["display_name"]) == (2, None, "First")
    assert call("GET", f"{one}/versions/1")["categories"] == ["Eu"]
    call("GET", f"{one}/versions/3", status=404)

    before = Datasets(registry).start("orders", new_experiment())
    assert call("PATCH", f"/{dataset['id']}", {"input_key": "alt"})["version_ordinal"] == 2
    after = Datasets(registry).start("orders", new_experiment())
    assert [[body["input"] for body in pinned(store, run)] for run in (before, after)] == [
        ['Große "100%"', "b"],
        [1, 2],
    ]
    history = call("GET", f"{one}/versions")["items"]
    assert [(row["version_ordinal"], row["is_latest"]) for row in history] == [(2, True), (1, False)]
    assert [row["input_key"] for row in call("GET", f"/{dataset['id']}/versions")["items"]] == [
        "alt",
        "question",
    ]
    assert call("GET", f"/{dataset['id']}/versions/1")["is_latest"] is False

    with pytest.raises(InputError, match="No case has the tag 'Eu'"):
        Datasets(registry).start("orders", new_experiment(tags=["Eu"]))
    call("PATCH", two, {"input": {"question": "b"}})
    with pytest.raises(InputError, match="has no 'alt', which is the dataset's input key"):
        Datasets(registry).start("orders", new_experiment())
    assert call("POST", f"{two}/archive")["artifact_status"] == "archived"
    call("PATCH", two, {"label": "late"}, 409)
    assert names() == ["one"]

    call("POST", f"/{dataset['id']}/archive")
    assert call("GET", one)["artifact_status"] == "archived"
    assert [row["name"] for row in call("GET", "")["items"]] == ["other"]
    call("POST", records, WORKSPACE | {"name": "late", "input": {}}, 409)
    for reference, cause in [("orders", "is archived"), ("other", "has no records"), ("Other", "no dataset")]:
        with pytest.raises(InputError, match=cause):
            Datasets(registry).start(reference, new_experiment())
    with store.read() as conn:
        then = snapshot(conn, WORKSPACE["workspace_id"], dataset["id"], before["plan"]["dataset"]["revision"])
    assert (then["version_ordinal"], then["input_key"], then["row_count"]) == (1, "question", 2)
    assert [(row["version_ordinal"], row["display_input"]) for row in then["records"]] == [
        (2, 'Große "100%"'),
        (1, "b"),
    ]


@pytest.mark.parametrize(
    ("database_url", "last_row"),
    # On PostgreSQL the smaller file is still large enough for a push to refresh the statistics.
    [("sqlite", MAX_SNAPSHOT_RECORDS), ("postgres", 1000)],
    indirect=["database_url"],
)
def test_our_routes_go_past_the_protocols_last_row(registry, store, call, last_row, monkeypatch):
    monkeypatch.setattr("evalfleet_registry.atlan.datasets.MAX_SNAPSHOT_RECORDS", last_row)
    file = {f"c{n}": case(n) for n in range(last_row + 100)}
    dataset_id = push(registry, file)["dataset_id"]
    assert push(registry, file | {"c7": case("edited")})["changed"] == 1

    assert list(contents(registry, dataset_id, 1).items()) == list(file.items())
    whole = Datasets(registry).start("suite", new_experiment())
    assert [body["input"] for body in pinned(store, whole)] == [*range(7), "edited", *range(8, len(file))]
    assert call("GET", f"/{dataset_id}/records", limit=1)["page"]["total"] == len(file)
    with store.read() as conn:
        large = snapshot(conn, WORKSPACE["workspace_id"], dataset_id, 1)
    assert (large["row_count"], "records" in large) == (len(file), False)
