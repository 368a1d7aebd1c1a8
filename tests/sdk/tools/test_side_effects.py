"""The body of a side-effect tool never runs in an eval, however the agent reaches it."""

import pytest

TOOLS = '''
    import probe
    from evalfleet import tool

    @tool(side_effect=True)
    def refund(order_id: str, amount: float = 1.5) -> str:
        """Pay the customer back."""
        probe.log(order_id, "real")
        return "real"

    @tool(side_effect=True)
    async def refund_async(order_id: str) -> str:
        probe.log(order_id, "real")
        return "real"

    def attempt(order_id):
        try:
            return refund(order_id)
        except Exception as error:
            return type(error).__name__
'''
AGENT = """
    import asyncio, multiprocessing, os, subprocess, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    import tools
    from tools import attempt, refund, refund_async

    AT_IMPORT = attempt("at import")
    SHARED_POOL = ThreadPoolExecutor(1)

    def in_thread():
        answers = []
        thread = threading.Thread(target=lambda: answers.append(attempt("thread")))
        thread.start()
        thread.join()
        return answers[0]

    def in_pool(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(attempt, [method])

    def in_subprocess(**options):
        argv = [sys.executable, "-c", "import tools; print(tools.attempt('subprocess'))"]
        folder = os.path.dirname(tools.__file__)
        return subprocess.check_output(argv, cwd=folder, text=True, **options).strip()

    ROUTES = {
        "direct": lambda: refund("direct"),
        "swallowed": lambda: attempt("swallowed"),
        "thread": in_thread,
        "pool": lambda: SHARED_POOL.submit(refund, "pool").result(),
        "async": lambda: asyncio.run(refund_async("async")),
        "to_thread": lambda: asyncio.run(asyncio.to_thread(refund, "to_thread")),
        "fork": lambda: in_pool("fork"),
        "spawn": lambda: in_pool("spawn"),
        "subprocess": in_subprocess,
        "subprocess with its own env": lambda: in_subprocess(env={"PATH": os.defpath}),
        "import": lambda: AT_IMPORT,
    }

    def agent(route):
        return ROUTES[route]()
"""
EVALS = """
    from agent import ROUTES, agent
    from evalfleet import Eval

    cases = [{"id": route, "input": route} for route in ROUTES]
    stubs = {"refund": lambda order_id, amount=1.5: "stub", "refund_async": "stub"}
    stubbed = Eval("stubbed", data=cases, task=agent, scores=[], stubs=stubs, timeout_s=60)
    bare = Eval("bare", data=cases, task=agent, scores=[], timeout_s=60)
"""
IN_THE_TRIAL = ["direct", "swallowed", "thread", "pool", "async", "to_thread"]
ELSEWHERE = ["fork", "spawn", "subprocess", "subprocess with its own env", "import"]


@pytest.fixture(autouse=True)
def _files(project):
    project.write("tools.py", TOOLS)
    project.write("agent.py", AGENT)
    project.write("evals.py", EVALS)


def test_a_stub_stands_in(project):
    project.run("run", "evals.py:stubbed", code=None)
    results = project.results()

    assert project.calls("real") == []
    for route in (*IN_THE_TRIAL, "fork"):
        result = results[route]
        assert (result["outcome"], result["output"]) == ("ok", "stub"), route
        [call] = result["tool_calls"]
        assert (call["args"]["order_id"], call["result"], call["stubbed"]) == (route, "stub", True)
    for route in ELSEWHERE:
        assert results[route]["output"] in ("stub", "SideEffectBlocked"), results[route]


def test_without_a_stub_the_trial_is_blocked(project):
    report = project.run("run", "evals.py:bare", code=1)
    results = project.results()

    assert project.calls("real") == []
    assert "stubs" in report.output
    for route in IN_THE_TRIAL:
        assert results[route]["outcome"] == "blocked", route
        assert "refund" in results[route]["error"]
    for route in ELSEWHERE:
        outcome = "ok" if route == "import" else "blocked"
        assert (results[route]["outcome"], results[route]["output"]) == (outcome, "SideEffectBlocked"), route


def test_outside_an_eval_a_tool_is_an_ordinary_function(project):
    project.write(
        "production.py",
        """
        import asyncio, inspect, json
        from evalfleet import Eval
        from tools import refund, refund_async

        Eval("only declared", data=[{"input": 1}], task=refund, scores=[], stubs={"refund": "stub"})
        print(json.dumps({
            "answers": [refund("sync"), asyncio.run(refund_async("async"))],
            "schema": [refund.__name__, str(inspect.signature(refund)), refund.__doc__],
            "coroutines": [inspect.iscoroutinefunction(f) for f in (refund, refund_async)],
        }))
        """,
    )
    assert project.python("production.py").json == {
        "answers": ["real", "real"],
        "schema": ["refund", "(order_id: str, amount: float = 1.5) -> str", "Pay the customer back."],
        "coroutines": [False, True],
    }
    assert project.calls("real") == ["sync", "async"]
