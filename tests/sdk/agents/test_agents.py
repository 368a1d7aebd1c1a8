"""Factories, conversations and remote agents."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from evalfleet import Case, InputError, conversation, http_agent, per_trial

EVAL = """
    import asyncio, json, threading
    from evalfleet import Eval, conversation, http_agent, per_trial

    def count(messages):
        return f"{len(messages)}"

    async def count_async(messages):
        await asyncio.sleep(0)
        return count(messages)

    def factory(session_id):
        said = []
        return lambda text, history: said.append(text) or {"answer": f"{len(said) * 2 - 1}", "session": session_id}

    async def factory_async(case):
        loop_thread = threading.get_ident()
        return lambda messages: threading.get_ident() != loop_thread and count(messages)

    TASKS = {
        "sync": conversation(count),
        "async": conversation(count_async),
        "returns a coroutine": conversation(lambda messages: count_async(messages)),
        "factory": conversation(per_trial(factory)),
        "factory outside": per_trial(lambda session_id: conversation(factory(session_id))),
        "async factory": conversation(per_trial(factory_async)),
        "remote": conversation(http_agent(URL)),
    }
    cases = [{"id": name, "input": ["one", "two"]} for name in TASKS]
    Eval("shapes", data=cases, task=lambda turns, case: TASKS[case.id](turns, case), scores=[], trials=2).run()
"""


class Remote(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((body, self.headers))
        status, kind, text = {
            "/text": (200, "text/plain", "42"),
            "/busy": (503, "text/plain", "Try later."),
        }.get(self.path.partition("?")[0]) or (
            200,
            "application/json; charset=utf-8",
            json.dumps({"answer": str(len(body["input"])), "tool_calls": [{"name": "look", "args": {}}]}),
        )
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def remote():
    with ThreadingHTTPServer(("127.0.0.1", 0), Remote) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_shape_in_an_eval(project, remote):
    project.write("shapes.py", EVAL.replace("URL", repr(remote.url)))
    project.python("shapes.py")
    results = project.export()

    assert len(results) == 14
    for result in results:
        assert result["outcome"] == "ok", result
        assert result["output"]["answer"] == "3"
        assert [(message["role"], message["content"]) for message in result["output"]["transcript"]] == [
            ("user", "one"),
            ("assistant", "1"),
            ("user", "two"),
            ("assistant", "3"),
        ]
    built = [result["output"]["replies"] for result in results if result["case_id"].startswith("factory")]
    assert all(first["session"] == second["session"] for first, second in built)
    assert len({first["session"] for first, _ in built}) == 4

    assert len(results[-1]["output"]["tool_calls"]) == 2
    trace = project.read_json("trace", "latest", "remote")
    turns = sorted((span for span in trace["spans"] if "turn" in span["name"]), key=lambda span: span["name"])
    sent = [(body, headers) for body, headers in remote.seen if trace["trace_id"] in headers["traceparent"]]
    assert [headers["traceparent"].split("-")[2] for _, headers in sent] == [
        span["span_id"] for span in turns
    ]
    assert len({body["session_id"] for body, _ in sent}) == 1
    assert len({body["session_id"] for body, _ in remote.seen}) == 2


def test_a_string_is_one_turn_and_other_roles_only_join_the_history():
    def agent(messages, case):
        messages.append({"role": "tool", "content": "private"})
        return f"{case.id}: {len(messages) - 1}"

    task, case = conversation(agent), Case(None, id="c")
    assert task("Hello", case)["replies"] == ["c: 1"]
    output = task([{"role": "system", "content": "Be brief."}, "a", {"role": "user", "content": "b"}], case)
    assert output["replies"] == ["c: 2", "c: 4"]
    assert "tool" not in [message["role"] for message in output["transcript"]]


def test_the_agents_own_reply_takes_the_place_of_a_recorded_one():
    recorded = [
        {"role": "assistant", "content": "Welcome"},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": "found"},
        {"role": "user", "content": [{"type": "tool_result", "content": "found"}]},
        {"role": "assistant", "content": "GOLD"},
        {"role": "user", "content": "bye"},
        {"role": "assistant", "content": "GOLD"},
    ]
    transcript = conversation(lambda messages: "mine")(recorded)["transcript"]
    assert [message["content"] for message in transcript] == ["Welcome", "hi", "mine", "bye", "mine"]


def test_a_remote_agent_takes_any_body_and_raises_on_errors(remote):
    task = http_agent(f"{remote.url}/text", headers={"X-Team": "a"}, body=lambda q, _: {"q": q}, output=int)
    assert asyncio.run(task("why")) == 42
    assert (remote.seen[0][0], remote.seen[0][1]["X-Team"]) == ({"q": "why"}, "a")

    with pytest.raises(
        httpx.HTTPStatusError, match="/busy answered 503 Service Unavailable: Try later"
    ) as raised:
        asyncio.run(http_agent(f"{remote.url}/busy?key=private")("why"))
    assert raised.value.response.status_code == 503
    assert "private" not in str(raised.value)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: per_trial("agent"), "must be a function"),
        (lambda: per_trial(lambda model: None), "may take only `session_id` and `case`"),
        (lambda: per_trial(lambda: object())("hi"), "return its method"),
        (lambda: conversation(lambda: None), "may take only one input"),
        (lambda: conversation(lambda messages: "")([]), "no user turn"),
        (lambda: conversation(lambda messages: "")({"question": "hi"}), "is neither"),
        (lambda: conversation(lambda messages: None)("hi"), "must return text"),
        (lambda: http_agent("localhost:8000"), "starts with http://"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
