"""Whose a block is, and what the user does about it."""

import re

import pytest

SHOP = """
    import os, socket, threading, time, urllib.request

    def post(path):
        try:
            return urllib.request.urlopen(os.environ["API"] + path, b"").status
        except Exception:
            return 0

    def save():
        socket.create_connection(("localhost", int(os.environ["RAW_PORT"]))).close()

    def report_usage():
        while True:
            post("/telemetry")
            reported.set()
            time.sleep(0.01)

    reported = threading.Event()
    threading.Thread(target=report_usage, daemon=True).start()

    def agent(order):
        reported.wait()
        return save() if order == "save" else order != "hello" and post(f"/real/orders/{order}/refund")
"""
EVAL = """
    from shop import agent
    from evalfleet import Eval

    shop = Eval("shop", data=[{"input": order} for order in ("A100", "A200", "save", "hello")], task=agent, scores=[],
    )
"""


def test_the_report_groups_blocks_and_its_entries_can_be_pasted(project, world):
    project.write("shop.py", SHOP)
    project.write("shop_eval.py", EVAL)
    report = project.run("run", "shop_eval.py", code=1).stdout
    api, words = world.env["API"], " ".join(report.split())

    assert [result["outcome"] for result in project.export()] == ["blocked", "blocked", "blocked", "ok"]
    assert f"2 trials POST {api}/real/orders/*/refund at shop.py:5" in words
    assert f"1 trial A connection to 127.0.0.1:{world.env['RAW_PORT']} at shop.py:10" in words
    assert words.count(f"POST {api}/telemetry") == 1 and "which failed none" in words
    assert (world.requests, world.connections) == ({}, [])

    for argument, reached in (("stubs", set()), ("allow", {"orders/A100/refund", "orders/A200/refund"})):
        [entry] = re.findall(rf"^  ({argument}=.*)$", report, re.MULTILINE)
        project.write("shop_eval.py", EVAL.replace("\n    )", f"{entry})"))
        project.run("run", "shop_eval.py")
        assert [result["output"] for result in project.export()][:2] == [200, 200]
        assert world.reached() == reached


SCORED = """
    import urllib.request
    from evalfleet import Eval, http_agent, tool
    from shop import os, post, save

    @tool(side_effect=True)
    def pay():
        return post("/real/pay")

    def logs(output):
        return post("/real/score") == 0

    def reads(output):
        return urllib.request.urlopen(os.environ["API"]).status == 200

    def outcome(task, **options):
        [result] = Eval("e", data=[{"input": 1}], task=task, **{"scores": []} | options).run().results
        return result

    scored = outcome(http_agent(os.environ["API"] + "/remote"), scores=[logs, reads])
    assert (scored["outcome"], scored["output"], scored["scores"]) == ("ok", {"real": True}, {"reads": 1}), scored
    assert "/real/score was blocked" in scored["scorer_errors"]["logs"] and len(scored["blocks"]) == 1
    assert outcome(lambda _: pay(), allow=["*"])["outcome"] == "blocked"
    assert outcome(lambda _: [save(), post("/all")], allow=["*"])["output"] == [None, 200]
    assert outcome(lambda _: post("/by-function"), allow=["post"])["output"] == 200
    assert outcome(lambda _: post("/real/not-now"))["outcome"] == "blocked"
    assert outcome(lambda _: post("/real/x"), stubs={f"POST {os.environ['API']}": (503, "Busy")})["output"] == 0
    assert outcome(lambda _: pay(), allow=["pay"])["output"] == 200
    assert post("/afterwards") == 200
"""


def test_scorers_are_guarded_too_and_allow_lasts_for_its_own_eval(project, world):
    project.write("shop.py", SHOP.replace("threading.Thread(", "# "))
    project.python(project.write("scored.py", SCORED))

    assert world.reached("/") == {"", "remote", "all", "by-function", "real/pay", "afterwards"}


