"""How much work the cases that crash their runner cost the others."""

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import MODES, Rig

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
