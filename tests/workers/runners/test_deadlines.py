"""The worker holds every trial to its deadline, whatever its runner says or fails to say."""

import pytest


def test_clean_up_code_that_cancels_every_task_fails_only_its_own_cases(project):
    project.write(
        "cancels.py",
        """
        import asyncio
        from evalfleet import Eval

        async def agent(n):
            if n % 8 == 3:
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()
                raise RuntimeError("shutting down")
            await asyncio.sleep(0.1)
            return n

        cancels = Eval("cancels", data=[dict(id=n, input=n, expected=n) for n in range(24)], task=agent)
        """,
    )
    project.run("run", "cancels.py", code=1)
    assert [row["case_id"] for row in project.export() if row["outcome"] != "ok"] == ["3", "11", "19"]


@pytest.mark.drill
def test_a_runner_that_pulses_but_has_lost_a_deadline_is_killed_and_a_wait_is_not_counted(project):
    project.write(
        "timers.py",
        """
        import asyncio
        import probe
        from evalfleet import Eval, rate_limit

        slow = rate_limit("slow", 1 / 8)

        async def agent(name):
            probe.log(name)
            if name == "lost":
                await asyncio.sleep(0.1)
                for timer in asyncio.get_running_loop()._scheduled:
                    if getattr(timer._callback, "__name__", "") == "wake":
                        timer.cancel()
                await asyncio.Future()
            for _ in range(2):
                async with slow:
                    pass

        lost = Eval("lost", data=[dict(input="lost")], task=agent, scores=[], timeout_s=1)
        waits = Eval("waits", data=[dict(input="waits")], task=agent, scores=[], timeout_s=1)
        """,
    )
    waits = project.start("run", "timers.py:waits", "--json", env={"EVALFLEET_HOME": ".other"})
    project.run("run", "timers.py:lost", code=1)

    [result] = project.export()
    assert (result["outcome"], result["error"]) == ("timeout", "The agent did not finish within 1 s.")
    assert waits.wait().expect(0).json["summary"]["outcomes"] == {"ok": 1}
    assert sorted(project.calls()) == ["lost", "lost", "waits"]
