"""An agent works in a runner as it does alone, and nothing that it starts is left behind."""

import signal

import psutil
import pytest

from tests.support import Project, wait_until

PROCESS_EVAL = """
    import asyncio, http.server, multiprocessing, os, sys, threading
    import httpx
    from opentelemetry import trace
    from evalfleet import Eval, tool
    from evalfleet._runtime.collector import sinks_by_trace
    from evalfleet._runtime.trial import current_trial

    client = httpx.AsyncClient(trust_env=False)

    class Pong(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pong)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    @tool
    def square(n):
        print("squaring", n)
        return n * n

    async def fetch(_):
        return (await client.get(f"http://127.0.0.1:{server.server_port}")).status_code

    def pool(method):
        with multiprocessing.get_context(method).Pool(1) as workers:
            return workers.map(square, [2, 3])

    def fork(_):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        sys.exit(square(3))

    async def fork_async(_):
        return fork(_)

    def fork_while_locked(_):
        recording = sinks_by_trace[trace.get_current_span().get_span_context().trace_id]
        held, done = threading.Event(), threading.Event()

        def hold(trial):
            with trial._lock, recording._lock:
                held.set()
                done.wait()

        threading.Thread(target=hold, args=[current_trial()]).start()
        held.wait()
        try:
            return fork(_)
        finally:
            done.set()

    async def spans(name):
        for n in range(3000):
            trace.get_tracer("agent").start_span(name).end()
            if n % 100 == 0:
                await asyncio.sleep(0)

    def agent(input):
        return globals()[input[0]](input[1])

    cases = [(f"fetch{n}", "fetch", 0, 200) for n in range(3)]
    cases += [(f"pool-{method}", "pool", method, [4, 9]) for method in ("fork", "spawn")]
    cases += [(name, name, 0, 9) for name in ("fork", "fork_async", "fork_while_locked")]
    cases += [(f"burst{n}", "spans", f"burst{n}", None) for n in range(3)]
    data = [dict(id=id, input=[name, argument], expected=expected) for id, name, argument, expected in cases]
    process = Eval("process", data=data, task=agent, timeout_s=60)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("process")) as project:
        project.write("process_eval.py", PROCESS_EVAL)
        project.run("run", "process_eval.py", "--concurrency", 8, code=None)
        yield project, project.results()


@pytest.mark.parametrize(
    "case",
    ["fetch0", "fetch1", "fetch2", "pool-fork", "pool-spawn", "fork", "fork_async", "fork_while_locked"],
)
def test_shared_clients_pools_and_forks_work(ran, case):
    result = ran[1][case]
    assert (result["error"], result["output"]) == (None, result["expected"])


def test_a_burst_of_spans_is_stored_under_the_right_trial(ran):
    project, results = ran
    assert [results[f"burst{n}"]["dropped_spans"] for n in range(3)] == [0] * 3
    for case in ("burst0", "burst2"):
        names = [span["name"] for span in project.read_json("trace", "latest", case)["spans"]]
        assert [name for name in names if name.startswith("burst")] == [case] * 3000


STUCK_EVAL = """
    import ctypes, subprocess
    import probe
    from evalfleet import Eval

    def agent(input):
        children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
        probe.log([child.pid for child in children])
        if input == "stuck":
            ctypes.PyDLL(None).sleep(600)

    stuck = Eval("stuck", data=[{"input": "stuck"}], task=agent, scores=[])
    calm = Eval("calm", data=[{"input": "calm"}], task=agent, scores=[])
"""


def assert_all_end_with(process, project):
    process.wait_until(project.calls, "the agent to start")
    assert set(project.calls()[0]) < {member.pid for member in process.family()}
    process.signal(signal.SIGKILL)
    wait_until(lambda: not process.family(), "every descendant to end", timeout_s=20)


def test_no_process_outlives_a_killed_embedded_run(project):
    project.write("stuck_eval.py", STUCK_EVAL)
    assert_all_end_with(project.start("run", "stuck_eval.py:stuck"), project)


def test_no_process_outlives_a_run_that_is_killed_while_importing_its_eval(project):
    project.write("stuck_eval.py", STUCK_EVAL.replace("(False, True)", "(False,)") + '    agent("stuck")')
    assert_all_end_with(project.start("run", "stuck_eval.py:stuck"), project)


@pytest.mark.drill
def test_no_runner_outlives_a_killed_worker(project, fleet):
    project.write("stuck_eval.py", STUCK_EVAL)
    project.start("run", "stuck_eval.py:stuck")
    assert_all_end_with(fleet.add_worker(), project)


def test_no_process_outlives_a_finished_embedded_run(project):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    project.write("stuck_eval.py", STUCK_EVAL)
    project.run("run", "stuck_eval.py:calm")
    wait_until(lambda: all(map(has_ended, project.calls()[0])), "the agent's children to end", timeout_s=20)
