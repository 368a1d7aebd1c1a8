"""What the guard, and then the holding and counting of model calls, add to the CPU of a long conversation.

It needs the reference data's `bench`.
"""

import json
import sys
import tempfile

from benchmarks.speed.figures import Figure
from tests.support import SHARED, Project, wait_until

_EVAL = """
    import gc, json, socket, sys, time
    sys.path.insert(0, {bench!r})
    import long_agent
    from evalfleet import Eval
    from evalfleet._boundary import install, model_call
    from evalfleet._boundary.metering import calls

    install_boundary, start_counting, hold = install.install_boundary, calls.start, model_call.Sending
    record = model_call.Hearing
    plain_connect = socket.socket.connect

    def cpu_s(state):
        async def agent(question):
            assert (socket.socket.connect is plain_connect) == (state == "off")
            return await long_agent.agent(question)

        install.install_boundary = (lambda: None) if state == "off" else install_boundary
        calls.start = start_counting if state == "counted" else lambda *_: None
        model_call.Sending = hold if state == "counted" else lambda *_: None
        model_call.Hearing = record if state == "counted" else lambda *_: None
        long_agent.client.cache_clear()
        cases = [dict(input=f"q{{n}}", expected="done") for n in range({trials})]
        gc.collect()  # One run does not pay for what another left.
        began_s = time.process_time()
        report = Eval("long", data=cases, task=agent, stubs={{"POST https://pay.example.com": 1}}).run()
        assert report.passed and bool(report.summary["usage"]["llm_calls"]) == (state == "counted")
        return time.process_time() - began_s

    cpu_s("counted")  # Imports are not counted.
    states = ("off", "on", "counted", "counted", "on", "off")
    print(json.dumps([(state, cpu_s(state)) for state in states * {rounds}]))
"""


def guard(trials=8, turns=30, rounds=8):
    """`Eval.run()` without the boundary, with the guard alone, and with calls held, counted, recorded and traced too.

    Short runs take turns, since a host's speed wanders.
    """
    with tempfile.TemporaryDirectory() as folder, Project(folder) as project:
        provider = project.start(SHARED / "bench" / "long_provider.py", turns, program=sys.executable)
        url = wait_until(lambda: provider.stdout.strip(), "the provider")
        text = _EVAL.format(bench=str(SHARED / "bench"), trials=trials, rounds=rounds)
        env = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        runs = json.loads(project.python(project.write("long.py", text), env=env, timeout_s=600).stdout)
    cpu_s = {state: sum(used_s for ran, used_s in runs if ran == state) for state, _ in runs}
    each = 2 * rounds * trials
    for state in ("on", "off"):
        yield Figure(f"CPU per trial of the long agent (ms), guard {state}", 1000 * cpu_s[state] / each)
    yield Figure("CPU that the guard adds (%)", 100 * (cpu_s["on"] / cpu_s["off"] - 1), at_most=5)
    counting_s = cpu_s["counted"] - cpu_s["on"]
    yield Figure(
        "CPU to hold, count, record, trace and store a model call (ms)",
        1000 * counting_s / each / (turns + 1),
    )
