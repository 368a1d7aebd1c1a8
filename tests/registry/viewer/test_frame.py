"""The pages of experiments, the fleet and datasets, on both databases."""

import html
import json
import re
from contextlib import ExitStack

import httpx
import pytest

from evalfleet_core.base.ids import new_id
from evalfleet_core.base.settings import Settings
from evalfleet_core.client.datasets import Datasets
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.viewer import datasets
from evalfleet_registry.viewer.home import page as home
from tests.support.browser import viewing
from tests.support.driver import Driver, played

MARKUP = '<img src=x onerror="alert(1)">'


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frame")
    with ExitStack() as stack:
        url = f"sqlite:///{folder / 'store.db'}"
        if request.param == "postgres":
            url = stack.enter_context(request.getfixturevalue("postgres_server").database())
        registry = stack.enter_context(connect(Settings(folder, database_url=url), protocol=True))
        address = stack.enter_context(viewing(url))
        yield registry, stack.enter_context(httpx.Client(base_url=address, trust_env=False, verify=False))


@pytest.fixture
def registry(served):
    return served[0].using(workspace_id=new_id("workspace"))


@pytest.fixture
def get(served, registry):
    """A page in the test's own workspace. A link is followed as it stands."""

    def get(path, code=200, **query):
        params = None if "?" in path else {"workspace": registry.workspace_id} | query
        response = served[1].get(path, params=params)
        assert response.status_code == code, words(response.text)
        return response.headers["location"] if code == 303 else response.text

    return get


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def rows(page):
    return dict(re.findall(r'<tr id="(experiment_\w+)">(.*?)</tr>', page, re.S))


def link(page, label):
    found = re.search(rf'href="([^"]*)">{label}<', page)
    return found and html.unescape(found[1])


def push(registry, inputs, name="questions", **options):
    cases = [
        (alias, json.dumps({"input": given, "expected": 4, "metadata": {}, "tags": ["sums"]}))
        for alias, given in inputs.items()
    ]
    return Datasets(registry).push(name, [{"start": 0, "cases": cases}], **options)["dataset_id"]


def outside(registry, path, **body):
    body = {"name": new_id("name"), "workspace_id": registry.workspace_id} | body
    headers = {"Authorization": registry._link._http.headers["Authorization"]}
    headers["X-Atlan-Workspace-Id"] = registry.workspace_id
    response = httpx.post(
        f"{registry.url}/eval/v1/{path}", json=body, headers=headers, trust_env=False, verify=False
    )
    return response.raise_for_status().json()["id"]


def test_empty_pages_say_what_to_do(get):
    assert "evalfleet run FILE" in get("/")
    assert "evalfleet dataset push FILE" in get("/datasets")
    assert "No experiment is running" in get("/fleet")
    assert "No experiment matches" in get("/", name="absent")


def test_the_list_shows_scores_and_links_each_judged_run_to_its_comparison(registry, get):
    first = played(registry, [1, 1, 0])
    other = played(registry, [1], name="other")
    failed = Driver(registry)
    registry.end(failed.id, {"reason": "Cancelled.", "case_ids": []})
    second = played(registry, [1, 0, None])

    listed = rows(get("/"))

    assert list(listed) == [second.id, failed.id, other.id, first.id]
    low, high = second.show()["summary"]["stats"]["right"]["ci95"]
    assert f"gate failed 3 trials right 0.333 {low:.3f} to {high:.3f} 1 " in words(listed[second.id])
    own = f"workspace={registry.workspace_id}"
    links = {key: link(row, "Compare") for key, row in listed.items()}
    assert links == {key: f"/compare?candidate={key}&{own}" for key in listed} | {failed.id: None}
    comparison = f"/compare?baseline={first.id}&candidate={second.id}&{own}"
    assert get("/compare/picked", 303, pick=[second.id, first.id]) == comparison
    assert "takes two experiments, not 1" in get("/compare/picked", 400, pick=first.id)


def test_filters_narrow_the_list_and_survive_paging(registry, get, monkeypatch):
    monkeypatch.setattr(home, "PAGE_SIZE", 2)
    name = f"50% & {MARKUP}"
    named = [Driver(registry, name=name, config={MARKUP: "\u202e\ud800"}).id for _ in range(3)]
    subject = played(registry, [1], subject_kind="agent", subject_id="helper").id
    dataset_id = push(registry, {"one": "?"})
    on_dataset = outside(registry, "experiments", dataset_id=dataset_id)

    page = get("/", name=name)

    assert [*rows(page), *rows(get(link(page, "Older")))] == named[::-1]
    assert "1 to 2 of 3 experiments" in page
    assert "<img src=x" not in page
    assert name in words(page) and r"\u202e\ud800" in page
    assert list(rows(get("/", subject="helper"))) == list(rows(get("/", status="completed"))) == [subject]
    assert list(rows(get("/", dataset=dataset_id, name="", status=""))) == [on_dataset]
    assert not rows(get("/", name="50%"))
    assert "past the last page" in get("/", page=9)


