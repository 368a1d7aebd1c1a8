"""Stubs that name a function by its import path, and stubs that keep state."""

import pytest

API = """
    import functools
    import probe

    def real(what):
        probe.log(what, "real")
        return "real"

    def logged(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs)
        return wrapper

    def refund(order_id, amount=1.5):
        return real(order_id)

    def status(order_id):
        return real(order_id)

    @logged
    def decorated(order_id):
        return real(order_id)

    @logged
    async def decorated_async(order_id):
        return real(order_id)

    async def refund_async(order_id):
        return real(order_id)

    def stream(order_id):
        yield real(order_id)

    class Resource:
        @classmethod
        def create(cls, order_id):
            return real(order_id) if cls is Refund else "harmless"

    class Refund(Resource): ...
    class Note(Resource): ...

    class Client(Resource):
        def pay(self, order_id):
            super().create(order_id)
            return real(order_id)

        @staticmethod
        def void(order_id):
            return real(order_id)
"""
AGENT = """
    import asyncio, functools, multiprocessing, os, subprocess, sys
    from concurrent.futures import ThreadPoolExecutor
    from billing import api
    from billing.api import refund
    from evalfleet import tool

    TABLE = {"refund": functools.partial(refund), "pay": api.Client().pay}

    def attempt(order_id):
        try:
            return refund(order_id)
        except Exception as error:
            return type(error).__name__

    def imported_later():
        from billing.api import refund
        return refund("A1")

    def in_pool(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(attempt, [method])

    def in_subprocess(**options):
        argv = [sys.executable, "-c", "from billing.api import refund; refund('subprocess')"]
        done = subprocess.run(argv, cwd=os.path.dirname(__file__), text=True, capture_output=True, **options)
        return "SideEffectBlocked" if "SideEffectBlocked" in done.stderr else done.stderr

    ROUTES = {
        "by name": lambda: refund("A1"),
        "by module": lambda: api.refund(order_id="A1"),
        "imported later": imported_later,
        "table": lambda: TABLE["refund"]("A1"),
        "thread": lambda: ThreadPoolExecutor().submit(refund, "A1").result(),
        "marked later": lambda: tool(side_effect=True)(refund)("A1"),
        "method": lambda: TABLE["pay"]("A1"),
        "class method": lambda: api.Refund.create("A1"),
        "static method": lambda: api.Client().void("A1"),
        "decorated": lambda: api.decorated("A1"),
        "decorated async": lambda: api.decorated_async("A1"),
        "async": lambda: api.refund_async("A1"),
        "generator": lambda: next(api.stream("A1")),
        "sibling": lambda: api.Note.create("A1"),
        "state": lambda: [api.status("A1"), refund("A1"), api.status("A1")],
        "fork": lambda: in_pool("fork"),
        "spawn": lambda: in_pool("spawn"),
        "subprocess": lambda: in_subprocess(env={"PATH": os.defpath}),
    }
"""
EVAL = """
    from agent import ROUTES
    from evalfleet import Eval

    def fake_refund(order_id, amount, case):
        case.state[order_id] = amount
        return "stub"

    fixed = "Client.pay Refund.create Client.void decorated decorated_async refund_async".split()
    stubs = {f"billing.api.{name}": "stub" for name in fixed} | {
        "billing.api.refund": fake_refund,
        "billing.api.status": lambda order_id, case: case.state.get(order_id),
        "billing.api.stream": ["stub"],
    }
    cases = [{"id": route, "input": route} for route in ROUTES]
    paths = Eval("paths", data=cases, task=lambda route: ROUTES[route](), scores=[], stubs=stubs, timeout_s=100)
"""
ODD = {
    "sibling": "harmless",
    "state": [None, "stub", 1.5],
    "fork": "stub",
    "spawn": "SideEffectBlocked",
    "subprocess": "SideEffectBlocked",
}


@pytest.fixture(autouse=True)
def _files(project):
    project.write("billing/__init__.py", "")
    project.write("billing/api.py", API)
    project.write("agent.py", AGENT)
    project.write("paths.py", EVAL)


def test_a_stub_reaches_every_reference_to_its_function(project):
    project.run("run", "paths.py", code=1)
    results = project.results()

    assert project.calls("real") == []
    assert {route: result["output"] for route, result in results.items()} == dict.fromkeys(
        results, "stub"
    ) | ODD
    for route in results.keys() - ODD.keys():
        [call] = results[route]["tool_calls"]
        assert (call["args"], call["stubbed"]) == ({"order_id": "A1"}, True), route
    # A function cannot follow its stub's key into a spawned process.
    assert {route for route, result in results.items() if result["outcome"] != "ok"} == {
        "spawn",
        "subprocess",
    }
    assert [call["name"] for call in results["state"]["tool_calls"]] == ["status", "refund", "status"]


def test_a_script_stubs_its_own_functions_too_and_afterwards_only_threads_left_behind_are_stubbed(project):
    project.write(
        "script.py",
        """
        import inspect, json, os, threading
        from billing.api import refund, status
        from evalfleet import Eval
        from paths import stubs

        before, ended, late, threads = dict(os.environ), threading.Event(), [], []

        def own(order_id):
            return "real"

        def agent(order_id):
            threads.append(threading.Thread(target=lambda: ended.wait() and late.append(refund("late"))))
            threads[-1].start()
            return [status(order_id), refund(order_id), status(order_id), own(order_id)]

        if __name__ == "__main__":
            cases, stubs = [{"input": "A1", "expected": [None, "stub", 1.5, "stub"]}], stubs | {"script.own": "stub"}
            stubbed = Eval("stubbed", data=cases, task=agent, stubs=stubs, trials=3).run(concurrency=1)
            bare = Eval("bare", data=[{"input": "bare", "expected": "real"}], task=refund).run()
            after = refund("after")
            ended.set()
            for thread in threads:
                thread.join()
            same = all(os.environ.get(name) == before.get(name) for name in ("PYTHONPATH", "EVALFLEET_GUARD"))
            print(json.dumps([stubbed.passed, late, bare.passed, after, str(inspect.signature(refund)), same]))
        """,
    )
    assert project.python("script.py").json == [
        True,
        ["stub"] * 3,
        True,
        "real",
        "(order_id, amount=1.5)",
        True,
    ]
    assert project.calls("real") == ["bare", "after"]


def test_a_path_that_does_not_resolve_is_refused_at_the_start(project):
    project.write("paths.py", EVAL.replace("api.refund", "api.refnud"))
    assert "the nearest name is 'refund'" in " ".join(project.run("run", "paths.py", code=2).output.split())
