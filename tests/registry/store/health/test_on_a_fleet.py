"""Workers that are sick, cannot import the eval or are replaced, as real processes."""

import signal
from contextlib import closing

import pytest

from evalfleet_core.client.registry import Registry
from tests.support import wait_until

pytestmark = pytest.mark.drill

EVALS = """
    import asyncio, itertools, os
    import probe
    from evalfleet import Eval, record_usage

    if os.path.exists(os.environ.get("BROKEN", "")):
        raise ConnectionError("the package index is away")

    async def keyed(n):
        os.environ["PROVIDER_KEY"]
        await asyncio.sleep(0.1)
        if n == 7:
            raise ValueError("a bad case")
        return n

    started = itertools.count()

    def gated(n):
        probe.log(n)
        if next(started) >= 4:
            probe.wait_at()
        return n

    def paying(n):
        record_usage("m", input_tokens=10, output_tokens=1, cost_usd=1.0)
        probe.log(n)
        probe.wait_at()
        return n

    def cases(count):
        return [dict(id=n, input=n, expected=n) for n in range(count)]

    secret = Eval("secret", data=cases(60), task=keyed)
    imports = Eval("imports", data=cases(12), task=gated)
    costly = Eval("costly", data=cases(6), task=paying)
"""


@pytest.fixture
def lease_s():
    return 3


@pytest.fixture
def registry(project, fleet):
    project.write("evals.py", EVALS)
    with closing(Registry(fleet.registry.url, fleet.api_key)) as registry:
        yield registry


def id_of(worker):
    return wait_until(lambda: worker.stderr.partition(" is ready")[0].rpartition("Worker ")[2], "its id")


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_a_worker_without_a_key_costs_nothing_and_is_named(project, fleet, registry):
    well, sick = fleet.add_worker(env={"PROVIDER_KEY": "k"}), fleet.add_worker(concurrency=8)
    well_id, sick_id = id_of(well), id_of(sick)

    run = project.run("run", "evals.py:secret", code=1)

    results = project.export()
    assert [(row["case_id"], row["error"]) for row in results if row["error"]] == [
        ("7", "ValueError: a bad case")
    ]
    assert {(row["attempts"], row["worker_id"]) for row in results} == {(1, well_id)}
    root = next(one for one in project.read_json("trace", "latest", 0)["spans"] if one["name"] == "eval.case")
    assert root["attributes"]["evalfleet.worker.id"] == well_id
    [excluded] = project.read_json("show", "latest")["excluded_workers"]
    assert (excluded["worker_id"], excluded["kind"]) == (sick_id, "sick")
    for said in (run.stdout, run.stderr):
        assert f"Worker {sick_id} is kept from this experiment's trials." in said
    assert "KeyError: 'PROVIDER_KEY'" in run.stdout and "KeyError: 'PROVIDER_KEY'" in sick.stderr


def test_a_run_waits_for_a_worker_that_can_import_it_and_forgets_trouble_that_has_passed(
    project, fleet, registry, tmp_path
):
    (flag := tmp_path / "broken").touch()
    well, broken = fleet.add_worker("--grace-s", 0, concurrency=2), fleet.add_worker(env={"BROKEN": flag})
    broken_id = id_of(broken)
    run = project.start("run", "evals.py:imports", "--json")
    run.wait_until(lambda: len(project.calls()) == 6 and "index is away" in broken.stderr, "both have tried")

    well.signal(signal.SIGTERM)

    def stalled():
        [status] = registry.status()["experiments"]
        said = project.read("status").stdout
        return (status["stall"] or {}).get("kind") == "no_able_worker" and "is kept from" in said and said

    status = run.wait_until(stalled, "no worker can run it")
    assert f"Worker {broken_id} is kept from" in status and "the package index is away" in status
    flag.unlink()
    project.open_gate()
    ended = run.wait().expect(0)
    assert (ended.json["summary"]["outcomes"], ended.json["excluded_workers"]) == ({"ok": 12}, [])
    assert "the package index is away" in ended.stderr


def test_what_trials_had_spent_when_they_were_handed_back_counts_toward_the_cap(project, fleet, registry):
    worker = fleet.add_worker("--grace-s", 1)
    run = project.start("run", "evals.py:costly", "--max-cost", 3, "--json")
    run.wait_until(lambda: len(project.calls()) == 4, "four trials have paid")

    worker.signal(signal.SIGTERM)

    paused = run.wait().expect(3).json
    assert "--max-cost 3" in paused["paused"]
    assert paused["summary"]["superseded_usage"]["cost_usd"] == 4
    assert len(project.calls()) == 4
