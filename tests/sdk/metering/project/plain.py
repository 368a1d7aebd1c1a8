"""Agents that call a model with the standard library, alone and beside other accounts of the same calls."""

import _thread
import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import probe
from opentelemetry import trace

from evalfleet import Budget, Eval, record_usage

URL, KEY = os.environ["MODEL_APIS"], "a-key-that-is-in-no-variable"
tracer = trace.get_tracer("agent")


def post(case, prefix="", query="", **more):
    body = {"model": "mine", "messages": [{"role": "user", "content": f"case:{case};"}], **more}
    url, headers = f"{URL}{prefix}/v1/chat/completions{query}", {"Authorization": f"Bearer {KEY}"}
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))


def ask(case, **more):
    usage = json.load(post(case, **more))["usage"]
    return {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}


def recorded_each_time(case):
    for _ in range(3):
        record_usage("another name", **ask(case))


def recorded_as_a_total(case):
    used = [ask(case), ask(case)]
    record_usage("mine", **{key: sum(each[key] for each in used) for key in used[0]})


def recorded_with_its_cost(case):
    record_usage("unlisted", **ask(case, model="unlisted"), cost_usd=0.5)


def recorded_where_the_reply_has_no_usage(case):
    post(case, "/strict", stream=True).read()
    record_usage("mine", input_tokens=40, output_tokens=2)


def beside_a_model_in_process(case):
    ask(case)
    record_usage("mine", input_tokens=7, output_tokens=1)


def within_spans_that_count_otherwise(case):
    with tracer.start_as_current_span("agent", attributes={"gen_ai.usage.input_tokens": 1}):
        for _ in range(3):
            told = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "deployment"}
            with tracer.start_as_current_span("chat", attributes=told | {"gen_ai.usage.input_tokens": 2}):
                ask(case)


def in_a_python_without_packages(case):
    body = json.dumps({"model": "mine", "messages": [{"role": "user", "content": f"case:{case};"}]}).encode()
    code = f"import urllib.request as u; u.urlopen('{URL}/v1/chat/completions', {body!r}).read()"
    subprocess.run([sys._base_executable, "-c", code], check=True)
    ask(case)


def in_a_fork(case):
    child = multiprocessing.get_context("fork").Process(target=ask, args=(case,))
    child.start()
    child.join()


def over_budget_in_children(case):
    for _ in range(3):
        in_a_fork(case)
    ask(case)


def in_a_thread_without_context(case):
    done = threading.Event()
    _thread.start_new_thread(lambda: (ask(case), done.set()), ())
    done.wait()


def streams(case):
    return post(case, stream=True).read().decode()


def streams_where_the_option_is_refused(case):
    return [post(case, "/strict/too", stream=True).read().decode() for _ in range(2)]


def leaves_a_stream_open(case):
    streams.kept = reply = post(case, stream=True)
    while b"[DONE]" not in reply.readline():
        pass


def is_refused(case):
    try:
        post(case, "/locked", f"?key={KEY}")
    except urllib.error.HTTPError as error:
        return KEY in error.read().decode()


def is_held(case):
    ask(case, prefix="/busy")


def never_gives_up(case):
    while True:
        try:
            ask(case)
        except Exception:
            probe.log("caught")


def passes_its_tokens(case):
    for _ in range(2):
        record_usage("in process", input_tokens=8500, cost_usd=0)
        ask(case)


def is_judged(case):
    return "fine"


def crashes(case):
    ask(case)
    os._exit(1)


async def judged(input):
    if input == "is_judged":
        await asyncio.to_thread(ask, "the scorer")
    return 1


def declare(name, *agents):
    return Eval(
        name,
        data=[{"id": agent.__name__, "input": agent.__name__} for agent in agents],
        task=lambda case: globals()[case](case),
        scores=[judged],
        budget=Budget(max_llm_calls=3, max_tokens=10_000),
        prices={"mine": {"input": 10, "output": 50, "cached": 1}},
    )


calm = declare(
    "calm",
    *(recorded_each_time, recorded_as_a_total, recorded_with_its_cost, recorded_where_the_reply_has_no_usage),
    *(beside_a_model_in_process, within_spans_that_count_otherwise, in_a_python_without_packages, in_a_fork),
    *(over_budget_in_children, in_a_thread_without_context, streams, streams_where_the_option_is_refused),
    *(leaves_a_stream_open, is_refused, is_held, never_gives_up, passes_its_tokens, is_judged, crashes),
)
