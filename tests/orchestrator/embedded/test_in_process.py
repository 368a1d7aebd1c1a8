"""`Eval.run()` and `Eval.arun()`. Each test is a script, because the side-effect guard is process-wide."""

import pytest


def script(project, source):
    project.write("script.py", source)
    return project.python("script.py").json


def test_run_executes_closures_here_and_reports(project):
    seen = script(
        project,
        """
        import json, os, threading, time
        from evalfleet import Case, Eval, tool

        real = []

        @tool(side_effect=True)
        def refund(order_id):
            real.append(order_id)

        def main():
            pids, running, peak = set(), [], [0]

            def agent(number):
                pids.add(os.getpid())
                running.append(number)
                peak[0] = max(peak[0], len(running))
                time.sleep(0.05)
                running.remove(number)
                return refund(number)

            def evaluate(expected):
                cases = lambda: (Case(id=f"c{n}", input=n, expected=expected(n)) for n in range(6))
                stubs = {"refund": lambda order_id: order_id}
                return Eval("closure", data=cases, task=agent, stubs=stubs).run(concurrency=2)

            right, half_right = evaluate(lambda n: n), evaluate(lambda n: n % 3)
            during = list(real)
            refund("after the run")
            print(json.dumps({
                "id": half_right.experiment_id,
                "summary": half_right.summary,
                "results": list(half_right.results),
                "passed": [right.passed, half_right.passed],
                "here": pids == {os.getpid()},
                "peak": peak[0],
                "real": [during, real],
            }))

        main()
        """,
    )
    assert seen["passed"] == [True, False]
    assert seen["here"]
    assert seen["peak"] <= 2
    assert seen["real"] == [[], ["after the run"]]
    assert seen["summary"]["stats"]["exact_match"]["value"] == pytest.approx(0.5)
    assert project.read_json("show", seen["id"])["summary"] == seen["summary"]
    assert project.export(seen["id"]) == seen["results"]


def test_a_cancelled_arun_commits_no_interrupted_trial_and_resumes_only_unchanged(project):
    project.write(
        "counting.py",
        """
        import asyncio
        import probe
        from evalfleet import Eval

        waiting, unwound = [], []

        def right(output, expected):
            return output == expected

        def counting(size=6, model="small", scorer=right, hang_from=99):
            async def agent(number):
                probe.log(number)
                if number >= hang_from:
                    waiting.append(number)
                    try:
                        await asyncio.sleep(3600)
                    finally:
                        unwound.append(number)
                return number

            cases = [{"id": f"c{n}", "input": n, "expected": n} for n in range(size)]
            scores = [{"name": "right", "scorer": scorer}]
            return Eval("counting", data=cases, task=agent, scores=scores, config={"model": model})
        """,
    )
    cancelled = script(
        project,
        """
        import asyncio, json
        from counting import counting, unwound, waiting

        async def main():
            run = asyncio.create_task(counting(hang_from=3).arun(concurrency=2))
            while len(waiting) < 2 and not run.done():
                await asyncio.sleep(0.02)
            run.cancel()
            await asyncio.wait([run])
            print(json.dumps({"cancelled": run.cancelled() or run.result(), "unwound": sorted(unwound)}))

        asyncio.run(main())
        """,
    )
    assert cancelled == {"cancelled": True, "unwound": [3, 4]}
    halfway = project.read_json("show", "latest")
    assert (halfway["status"], halfway["summary"]["outcomes"]) == ("running", {"ok": 3})

    resumed = script(
        project,
        f"""
        import json
        from counting import counting
        from evalfleet import InputError

        def refusal(**change):
            try:
                counting(**change).run(resume={halfway["experiment_id"]!r})
            except InputError as error:
                return str(error)

        refusals = dict(cases=refusal(size=7), config=refusal(model="big"), scorer=refusal(scorer=lambda: 1))
        report = counting().run(resume={halfway["experiment_id"]!r})
        print(json.dumps(dict(refusals=refusals, id=report.experiment_id, passed=report.passed)))
        """,
    )
    for change, message in resumed["refusals"].items():
        assert change in (message or ""), (change, message)
    assert (resumed["id"], resumed["passed"]) == (halfway["experiment_id"], True)
    assert sorted(project.calls()) == [0, 1, 2, 3, 3, 4, 4, 5]


def test_inside_a_running_loop(project):
    seen = script(
        project,
        """
        import asyncio, json
        from evalfleet import Eval

        async def main():
            loops = []

            async def agent(text):
                loops.append(asyncio.get_running_loop())
                return text

            echo = Eval("echo", data=[{"input": "a", "expected": "a"}], task=agent)
            awaited = (await echo.arun()).passed
            own_loop = loops == [asyncio.get_running_loop()]
            try:
                blocking = echo.run().passed
            except Exception as error:
                blocking = str(error)
            print(json.dumps({"awaited": awaited, "own_loop": own_loop, "blocking": blocking}))

        asyncio.run(main())
        """,
    )
    assert seen["awaited"] is True
    assert seen["own_loop"], "An agent's clients are bound to the caller's loop, so it must run there."
    assert seen["blocking"] is True or "arun" in seen["blocking"]


def test_the_guard_outlasts_a_run_whose_agent_timed_out(project):
    seen = script(
        project,
        """
        import json, threading
        from evalfleet import Eval, tool

        real, returned, tried = [], threading.Event(), threading.Event()

        @tool(side_effect=True)
        def refund():
            real.append("refunded")

        def agent(input):
            returned.wait(60)
            try:
                refund()
            finally:
                tried.set()

        report = Eval("late", data=[{"input": 1}], task=agent, scores=[], timeout_s=0.2).run()
        returned.set()
        print(json.dumps([report.summary["outcomes"], report.passed, tried.wait(60), real]))
        """,
    )
    assert seen == [{"timeout": 1}, False, True, []]
