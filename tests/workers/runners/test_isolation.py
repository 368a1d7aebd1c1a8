"""A bad case costs only itself."""

import pytest

from tests.support import Project

BAD_EVAL = """
    import asyncio, ctypes, io, os, signal, sys, time
    import probe
    from evalfleet import Eval, tool

    @tool
    def look(name):
        return name

    def spoil_output():
        sys.stdout.close()
        io.TextIOWrapper(sys.stdout.buffer).close()
        os.close(1)

    FAULTS = {
        "exit": lambda: os._exit(7),
        "segfault": lambda: ctypes.string_at(0),
        "abort": os.abort,
        "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "cancel": lambda: [task.cancel() for task in asyncio.all_tasks()],
        "sleep": lambda: time.sleep(3600),
        "gil": lambda: ctypes.PyDLL(None).sleep(3600),
        "sys_exit": lambda: sys.exit(4),
        "closed": spoil_output,
        "chatty": lambda: print("x" * 1_000_000 + "the end"),
    }

    @tool
    async def act(name):
        FAULTS.get(name, int)()
        await asyncio.sleep(0.1)

    async def agent(name):
        print("starting", name)
        look(name)
        await act(name)
        print("ending \\ud835", flush=True)
        return name

    names = [name for n, fault in enumerate(FAULTS) for name in (fault, f"good{n}")]
    bad = Eval("bad", data=[dict(id=n, input=n, expected=n) for n in names], task=agent, timeout_s=2)
"""


@pytest.fixture(scope="module")
def bad(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("bad")) as project:
        project.write("bad_eval.py", BAD_EVAL)
        project.run("run", "bad_eval.py", "--concurrency", 20, code=1)
        yield project, project.results()


@pytest.mark.parametrize(
    ("case", "outcome", "error"),
    [
        ("exit", "crashed", "exited with code 7"),
        ("segfault", "crashed", "SIGSEGV"),
        ("abort", "crashed", "SIGABRT"),
        ("sigkill", "crashed", "SIGKILL"),
        ("cancel", "crashed", "exited with code 1"),
        ("sleep", "timeout", "within 2 s"),
        ("gil", "timeout", "within 2 s"),
        ("sys_exit", "error", "SystemExit: 4"),
    ],
)
def test_a_bad_case_keeps_its_evidence(bad, case, outcome, error):
    result = bad[1][case]
    assert (result["outcome"], result["attempts"]) == (outcome, 1)
    assert error in result["error"]
    assert [call["name"] for call in result["tool_calls"]] == ["look", "act"]
    assert result["tool_calls"][0]["result"] == case
    assert result["printed"].startswith(f"starting {case}\n")
    assert result["printed"].count("starting") == 1


def test_neighbours_are_unharmed(bad):
    for case in ["closed", *(f"good{n}" for n in range(10))]:
        result = bad[1][case]
        assert (result["outcome"], result["attempts"], result["scores"]) == ("ok", 1, {"exact_match": 1})
        assert result["printed"] == f"starting {case}\nending \ud835\n"


@pytest.mark.parametrize("case", ["segfault", "sleep"])
def test_the_partial_trace_shows_where_it_stopped(bad, case):
    spans = {span["name"]: span for span in bad[0].read_json("trace", "latest", case)["spans"]}
    assert spans["look"]["status"] != "error"
    assert spans["act"]["status_message"] == bad[1][case]["error"]
    assert spans["act"]["parent_span_id"] in {span["span_id"] for span in spans.values()}


def test_a_fault_prints_its_python_stack(bad):
    assert 'bad_eval.py", line' in bad[1]["segfault"]["printed"]


def test_only_the_end_of_long_output_is_kept(bad):
    notice, kept = bad[1]["chatty"]["printed"].split("\n", 1)
    assert (notice, len(kept)) == ("[earlier output cut]", 64_000)
    assert kept.endswith("the end\nending \ud835\n")


@pytest.mark.drill
def test_sync_agents_and_scorers_on_a_worker_with_a_memory_cap(project, fleet):
    project.write(
        "sync_eval.py",
        """
        import os, time
        import probe
        from evalfleet import Eval

        def agent(name):
            print("starting", name)
            if name == "exit":
                os._exit(1)
            hoard = []
            while name == "memory" and len(hoard) < 40:
                hoard.append(b"x" * 10_000_000)
            time.sleep(3600 if name in ("hang", "memory") else 0.1)
            return name

        def judge(output):
            if output == "fatal-to-score":
                os.abort()
            return True

        cases = [dict(id=n, input=n) for n in ("good", "exit", "hang", "memory", "fatal-to-score", "fine")]
        scores = [judge, {"name": "after", "scorer": lambda: 1}]
        sync = Eval("sync", data=cases, task=agent, scores=scores, timeout_s=3)
        """,
    )
    fleet.add_worker("--runner-memory-mb", 200, concurrency=6)
    project.run("run", "sync_eval.py", code=1)
    results = project.results()
    assert {case: (result["outcome"], result["attempts"]) for case, result in results.items()} == {
        "good": ("ok", 1),
        "exit": ("crashed", 1),
        "hang": ("timeout", 1),
        "memory": ("crashed", 1),
        "fatal-to-score": ("ok", 1),
        "fine": ("ok", 1),
    }
    assert all(result["printed"].startswith(f"starting {case}\n") for case, result in results.items())
    assert "memory cap of 200 MB" in results["memory"]["error"]
    assert results["fatal-to-score"]["scores"] == {"after": 1}
    assert "SIGABRT" in results["fatal-to-score"]["scorer_errors"]["judge"]
    assert results["good"]["scores"] == results["fine"]["scores"] == {"judge": 1, "after": 1}


