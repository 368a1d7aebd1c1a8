"""What the sandbox and the gateway add to the CPU of a trial whose agent is a program. It needs bubblewrap and curl."""

import tempfile

from benchmarks.speed.figures import Figure
from benchmarks.speed.meters import machine_s
from evalfleet.testing import ScriptedServer
from tests.support import Project

_EVAL = """
    import json, os, subprocess
    from evalfleet import Eval, command_agent

    BODY = json.dumps(dict(model="gpt-4o", messages=[dict(role="user", content="word " * 1000)]))
    ARGV = ["sh", "-c", 'exec curl -sf --data-binary @- "$OPENAI_BASE_URL/chat/completions?[1-{calls}]"']

    def bare(body):
        return subprocess.run(ARGV, input=body, text=True, capture_output=True, check=True).stdout

    def answered(output):
        return str(output).count("chatcmpl-") == {calls}

    cases = [dict(id=n, input=BODY) for n in range(int(os.environ["TRIALS"]))]
    # With everything allowed, a program that an agent starts has no gateway and no Landlock.
    plain = Eval("bare", data=cases, task=bare, scores=[answered], allow=["*"])
    sandboxed = Eval("sandboxed", data=cases, task=command_agent(ARGV), scores=[answered])
"""


def sandbox(small=20, large=320, calls=5):
    """The slope between a small and a large run, with and without them. The difference includes counting the calls.

    It is the whole machine's CPU, since the kernel takes a sandbox down on its own threads.
    """
    per_trial_ms = {}
    with tempfile.TemporaryDirectory() as folder, Project(folder) as project, ScriptedServer("done") as model:
        project.write("programs_eval.py", _EVAL.format(calls=calls))
        for name in ("bare", "sandboxed"):
            used_s = []
            for trials in (small, large):
                env, began_s = {"TRIALS": trials, "OPENAI_BASE_URL": model.url}, machine_s()[0]
                summary = project.json("run", f"programs_eval.py:{name}", env=env, timeout_s=600)["summary"]
                used_s.append(machine_s()[0] - began_s)
                assert summary["stats"]["answered"]["value"] == 1
                assert summary["usage"]["llm_calls"] == (trials * calls if name == "sandboxed" else 0)
            per_trial_ms[name] = 1000 * (used_s[1] - used_s[0]) / (large - small)
            yield Figure(
                f"CPU per trial of a program with {calls} model calls (ms), {name}", per_trial_ms[name]
            )
    added_ms = per_trial_ms["sandboxed"] - per_trial_ms["bare"]
    yield Figure("CPU that the sandbox and the gateway add to a trial (ms)", added_ms, at_most=50)