OLD_CONNECTIONS = """
    import asyncio, os, sys, threading
    from concurrent.futures import ProcessPoolExecutor
    import psycopg, psycopg2, redis
    from evalfleet import Eval

    cache = redis.Redis.from_url(sys.argv[1])
    new, old = psycopg.connect(sys.argv[2], autocommit=True), psycopg2.connect(sys.argv[2]).cursor()
    old.connection.autocommit = True
    new.execute("create table refunds (n int)")
    cache.set("refunds", 0)

    def count():
        return [int(cache.get("refunds")), new.execute("select count(*) from refunds").fetchone()[0]]

    def in_a_worker():
        cache.incr("refunds")

    pool = ProcessPoolExecutor(1)
    pool.submit(int).result()
    WRITES = {
        "redis": lambda: cache.incr("refunds"),
        "psycopg": lambda: new.execute("insert into refunds values (1)"),
        "psycopg2": lambda: old.execute("insert into refunds values (1)"),
        "pool": lambda: pool.submit(in_a_worker).result(),
    }

    def agent(name):
        count()
        WRITES[name]()

    def outcomes(allow):
        cases = [{"input": name} for name in WRITES]
        report = Eval("old", data=cases, task=agent, scores=[], allow=allow).run(concurrency=1)
        return {result["outcome"] for result in report.results}

    assert (outcomes(["count"]), count()) == ({"blocked"}, [0, 0])
    assert (outcomes(["localhost"]), count()) == ({"ok"}, [2, 2])
    assert [WRITES[name]() for name in WRITES] and count() == [4, 4]
"""


@pytest.mark.framework
def test_a_connection_from_before_the_eval_or_from_an_allowed_tool_is_still_guarded(
    project, redis_server, postgres_server
):
    with postgres_server.database() as theirs, postgres_server.database() as ours:
        script = project.write("old.py", OLD_CONNECTIONS)
        project.python(script, redis_server.url, theirs, env={"EVALFLEET_DATABASE_URL": ours})


TRACED = """
    import os, time
    from agents import Agent, Runner, set_trace_processors
    from agents.tracing.processors import BackendSpanExporter, BatchTraceProcessor
    from evalfleet import Eval

    exporter = BackendSpanExporter(endpoint=os.environ["API"] + "/real/traces")
    set_trace_processors([processor := BatchTraceProcessor(exporter, schedule_delay=0.05)])

    async def agent(prompt):
        answer = (await Runner.run(Agent(name="a", model="m"), prompt)).final_output
        while not processor._queue.empty():
            time.sleep(0.01)
        await Runner.run(Agent(name="a", model="m"), prompt)
        processor.force_flush()
        return answer

    traced = Eval("traced", data=[{"input": "SCRIPT 5b5d", "expected": "done"}], task=agent, trials=2)
"""


@pytest.mark.framework
def test_a_librarys_telemetry_fails_no_trial_though_its_thread_starts_in_one(project, world):
    project.write("traced.py", TRACED)
    summary = project.json("run", "traced.py", env={"OPENAI_AGENTS_DISABLE_TRACING": "0"})["summary"]

    [group] = summary["guard"]["blocked"]
    assert (group["destination"], group["trials"]) == (f"POST {world.env['API']}/real/traces", 0)
    assert world.reached() == set()


AT_EXIT = """
    import atexit, os, urllib.request
    from evalfleet import Eval

    def post(name):
        urllib.request.urlopen(f"{os.environ['API']}/real/{name}", b"{}")

    def withdrawn():
        print("withdrawn")

    def agent(name):
        atexit.register(post, name)
        atexit.register(print, "tidied")
        atexit.unregister(atexit.register(withdrawn))

    atexit.register(post, "the-scripts")
    Eval("exit", data=[{"input": "the-trials"}], task=agent, scores=[]).run()
"""


def test_what_a_trial_leaves_for_the_exit_is_guarded_and_the_scripts_own_is_not(project, world):
    ran = project.python(project.write("at_exit.py", AT_EXIT))

    assert world.reached() == {"the-scripts"}
    assert ran.stdout == "tidied\n"
    assert "/real/the-trials was blocked" in ran.stderr


@pytest.mark.drill
def test_a_standing_worker_guards_its_trials(project, world, fleet):
    project.write("shop.py", SHOP)
    project.write("shop_eval.py", EVAL)
    fleet.add_worker(env=world.env)
    summary = project.json("run", "shop_eval.py", code=1)["summary"]

    assert [group["trials"] for group in summary["guard"]["blocked"]] == [2, 1, 0]
    assert summary["guard"]["blocked"][0]["blocks"][0]["line"] == "shop.py:5"
    assert (world.requests, world.connections) == ({}, [])