def test_a_scorer_that_kills_its_process_once_neither_reruns_the_agent_nor_leaks_its_secret(project):
    project.write(
        "once_eval.py",
        """
        import os
        import probe
        from evalfleet import Eval, Score

        def agent(input):
            probe.log(input)
            os.environ["LATE_TOKEN"] = "late-0123456789"
            return {1, 2}

        def judge(output):
            if not os.path.exists("died"):
                open("died", "w").close()
                os._exit(1)
            return Score(output == {1, 2}, comment="late-0123456789")

        once = Eval("once", data=[{"input": "a"}], task=agent, scores=[judge])
        """,
    )
    assert project.json("run", "once_eval.py")["summary"]["stats"]["judge"]["value"] == 1
    assert project.calls() == ["a"]
    assert project.export()[0]["score_details"]["judge"]["comment"] == "[redacted]"


@pytest.mark.drill
def test_slow_suspects_do_not_queue_behind_a_few(project):
    project.write(
        "crowd_eval.py",
        """
        import asyncio, os
        import probe
        from evalfleet import Eval

        here = []

        async def agent(number):
            here.append(number)
            await asyncio.sleep(0.5)
            if len(here) > 1:
                os._exit(1)
            probe.log(number)
            probe.wait_at()
            here.clear()
            return number

        crowd = Eval("crowd", data=[dict(input=n, expected=n) for n in range(6)], task=agent)
        """,
    )
    run = project.start("run", "crowd_eval.py", "--json")
    run.wait_until(lambda: len(set(project.calls())) == 6, "all six to be running alone")
    project.open_gate()
    assert run.wait().expect(0).json["summary"]["outcomes"] == {"ok": 6}


def test_a_crash_spreads_the_trials_and_sets_its_case_apart_and_what_it_wasted_is_counted(project):
    project.write(
        "spread_eval.py",
        """
        import os, time
        import probe
        from evalfleet import Eval, record_usage

        def agent(number):
            record_usage("m", input_tokens=1, output_tokens=1, cost_usd=1.0)
            probe.log([number, os.getpid()])
            time.sleep(0.8)
            if number == 0:
                os._exit(7)
            return number

        spread = Eval("spread", data=[dict(input=n, expected=n) for n in range(3)], task=agent, trials=3)
        """,
    )
    summary = project.json("run", "spread_eval.py", "--concurrency", 2, code=1)["summary"]

    assert summary["outcomes"] == {"crashed": 3, "ok": 6}
    calls = project.calls()
    shared_a_runner = calls[0][1]
    crashed_on = [pid for number, pid in calls if number == 0 and pid != shared_a_runner]
    assert len(crashed_on) == len(set(crashed_on)) == 3
    assert len({pid for number, pid in calls if number}) == 2
    assert summary["usage"]["cost_usd"] + summary["superseded_usage"]["cost_usd"] == len(calls)


def test_an_import_that_fails_once_is_tried_again_and_one_that_keeps_failing_pauses_a_run_with_results(
    project,
):
    project.write(
        "blip_eval.py",
        """
        import os
        from evalfleet import Eval

        if os.path.exists("once"):
            os.remove("once")
            raise ConnectionError("a blip")
        if os.path.exists("always"):
            raise ConnectionError("an outage")

        def agent(flag):
            if not os.path.exists(f"{flag}.made"):
                for name in (flag, f"{flag}.made"):
                    open(name, "w").close()
            if os.path.exists(flag):
                os._exit(1)

        blip = Eval("blip", data=[{"input": "once"}, {"input": "always"}], task=agent, scores=[])
        """,
    )
    paused = project.json("run", "blip_eval.py", "--concurrency", 1, code=3)
    assert (paused["status"], paused["progress"]["done"]) == ("running", 1)
    assert "an outage" in paused["paused"]

    (project.root / "always").unlink()
    assert project.json("resume", "latest")["summary"]["outcomes"] == {"ok": 2}
