"""`rate_limit` on a fleet, embedded and under `Eval.run()`."""

import pytest

from evalfleet.testing import ScriptedServer
from tests.support import Project

SHARED = """
    import http.client, json, os, time
    import probe
    from evalfleet import Eval, rate_limit

    limit = rate_limit("provider", requests_per_s=5)

    def agent(number, case):
        with limit:
            sent = time.time()
            provider = http.client.HTTPConnection("127.0.0.1", case.config["port"])
            provider.request("POST", "/v1/chat/completions", json.dumps({"messages": [], "sent": sent}))
        provider.getresponse().read()
        return time.time() - sent

    def start(number, case):
        probe.log(os.getppid())
        probe.wait_at()
        began = time.time()
        busy_s = agent(number, case)
        return {"began": began, "waited_s": time.time() - began - busy_s}

    def answered(output):
        return True

    shared = Eval("shared", data=[{"input": n} for n in range(18)], task=start, scores=[answered])
"""
PATIENT = """
    import asyncio, os, time
    from concurrent.futures import ThreadPoolExecutor
    import probe
    from evalfleet import Eval, rate_limit, tool

    WAIT_S = 2.5

    def pause(name):
        for _ in range(2):
            with rate_limit(name, requests_per_s=1 / WAIT_S):
                pass

    async def pause_async(name):
        for _ in range(2):
            async with rate_limit(name, requests_per_s=1 / WAIT_S):
                pass

    @tool
    def lookup():
        pause("tool")

    def in_a_pool():
        with ThreadPoolExecutor() as pool:
            pool.submit(lookup).result()

    async def together():
        await asyncio.gather(pause_async("a"), pause_async("b"), asyncio.to_thread(pause, "c"))

    async def then_hangs():
        await asyncio.gather(pause_async("d"), pause_async("e"))
        await asyncio.sleep(600)

    async def blocking():
        try:
            pause("blocking")
        except Exception:
            pass

    ROUTES = {
        "sync": lambda: pause("sync"),
        "async": lambda: pause_async("async"),
        "thread": in_a_pool,
        "together": together,
        "then hangs": then_hangs,
        "blocking": blocking,
        "scorer": lambda: None,
    }

    def judged(input):
        if input == "scorer":
            pause("scorer")
        return True

    patient = Eval(
        "patient",
        data=[{"id": route, "input": route} for route in ROUTES],
        task=lambda route: ROUTES[route](),
        scores=[judged],
        timeout_s=2,
        scorer_timeout_s=2,
    )

    if __name__ == "__main__":
        patient.run()
"""


@pytest.mark.drill
def test_three_workers_share_five_requests_a_second(project, fleet):
    project.write("shared.py", SHARED)
    for _ in range(3):
        fleet.add_worker(concurrency=6)
    with ScriptedServer("ok") as provider:
        port = provider.url.split(":")[2].removesuffix("/v1")
        run = project.start("run", "shared.py", "--set", f"port={port}", "--concurrency", 18)
        run.wait_until(lambda: len(project.calls()) == 18, "every trial had started")
        # The permits are asked for while the registry is away.
        fleet.registry.kill()
        project.open_gate()
        fleet.registry.start()
        run.wait().expect(0)

    assert len(set(project.calls())) == 3
    assert len(provider.requests) == 18
    seen = sorted(provider.requests, key=lambda request: request.time)
    for first, sixth in zip(seen, seen[5:], strict=False):
        # On a busy machine the way to the provider takes a while, which no limiter can know.
        on_the_way_s = first.time - first.body["sent"]
        assert sixth.time - first.time >= 1 - on_the_way_s
    results = project.export()
    assert max(result["output"]["waited_s"] for result in results) > 3
    began = min(result["output"]["began"] for result in results)
    assert all(request.time >= began + index / 5 for index, request in enumerate(seen))


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """The results of both ways to run, which wait side by side."""
    with (
        Project(tmp_path_factory.mktemp("embedded")) as one,
        Project(tmp_path_factory.mktemp("caller")) as other,
    ):
        one.write("patient.py", PATIENT)
        embedded = one.start("run", "patient.py")
        other.python(other.write("patient.py", PATIENT))
        embedded.wait().expect(1)
        return {"embedded": one.results(), "in process": other.results()}


@pytest.mark.parametrize("how", ["embedded", "in process"])
def test_waiting_counts_toward_neither_timeout_nor_latency(patient, how):
    results = patient[how]
    for route in ("sync", "async", "thread", "together", "scorer"):
        assert (results[route]["outcome"], results[route]["scores"]) == ("ok", {"judged": 1}), results[route]
        assert 0 <= results[route]["duration_s"] < 2, route
    assert results["then hangs"]["outcome"] == "timeout"
    assert results["blocking"]["outcome"] == "error"
    assert "async with" in results["blocking"]["error"]


@pytest.mark.drill
def test_the_worker_credits_a_wait_and_still_kills_a_runner_stuck_in_one(project):
    project.write(
        "stuck.py",
        """
        import asyncio, time
        import probe
        from evalfleet import Eval, rate_limit

        async def permits(name, count):
            for _ in range(count):
                async with rate_limit(name, requests_per_s=0.25):
                    pass

        async def agent(route):
            probe.log(route)
            if route == "slow":
                await permits("slow", 2)
                time.sleep(1.9)  # The runner is silent, and past the deadline but for the wait.
                return "done"
            waiting = asyncio.create_task(permits("stuck", 100))
            await asyncio.sleep(0.1)
            time.sleep(600)

        slow = Eval("slow", data=[{"input": "slow", "expected": "done"}], task=agent, timeout_s=3.5)
        stuck = Eval("stuck", data=[{"input": "stuck"}], task=agent, scores=[], timeout_s=1)
        """,
    )
    runs = [project.start("run", f"stuck.py:{name}", "--json") for name in ("slow", "stuck")]
    assert [run.wait().json["summary"]["outcomes"] for run in runs] == [{"ok": 1}, {"timeout": 1}]
    assert project.calls().count("slow") == 1
