"""A new attempt is given the replies that a dead one paid for, and all that was paid is counted once."""

import itertools
import signal
import time

import pytest

from evalfleet.testing import Reply, ScriptedServer
from tests.support import stored, wait_until

TURNS = 20
CALL_USD = 0.25

AGENT = """
    import json, os, subprocess, sys, urllib.request
    import probe

    def ask(messages, stream=False):
        body = json.dumps({"model": "m", "messages": messages, "stream": stream}).encode()
        headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ["MODEL_API_KEY"]}
        request = urllib.request.Request(os.environ["MODEL_URL"] + "/chat/completions", body, headers)
        text = urllib.request.urlopen(request).read().decode()
        if not stream:
            return json.loads(text)["choices"][0]["message"]["content"]
        events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)

    def talk(topic, turns=20, stop_at=18, stop=probe.wait_at):
        messages = [{"role": "user", "content": topic}]
        for turn in range(turns):
            if turn == stop_at:
                probe.log([topic, [message["content"] for message in messages[1::2]]])
                stop()
            said = ask(messages, stream=turn % 2 == 1)
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on."}]
        return [message["content"] for message in messages[1::2]]
"""
EVAL = """
    from agent import *
    from evalfleet import Eval

    {extra}

    ev = Eval("talk", data=[dict(id=topic, input=topic) for topic in {topics!r}], task={task}, trials={trials},
              scores=[{scorer}], prices={{"m": {{"input": 250_000, "output": 0}}}}, {more})
"""
KEY = "sk-picking-up-0123456789abcdef"


@pytest.fixture
def lease_s():
    return 2


@pytest.fixture
def model(project):
    """A model whose every answer differs, and costs `CALL_USD`."""
    draws = itertools.count()

    def answer(messages):
        topic = messages[0]["content"]
        if topic == "slow" and len(messages) == 1:
            time.sleep(0.5)
        secret = f" {KEY}" if topic == "leaky" and len(messages) == 3 else ""
        return Reply(f"draw {next(draws)}{secret}", input_tokens=1, output_tokens=1)

    with ScriptedServer(answer) as server:
        project.env |= {"MODEL_URL": server.url, "MODEL_API_KEY": KEY}
        yield server


def write(project, topics, task="talk", trials=1, scorer="lambda output: True", extra="", more=""):
    project.write("agent.py", AGENT)
    project.write("talk_eval.py", EVAL.format(**locals()))


def wait_for_bill(project, calls, database_url=None):
    url = database_url or f"sqlite:///{project.database}"
    wait_until(lambda: stored.bills(url) == [calls * CALL_USD], f"the registry had heard of {calls} calls")


def paid(summary):
    usages = [summary.get(name, {}) for name in ("usage", "scorer_usage", "superseded_usage")]
    return [sum(usage.get(key, 0) for usage in usages) for key in ("llm_calls", "cost_usd")]


def check_nothing_was_paid_twice(project, model, trials):
    results, summary = project.export(), project.read_json("show", "latest")["summary"]
    assert len(model.requests) == trials * TURNS
    assert paid(summary) == [trials * TURNS, trials * TURNS * CALL_USD]
    assert "superseded_usage" not in summary
    said = [text for result in results for text in result["output"]]
    assert len(set(said)) == trials * TURNS, "A case's trials are separate draws."
    before_the_kill = sorted(texts for _, texts in project.calls()[:trials])
    assert sorted(result["output"][:18] for result in results) == before_the_kill


def test_a_resumed_run_pays_only_for_what_the_killed_one_had_not_asked(project, model):
    write(project, ["slow", "b"], trials=2)
    running = project.start("run", "talk_eval.py")
    running.wait_until(lambda: len(project.calls()) == 4, "every trial was near its end")
    wait_for_bill(project, 4 * 18)
    running.signal(signal.SIGKILL)
    running.wait()
    project.open_gate()

    project.run("resume", "latest")

    check_nothing_was_paid_twice(project, model, 4)
    slow = project.export()[0]
    assert slow["duration_s"] > 0.5
    assert slow["usage"]["models"]["m"]["duration_s"] > 0.5


@pytest.mark.drill
@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_a_killed_workers_trials_and_those_handed_back_go_on_elsewhere(project, fleet, postgres_url, model):
    write(project, ["a", "b"], trials=2)
    workers = [fleet.add_worker("--grace-s", 0, concurrency=2, env=project.env) for _ in range(2)]
    running = project.start("run", "talk_eval.py")
    running.wait_until(lambda: len(project.calls()) == 4, "every trial was near its end")
    wait_for_bill(project, 4 * 18, postgres_url)
    for worker, how in zip(workers, (signal.SIGKILL, signal.SIGTERM), strict=True):
        worker.signal(how)
        worker.wait()
    project.open_gate()
    fleet.add_worker(env=project.env)

    running.wait().expect(0)

    check_nothing_was_paid_twice(project, model, 4)


