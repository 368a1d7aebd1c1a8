"""A run goes on through whatever befalls the links between its processes, and says what it waits for meanwhile."""

import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from evalfleet_core.client.registry import Registry
from tests.support import Fleet, Link, Project

pytestmark = pytest.mark.drill

SLOTS = 4
WINDOW = SLOTS + 128
EVAL = """
    import asyncio, os
    import probe
    from evalfleet import Eval

    async def agent(case):
        probe.log(case)
        await asyncio.sleep(0.3)
        return "y" * 1_200_000 if case == "large" else case

    def shaky(output):
        return 1 / (output != 0)

    cases = ["large", *range(1, 12)] if os.environ.get("SHORT") else range(5000)
    echo = Eval("echo", data=[{"input": case} for case in cases], task=agent, scores=[shaky])
"""


@pytest.fixture(scope="module")
def night(tmp_path_factory, postgres_server):
    """A long run under an attached command. Its one worker, and the store, are each reached by a link."""
    folder = tmp_path_factory.mktemp("links")
    with ExitStack() as stack:
        url = stack.enter_context(postgres_server.database())
        postgres_server.step_clock(0, url)
        to_store = stack.enter_context(Link(postgres_server.port))
        fleet = stack.enter_context(Fleet(folder / "fleet", to_store.via(url), lease_s=3))
        to_registry, to_redis = (stack.enter_context(Link(one.port)) for one in (fleet.registry, fleet.redis))
        linked = {
            "EVALFLEET_REGISTRY_URL": to_registry.via(fleet.registry.url),
            "EVALFLEET_BROKER_URL": to_redis.via(fleet.redis.url),
        }
        project = stack.enter_context(Project(folder))
        project.env |= fleet.env
        project.write("echo.py", EVAL)
        worker = fleet.add_worker(concurrency=SLOTS, env=linked)
        run = project.start("run", "echo.py")
        run.wait_until(lambda: len(project.calls()) > 2 * SLOTS, "trials ran")
        registry = Registry(fleet.registry.url, fleet.api_key).using(patience_s=60)
        stack.enter_context(closing(registry))
        yield SimpleNamespace(**locals())


def state(night):
    return night.registry.status()["experiments"][0]


def goes_on(night):
    """Wait for more results than the worker can have been holding, and check that none is lost or repeated."""
    started = len(night.project.calls())
    night.run.wait_until(
        lambda: len(night.project.calls()) > started + 2 * SLOTS, "the run went on", timeout_s=25
    )
    night.run.wait_until(lambda: state(night)["stall"] is None, "nothing was missing")
    assert night.worker.running and state(night)["paused"] is None
    assert set(state(night)["outcomes"]) == {"ok"}


def test_dead_connections_to_the_registry_are_given_up(night):
    night.to_registry.heal()
    goes_on(night)


def test_dead_connections_to_postgresql_are_given_up(night):
    night.to_store.heal()
    registry = night.fleet.registry
    registry.wait_until(lambda: "PostgreSQL did not answer" in registry.stderr, "it gave one up")
    goes_on(night)


def test_a_hole_on_the_way_to_redis_is_named_and_resends_do_not_pile_up(night):
    night.to_redis.hole()
    try:
        night.run.wait_until(lambda: "waiting for Redis" in night.run.stderr, "the command said so")
        shown, queued = night.project.read("status").stdout, len(night.fleet.redis.queued())
        headers = {"Authorization": f"Bearer {night.fleet.api_key}"}
        metrics = night.fleet.registry.request("GET", "/metrics", headers=headers).text
    finally:
        night.to_redis.heal()

    assert "waiting for Redis" in shown and "No worker can reach Redis" in shown and "about" not in shown
    assert "No worker can reach Redis" in night.run.stderr
    assert "evalfleet_experiment_stalled{" in metrics and 'kind="no_broker"' in metrics
    assert queued <= 3 * WINDOW
    goes_on(night)


def test_a_driver_that_is_away_is_named_and_scorer_errors_count(night):
    def undriven():
        now = state(night)
        return now["stall"] and now["stall"]["kind"] == "no_driver" and now

    night.run.freeze()
    try:
        stalled = night.worker.wait_until(undriven, "the registry missed the driver")
        shown = night.project.read("status").stdout
    finally:
        night.run.thaw()

    assert (stalled["time_left_s"], stalled["errors"]) == (None, 1)
    assert "waiting for an orchestrator" in shown
    night.run.wait_until(lambda: state(night)["time_left_s"], "it had a time left again")


@pytest.mark.parametrize(
    "answer", [400, 404, 413, (200, "application/json", b'{"status": "upkeep"}')], ids=str
)
def test_a_proxys_answer_is_an_outage(night, answer):
    refused = []
    night.to_registry.answer = lambda path, size: refused.append(path) or answer
    try:
        night.worker.wait_until(lambda: refused.count("/fleet/v1/sync") >= 2, "an upload was tried again")
    finally:
        night.to_registry.answer = None

    goes_on(night)
    assert "did not take a request" not in night.worker.stderr


def test_leases_expire_after_the_stores_clock_steps_back(night):
    night.postgres_server.step_clock(-3600, night.url)
    goes_on(night)

    def freeze_at_work():
        night.worker.thaw()
        time.sleep(0.1)
        night.worker.freeze()
        time.sleep(0.3)  # For a request that was on its way.
        return {trial["case_id"] for trial in night.registry.status()["slowest"]}

    caught = night.worker.wait_until(freeze_at_work, "it held a lease")
    night.worker.kill()
    night.worker.start()

    def attempts():
        results = night.registry.results(state(night)["experiment_id"])
        return {result["attempts"] for result in results if result["case_id"] in caught}

    night.run.wait_until(lambda: 2 in attempts(), "a dead worker's trial ran again", timeout_s=30)
    assert len(night.registry.status()["workers"]) == 1
    assert night.registry.experiment("latest")["started_at"] > time.time() - 600


def test_a_proxy_that_refuses_code_and_large_bodies_costs_no_result(project, fleet):
    refusals = iter([404, 404])

    def answer(path, size):
        return 413 if size > 1 << 20 else next(refusals, None) if "/experiment?" in path else None

    project.write("echo.py", EVAL)
    with Link(fleet.registry.port) as link:
        link.answer = answer
        fleet.add_worker(concurrency=12, env={"EVALFLEET_REGISTRY_URL": link.via(fleet.registry.url)})
        report = project.json("run", "echo.py", env={"SHORT": 1})

    assert (report["summary"]["outcomes"], len(project.calls())) == ({"ok": 12}, 12)
    assert link.hits[404] == 2 and link.hits[413]
    assert len(project.export()[0]["output"]) > 1_000_000
