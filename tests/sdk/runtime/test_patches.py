"""`Eval.run()` leaves the caller's process as it was, once nothing that a trial left behind is running."""

import sys
from types import SimpleNamespace

import pytest

from evalfleet._runtime.patches import PatchSet
from tests.support import Project

SCRIPT = """
    import asyncio, concurrent.futures, inspect, json, os, socket, subprocess, sys, threading, time
    from opentelemetry import trace
    from opentelemetry.sdk.trace import Tracer, TracerProvider
    from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
    import billing, httpx
    from evalfleet import Eval
    from evalfleet_core.base.settings import Settings

    provider = TracerProvider(ALWAYS_OFF)
    tracer = provider.get_tracer("agent")
    pool = concurrent.futures.ThreadPoolExecutor(1)
    OWNERS = [
        Tracer, TracerProvider, trace.ProxyTracer, os, subprocess.Popen, threading.Thread, threading.Timer,
        type(pool), asyncio.Handle, asyncio.BaseEventLoop, Settings, billing.refund, tracer, tracer.span_processor,
        socket.socket, httpx.HTTPTransport,
    ]

    def state():
        named = {f"{n}.{k}": v for n, owner in enumerate(OWNERS) for k, v in vars(owner).items()}
        named.pop("0.__slotnames__", None)  # The `copy` module's cache.
        return named | {
            "code": billing.refund.__code__,
            "finders": [f for f in sys.meta_path if "evalfleet" in repr(f) or "wrapt" in repr(f)],
            "environ": (type(os.environ), dict(os.environ)),
            "streams": (sys.stdout, sys.stderr),
        }

    def changed():
        now = state()
        return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))

    def declare(task, **options):
        return Eval("e", data=[{"input": "A1"}], task=task, scores=[], stubs={"billing.refund": "stub"}, **options)

    def sees_the_key():
        return "EVALFLEET_API_KEY" in str(os.environ) + subprocess.check_output("env", text=True)

    def tidy(order_id):
        tracer.start_span("chat", attributes={"gen_ai.usage.input_tokens": 3}).end()
        return [pool.submit(billing.refund, order_id).result(), sees_the_key(), "code" in changed()]

    before, seen, ended, late = state(), {}, threading.Event(), []
    for name in ("first", "second"):
        [result] = declare(tidy).run().results
        seen[name] = [result["output"], result["usage"]["input_tokens"], changed()]
    seen["the caller's work in a pool that a trial used"] = pool.submit(billing.refund, "A1").result()

    def later(*_):
        ended.wait()
        late.append([billing.refund("A1"), "EVALFLEET_API_KEY" in subprocess.check_output("env", text=True)])

    class Subclass(threading.Thread):
        run = later

    def leaves(_):
        threading.Thread(target=lambda: ended.wait() and threading.Timer(0.05, later).start()).start()
        Subclass().start()
        pool.submit(later).add_done_callback(later)

    def until_restored():
        deadline = time.monotonic() + 60
        while changed() and time.monotonic() < deadline:
            time.sleep(0.01)
        return changed()

    def hangs(_):
        ended.wait()
        try:
            subprocess.run("env")
        except Exception as error:
            late.append([billing.refund("A1"), str(error)])

    declare(leaves).run()
    [result] = declare(hangs, timeout_s=0.5).run().results
    seen["while threads are left"] = [result["outcome"], "code" in changed(), sees_the_key()]
    ended.set()
    seen["after the threads"] = [until_restored(), sorted(late, key=lambda each: bool(each[1]))]

    async def concurrent_runs():
        first_began, go, tasks = asyncio.Event(), asyncio.Event(), []

        async def refund_later():
            await go.wait()
            return billing.refund("A1")

        async def slow(_):
            first_began.set()
            await second
            tasks.append(asyncio.create_task(refund_later()))
            return sees_the_key()

        async def start_second():
            await first_began.wait()
            return Settings.from_env().api_key, await declare(lambda _: sees_the_key()).arun()

        second = asyncio.create_task(start_second())
        first = await declare(slow).arun()
        key, report = await second
        go.set()
        return [key, *(result["output"] for each in (first, report) for result in each.results), await tasks[0]]

    seen["concurrent"] = [*asyncio.run(concurrent_runs()), changed()]

    async def leaves_a_timer():
        loop, refunded = asyncio.get_running_loop(), asyncio.Queue()

        def refund_when_ended():
            if ended.is_set():
                return refunded.put_nowait(billing.refund("A1"))
            loop.call_later(0.01, refund_when_ended)

        async def agent(_):
            refund_when_ended()

        ended.clear()
        await declare(agent).arun()
        ended.set()
        return await refunded.get()

    seen["timer"] = [asyncio.run(leaves_a_timer()), changed()]
    print(json.dumps(seen))
"""
KEY = "key-0123456789"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("patches")) as project:
        project.write("billing.py", "def refund(order_id):\n    return 'real'\n")
        return project.python(project.write("script.py", SCRIPT), env={"EVALFLEET_API_KEY": KEY}).json


def test_each_run_patches_the_process_and_restores_it(seen):
    assert seen["first"] == seen["second"] == [["stub", False, True], 3, []]
    assert seen["the caller's work in a pool that a trial used"] == "real"


def test_threads_that_are_left_behind_stay_guarded_and_the_caller_has_its_variables(seen):
    assert seen["while threads are left"] == ["timeout", True, True]
    refused = ["stub", "This trial has ended, so it can start no more processes."]
    assert seen["after the threads"] == [[], [*[["stub", False]] * 4, refused]]


def test_concurrent_runs_keep_their_settings_and_a_task_that_is_left_behind_stays_guarded(seen):
    assert seen["concurrent"] == [KEY, False, False, "stub", []]


def test_a_timer_that_is_left_on_the_callers_loop_stays_guarded(seen):
    assert seen["timer"] == ["stub", []]


def test_patches_come_off_with_their_last_user_and_can_go_on_again():
    patches, library = PatchSet(), SimpleNamespace(call=str)
    install = patches.once(lambda: patches.wrap(library, "call", lambda original, n: f"<{original(n)}>"))
    for _ in range(2):
        releases = [patches.retain(), patches.retain()]
        for release in releases:
            install()
            assert library.call(1) == "<1>"
            release()
        assert library.call is str


def test_a_patch_that_someone_has_wrapped_in_turn_goes_idle_and_leaves_theirs():
    patches, library = PatchSet(), SimpleNamespace(call=str)
    release = patches.retain()
    patches.wrap(library, "call", lambda original, n: "ours")
    ours = library.call
    library.call = lambda n: f"theirs {ours(n)}"
    release()
    assert library.call(1) == "theirs 1"


def test_a_hook_runs_after_its_module_and_not_once_it_is_taken_off(tmp_path, monkeypatch):
    patches, heard, finders = PatchSet(), [], list(sys.meta_path)
    release = patches.retain()
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("hooked_early", "hooked_late"):
        (tmp_path / f"{name}.py").write_text("value = 1")
        patches.after_import(name, lambda name=name: heard.append((name, sys.modules[name].value)))
    __import__("hooked_early")
    release()
    __import__("hooked_late")
    assert (heard, sys.meta_path) == ([("hooked_early", 1)], finders)