def test_a_trend_draws_each_completed_run_inside_its_band(registry, get):
    runs = [played(registry, scores) for scores in ([1, 0], [1, 1], [0, 0])]
    played(registry, [1], name="once")
    Driver(registry)

    [chart] = re.findall(r"<figure.*?</figure>", get("/"), re.S)

    assert re.findall(r"/experiments/(\w+)", chart) == [run.id for run in runs]
    curve, band = (
        [float(pair.split(",")[1]) for pair in re.search(f'"{kind}" points="(.*?)"', chart)[1].split()]
        for kind in ("curve", "band")
    )
    assert curve == [50, 0, 100]
    for run, top, bottom in zip(runs, band[:3], band[:2:-1], strict=True):
        ci95 = run.show()["summary"]["stats"]["right"]["ci95"]
        assert [1 - bottom / 100, 1 - top / 100] == pytest.approx(ci95, abs=1e-3)


def test_every_kind_of_experiment_is_listed(registry, get):
    paused, unsealed = Driver(registry), Driver(registry, seal=False)
    registry.pause(paused.id, "Paused.")
    imported = outside(registry, "experiments", experiment_status="completed", summary={"stats": 3})
    uploading = outside(registry, "experiments")
    outside(registry, f"experiments/{uploading}/results", scores={"right": 0.5})

    listed = {key: words(row) for key, row in rows(get("/")).items()}

    assert "paused 0 of 3 trials" in listed[paused.id]
    assert "running" in listed[unsealed.id]
    assert "no verdict 0 trials" in listed[imported]
    assert "running 1 trial right 0.500 so far" in listed[uploading]


def test_the_fleet_shows_workers_queues_and_the_slowest_trials(registry, get):
    driver = Driver(registry, cases=10, name=MARKUP)
    driver.dispatch()
    attempts = [driver.claim(case_id) for case_id in ("c3", "c0", "c1")]
    driver.commit(attempts[2], outcome="error")
    Driver(registry, driver="fleet")

    page = words(get("/fleet"))

    assert f"{MARKUP} {driver.id[11:19]} running 1 of 10 1 2 7 " in page
    assert f"{driver.worker_id} 2 of 100" in page
    assert re.findall(r" (c\d) \S+s ", page) == ["c3", "c0"]
    assert "No workers are running. Start one with evalfleet worker" in page
    assert "waiting for workers" in get("/")


def test_a_dataset_shows_its_revisions_its_uses_and_each_records_history(registry, get, monkeypatch):
    monkeypatch.setattr(datasets, "PAGE_SIZE", 2)
    monkeypatch.setattr(datasets, "_VERSIONS_SHOWN", 1)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 3 + 1?"}]
    inputs = {"a/b?": "What is 2 + 2?", "chat": chat, "gone": {"id": 7, "prompt": "What is 5 - 1?"}}
    dataset_id = push(registry, inputs)
    used = outside(registry, "experiments", dataset_id=dataset_id)
    push(registry, {"a/b?": MARKUP + "\ud800", "chat": chat}, archive_missing=True)

    latest = get(link(get("/datasets"), "questions"))
    assert rf"a/b? {MARKUP}\ud800 4 sums 2 chat What is 3 + 1? 4 sums 1" in words(latest)
    assert f"/experiments/{used}" not in latest and not link(latest, "Next")
    earlier = get(link(latest, "revision 1"))
    assert "What is 2 + 2?" in earlier and f"/experiments/{used}" in earlier
    assert "gone What is 5 - 1? 4" in words(get(link(earlier, "Next")))

    record = get(get(f"/datasets/{dataset_id}", 303, record="a/b?"))
    assert rf"since revision 2 Input changed {MARKUP}\ud800 Expected 4" in words(record)
    assert "in revision 1 Input What is 2 + 2?" in words(get(link(record, "Older")))
    assert "gone archived" in words(get(f"/datasets/{dataset_id}/records/gone"))
    assert "<img src=x" not in latest + record

    outside(registry, f"datasets/{dataset_id}/records", input={"other": "?"})
    assert "lacks the input key" in get(link(get(f"/datasets/{dataset_id}"), "Next"))
    for name in ("second", "third"):
        push(registry, {"one": "?"}, name)
    assert link(get(link(get("/datasets"), "Older")), "questions")


def test_a_bad_address_gets_a_page_that_names_the_cause(registry, get, served):
    path = f"/datasets/{push(registry, {'one': '?'})}"

    assert "no page at this address" in get("/absent", 404)
    assert "There is no dataset" in get(path, 404, workspace="another")
    assert "has no revision 9" in get(path, 404, revision=9)
    assert f"has no record '{MARKUP}'" in words(get(path, 404, record=MARKUP))
    assert "page is not valid" in words(get("/", 400, page="last"))
    assert "status is not valid" in words(get("/", 400, status="done"))
    assert "after is not valid" in words(get(path, 400, after=10**30))
    assert "at most 128 characters" in get("/fleet", 400, workspace="w" * 129)
    assert served[1].get("/", params={"name": "\0"}).status_code in (200, 400)