def test_a_crash_keeps_the_replies_of_neighbours_children_threads_and_judges_but_none_with_a_secret(
    project, model
):
    write(
        project,
        ["child", "crash", "differs", "judged", "leaky", "parallel"],
        task="task",
        scorer="judge",
        extra="""
    import uuid
    from concurrent.futures import ThreadPoolExecutor

    def crash_once():
        if not os.path.exists(probe.FOLDER + "/crashed"):
            probe.wait_at("crash")
            open(probe.FOLDER + "/crashed", "w").close()
            os._exit(3)

    def wait_for_the_crash():
        if not os.path.exists(probe.FOLDER + "/crashed"):
            probe.wait_at("never")

    def task(topic):
        said = []
        if topic == "child":
            code = "import agent; print(agent.talk('c', 2))"
            said = subprocess.check_output([sys.executable, "-c", code], text=True)
        elif topic == "parallel":
            with ThreadPoolExecutor(3) as pool:
                said = sorted(pool.map(ask, [[{"role": "user", "content": "same"}]] * 3))
        elif topic == "differs":
            said = talk(str(uuid.uuid4()), 1)
        else:
            said = talk(topic, 3)
        probe.log([topic, said])
        if topic != "judged":
            crash_once() if topic == "crash" else wait_for_the_crash()
        return said

    def judge(input):
        if input == "judged":
            probe.log(["judge", ask([{"role": "user", "content": "Is it right?"}])])
            wait_for_the_crash()
        return True
""",
    )
    running = project.start("run", "talk_eval.py", "--json")
    running.wait_until(lambda: len(project.calls()) == 7, "every trial had made its calls")
    wait_for_bill(project, first := 2 + 3 + 1 + 3 + 3 + 3 + 1)
    project.open_gate("crash")
    finished = running.wait()
    assert [(result["case_id"], result["error"]) for result in project.export() if result["error"]] == []
    summary = finished.expect(0).json["summary"]

    before, after = dict(project.calls()[:7]), dict(project.calls()[7:])
    assert {topic for topic in after if after[topic] != before[topic]} == {"differs", "leaky"}
    assert after.keys() == before.keys() - {"judged"}
    assert after["leaky"][0] == before["leaky"][0]
    assert after["leaky"][1].endswith(KEY)
    assert len(model.requests) == first + 1 + 2
    assert paid(summary) == [first + 3, (first + 3) * CALL_USD]
    assert summary["superseded_usage"]["llm_calls"] == 3
    exchanges = stored.recorded(url := f"sqlite:///{project.database}")
    assert [one.flaw for one in exchanges if one.flaw] == ["secret"]
    assert len(exchanges) == first
    assert not any(KEY[-12:] in text for text in stored.decoded_texts(url))


def test_a_run_that_is_stopped_or_whose_agent_exits_loses_no_reply_though_it_is_busy(project, model):
    extra = """
    import threading

    def burn():
        while True:
            pass

    def exit_once():
        if not os.path.exists(probe.FOLDER + "/exited"):
            open(probe.FOLDER + "/exited", "w").close()
            os._exit(3)

    def task(topic):
        threading.Thread(target=burn, daemon=True).start()
        return talk(topic) + talk(topic + " again", stop_at=1, turns=2, stop=exit_once)
"""
    write(project, ["a"], task="task", extra=extra)
    running = project.start("run", "talk_eval.py")
    running.wait_until(project.calls, "the trial was near its end")
    running.signal(signal.SIGTERM)
    running.wait().expect(3)
    project.open_gate()

    summary = project.json("resume", "latest")["summary"]

    assert len(model.requests) == TURNS + 2
    assert paid(summary) == [TURNS + 2, (TURNS + 2) * CALL_USD]


def test_spending_pauses_a_run_at_its_cap_before_any_trial_has_ended_and_outlives_a_cancel(project, model):
    write(project, ["a", "b", "c"])
    running = project.start("run", "talk_eval.py", "--concurrency", 2, "--max-cost", 5)
    running.wait_until(lambda: len(project.calls()) == 2, "both trials were near their end")
    wait_for_bill(project, 2 * 18)
    assert "--max-cost 5" in project.read_json("show", "latest", code=None)["paused"]

    running.signal(signal.SIGKILL)
    project.read("cancel", "latest", code=None)

    superseded = project.read_json("show", "latest", code=None)["summary"]["superseded_usage"]
    assert (superseded["attempts"], superseded["llm_calls"], superseded["cost_usd"]) == (2, 36, 9)
