"""What an agent with a long conversation costs in CPU and on disk, beside Inspect and beside running it bare.

The agent, its stand-in model and its Inspect twin are in the reference data's `bench`.
"""

import itertools
import operator
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from benchmarks.speed.figures import Figure
from benchmarks.speed.meters import MemoryWatch, Stopwatch
from benchmarks.speed.rigs import EMBEDDED, MODES, PATIENCE_S, STANDING, Rig, install
from tests.support import SHARED, wait_until

BARE, INSPECT = "the bare agent", "Inspect"
_SLOTS = 16
_TURN_S = 0.25
_EVAL = """
    import os

    import long_agent
    from evalfleet import Eval, tool

    os.environ.update({env!r})
    read_page = tool(long_agent.read_page)

    async def agent(question):
        return await long_agent.agent(question, read_page)

    long = Eval("long", data=[dict(id=f"q{{n}}", input=f"q{{n}}", expected="done") for n in range({trials})],
                task=agent, timeout_s=3600)
"""


class Cost(NamedTuple):
    cpu_s: float
    stored_bytes: float
    bare_trials: float = 0
    """How many trials the bare agent ran on as much CPU, at the same time."""


class _BareAgent:
    """The yardstick, which runs beside each tool, and changes cores with it.

    On a shared host each core's speed changes by a quarter or more within a minute, and not with the other's.
    """

    def __init__(self, rig, turns):
        env, self.provider = _provider(rig, turns)
        self._turns = turns
        self._started = rig.project.start("long_bare.py", program=sys.executable, env=env)
        self.process = psutil.Process(self._started.pid)
        self._started.wait_until(lambda: self._started.stdout, "its first trials")
        threading.Thread(target=self._change_cores, daemon=True).start()

    def _change_cores(self):
        with suppress(psutil.NoSuchProcess):
            for core in itertools.cycle(self.process.cpu_affinity()):
                self.process.cpu_affinity([core])
                time.sleep(_TURN_S)

    def progress(self):
        """Return its trials and its CPU so far."""
        heard = self._started.stdout.count("\n")
        self._started.signal(signal.SIGUSR1)
        self._started.wait_until(lambda: self._started.stdout.count("\n") > heard, "its count")
        turns, cpu_s = self._started.stdout.split()[-2:]
        return int(turns) / self._turns, float(cpu_s)


def long(turns=30, small=16, large=96, tools=(*MODES, INSPECT)):
    """The slope between a small and a large run, and the large run whole, with its start."""
    slopes = {}
    with Rig(BARE, _SLOTS) as rig:
        bare = _BareAgent(rig, turns)
        for tool in tools:
            _cost(EMBEDDED if tool == STANDING else tool, 1, 1)  # Brings its files into the page cache.
            less, whole = (_cost(tool, turns, trials, bare) for trials in (small, large))
            slope = slopes[tool] = _slope(less, whole, large - small)
            target = 1.5 if tool in MODES else None
            yield Figure(f"CPU per trial of {turns} turns (ms), {tool}", 1000 * slope.cpu_s)
            yield Figure(f"CPU per trial against the bare agent, {tool}", slope.bare_trials, target)
            yield Figure(f"The same with the start, over {large} trials, {tool}", whole.bare_trials / large)
            yield Figure(f"Stored per trial of {turns} turns (kB), {tool}", slope.stored_bytes / 1000)
    for tool in MODES:
        if {tool, INSPECT} <= slopes.keys():
            ratio = slopes[tool].stored_bytes / slopes[INSPECT].stored_bytes
            yield Figure(f"Stored per trial against Inspect, {tool}", ratio, 1.5)


def longer(turns=(30, 100, 300), trials=2):
    """How a trial's bytes grow with its turns, and what the registry needs to give the longest trace whole."""
    per_turn = {}
    for count in turns:
        # As many turns in all, since a store grows by whole pages.
        more = trials * turns[-1] // count
        slope = _slope(_cost(EMBEDDED, count, 1), _cost(EMBEDDED, count, 1 + more), more)
        per_turn[count] = slope.stored_bytes / count
        yield Figure(f"Stored per turn at {count} turns (bytes)", per_turn[count])
    ratio = per_turn[turns[-1]] / per_turn[turns[0]]
    yield Figure(f"Stored per turn at {turns[-1]} turns against {turns[0]}", ratio, at_most=1.1)
    with Rig(STANDING, _SLOTS) as rig:
        _run_ours(rig, _provider(rig, turns[-1])[0], turns[-1], 1)
        path = f"/fleet/v1/experiments/{rig.registry.experiment('latest')['experiment_id']}/trace"
        with MemoryWatch() as memory:
            wait_until(lambda: "registry" in memory.peaks_mb, "the first sample")
            before_mb = memory.peaks_mb.pop("registry")
            whole = rig.registry.request("GET", path, params={"case_id": "q0"}).content
            memory.peaks_mb.pop("registry", None)
            wait_until(lambda: "registry" in memory.peaks_mb, "a later sample")
    yield Figure(f"A trace of {turns[-1]} turns, whole (MB)", len(whole) / 1e6)
    yield Figure("The registry's peak memory before giving it (MB)", before_mb)
    yield Figure("The registry's peak memory after giving it (MB)", memory.peaks_mb["registry"])


def _slope(less, more, trials):
    return Cost(*((after - before) / trials for before, after in zip(less, more, strict=True)))


def _cost(tool, turns, trials, bare=None):
    """Run in a new project, and check every answer. The stand-in model's CPU is not counted."""
    python = install(INSPECT) if tool == INSPECT else sys.executable
    with Rig(tool, _SLOTS) as rig:
        env, provider = _provider(rig, turns)
        others = [provider, *([bare.process, bare.provider] if bare else [])]
        before = bare and bare.progress()
        with Stopwatch(without=others) as watch:
            if tool in MODES:
                _run_ours(rig, env, turns, trials)
            else:
                env |= {"XDG_DATA_HOME": rig.folder}
                ended = rig.project.run(
                    "long_inspect.py", trials, "logs", program=python, env=env, timeout_s=PATIENCE_S
                )
                assert int(ended.stdout.split()[-1]) == trials, ended.output
        bare_trials, bare_s = map(operator.sub, bare.progress(), before) if bare else (0, 1)
        logged = sum(file.stat().st_size for file in rig.project.root.glob("logs/*.eval"))
        return Cost(
            watch.cpu_s, rig.stored_bytes() if tool in MODES else logged, watch.cpu_s * bare_trials / bare_s
        )


def _run_ours(rig, env, turns, trials):
    rig.project.write("long_eval.py", _EVAL.format(env=env, trials=trials))
    summary = rig.start("run", "long_eval.py").wait(PATIENCE_S).expect(0).json["summary"]
    assert summary["scores"]["exact_match"] == {"mean": 1, "count": trials}, summary
    used = summary["usage"]
    assert (used["llm_calls"], used["tool_calls"]) == (trials * (turns + 1), trials * turns), used
    assert "cut_traces" not in summary, summary


def _provider(rig, turns):
    """Start the stand-in model, which ends with the rig. Return the variables that name it, and its process."""
    for name in ("long_agent.py", "long_inspect.py"):
        shutil.copy(SHARED / "bench" / name, rig.project.root)
    provider = rig.project.start(SHARED / "bench" / "long_provider.py", turns, program=sys.executable)
    url = wait_until(lambda: provider.stdout.strip(), "the provider")
    return {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}, psutil.Process(provider.pid)
