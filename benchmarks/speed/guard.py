"""What the guard adds to the CPU of an agent with a long conversation. It needs the reference data's `bench`."""

import sys
import tempfile

from benchmarks.speed.figures import Figure
from tests.support import SHARED, Project, wait_until

_EVAL = """
    import resource, sys
    sys.path.insert(0, {bench!r})
    import long_agent
    from evalfleet import Eval
    from evalfleet._boundary import install

    if sys.argv[1] == "off":
        install.install_boundary = lambda: None
    cases = [dict(input=f"q{{n}}", expected="done") for n in range({trials})]
    assert Eval("long", data=cases, task=long_agent.agent, stubs={{"POST https://pay.example.com": 1}}).run().passed
    print(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
"""


def guard(trials=32, turns=30):
    """The whole of `Eval.run()`, with the boundary in place and without it. The order cancels a drift."""
    with tempfile.TemporaryDirectory() as folder, Project(folder) as project:
        provider = project.start(SHARED / "bench" / "long_provider.py", turns, program=sys.executable)
        url = wait_until(lambda: provider.stdout.strip(), "the provider")
        script = project.write("long.py", _EVAL.format(bench=str(SHARED / "bench"), trials=trials))
        cpu_s = {"on": 0.0, "off": 0.0}
        for turn, state in enumerate(("off", "on", "on", "off")):
            env = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "EVALFLEET_HOME": f"{folder}/{turn}"}
            cpu_s[state] += float(project.python(script, state, env=env, timeout_s=600).stdout) / 2
    for state, used_s in cpu_s.items():
        yield Figure(f"CPU of the long agent (s), guard {state}", used_s)
    yield Figure("CPU that the guard adds (%)", 100 * (cpu_s["on"] / cpu_s["off"] - 1), at_most=5)
