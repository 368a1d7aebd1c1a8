"""What crashes cost: the agent runs of other cases, and model calls that are paid for again."""

import itertools
import time

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import EMBEDDED, MODES, PATIENCE_S, Rig
from evalfleet.testing import Reply, ScriptedServer
from tests.support import wait_until

_EVAL = """
    import os, time
    import probe
    from evalfleet import Eval

    def agent(n):
        probe.log(n)
        time.sleep({half_s})
        if n % {every} == {every} // 2:
            os._exit(7)
        time.sleep({half_s})
        return n

    crashing = Eval("crashing", data=[dict(id=n, input=n, expected=n) for n in range({cases})], task=agent)
"""
_TALKING = """
    import openai
    from evalfleet import Eval

    client = openai.AsyncOpenAI(base_url={url!r}, api_key="none")

    async def agent(topic):
        messages = [dict(role="user", content=topic)]
        for _ in range({turns}):
            said = (await client.chat.completions.create(model="m", messages=messages)).choices[0].message.content
            messages += [dict(role="assistant", content=said), dict(role="user", content="Go on.")]

    talking = Eval("talking", data=[dict(input=str(n)) for n in range({trials})], task=agent, scores=[],
                   prices=dict(m=dict(input=1_000_000, output=0)))
"""


def crashes(cases=140, crashing=10, slots=16, latency_s=1.0, modes=MODES):
    """The crashing cases are evenly spaced, and each exits half-way through."""
    for mode in modes:
        with Rig(mode, slots) as rig:
            rig.project.write(
                "crashing.py", _EVAL.format(cases=cases, every=cases // crashing, half_s=latency_s / 2)
            )
            outcomes = rig.start("run", "crashing.py").wait(600).expect(1).json["summary"]["outcomes"]
            assert outcomes == {"ok": cases - crashing, "crashed": crashing}, outcomes
            runs = len(rig.project.calls())
        yield Figure(f"Agent runs for {crashing} crashing cases of {cases}, {mode}", runs, at_most=200)


def paid_again(trials=8, turns=20, latency_s=0.25, modes=MODES):
    """Every answer differs, and costs a dollar. All that runs trials is killed when they have two turns left."""
    draws = itertools.count()

    def answer(_):
        time.sleep(latency_s)
        return Reply(f"draw {next(draws)}", input_tokens=1)

    for mode in modes:
        with Rig(mode, trials) as rig, ScriptedServer(answer) as model:
            rig.project.write("talking.py", _TALKING.format(url=model.url, turns=turns, trials=trials))
            run = rig.start("run", "talking.py")
            wait_until(
                lambda: len(model.requests) >= trials * (turns - 2), "the last turns", interval_s=0.005
            )
            for process in [run] if mode == EMBEDDED else rig.fleet.workers:
                process.kill()
            if mode == EMBEDDED:
                run = rig.start("resume", "latest")
            else:
                rig.fleet.add_worker(concurrency=trials)
            summary = run.wait(PATIENCE_S).expect(0).json["summary"]
            reported = summary["usage"]["cost_usd"] + summary.get("superseded_usage", {}).get("cost_usd", 0)
            asked = len(model.requests)
        yield Figure(
            f"Calls paid for again, for each killed trial, {mode}", asked / trials - turns, at_most=2
        )
        yield Figure(
            f"Calls that the report lacks, for each killed trial, {mode}", (asked - reported) / trials
        )
