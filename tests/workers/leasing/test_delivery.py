"""A task that is delivered twice, or a result that is uploaded twice, changes nothing."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from evalfleet_core.client import sync_body
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.working import WIRE_VERSION

EVAL = """
    import probe
    from evalfleet import Eval

    def agent(number):
        probe.log(number)
        probe.wait_at()
        return number

    echo = Eval("echo", data=[{"id": f"c{n}", "input": n, "expected": n % 2} for n in range(3)], task=agent)
"""


def check_each_trial_counted_once(project, report):
    assert report["progress"] == {"done": 3, "total": 3}
    assert report["summary"]["outcomes"] == {"ok": 3}
    assert report["summary"]["scores"]["exact_match"] == {"mean": pytest.approx(2 / 3), "count": 3}
    assert sorted(project.calls()) == [0, 1, 2]
    assert [(r["case_id"], r["attempts"]) for r in project.export()] == [("c0", 1), ("c1", 1), ("c2", 1)]


def announce_a_worker(fleet):
    """Tasks are published only for a worker's slots. This one never takes them, so they stay in the queue."""
    beat = {"worker_id": "idle", "wire_version": WIRE_VERSION, "version": "", "standing": True}
    beat |= {"slots": 4, "idle_slots": 0, "trace_ids": [], "finalizing": []}
    with closing(Registry(fleet.registry.url, fleet.api_key)) as registry:
        registry.heartbeat(beat)


def test_tasks_delivered_again_before_during_and_after_their_trials(project, fleet):
    project.write("echo.py", EVAL)
    broker = fleet.redis.client()
    announce_a_worker(fleet)
    run = project.start("run", "echo.py", "--json")
    run.wait_until(lambda: len(fleet.redis.queued()) >= 3, "a task was queued for each trial")
    messages = fleet.redis.queued()
    task_ids = sorted(json.loads(message)["headers"]["id"] for _, message in messages)

    def deliver_again(round_name):
        for number, (queue, message) in enumerate(messages):
            copy = json.loads(message)
            copy["properties"]["delivery_tag"] = f"{round_name}-{number}"
            broker.lpush(queue, json.dumps(copy))

    def await_the_queue():
        worker.wait_until(lambda: not fleet.redis.queued(), "the queue was empty")

    deliver_again("before")
    worker = fleet.add_worker(concurrency=12)
    run.wait_until(lambda: len(project.calls()) >= 3, "every trial had started")
    deliver_again("during")
    await_the_queue()
    project.open_gate()
    report = run.wait().expect(0).json
    deliver_again("after")
    await_the_queue()

    assert project.read_json("show", "latest")["summary"] == report["summary"]
    check_each_trial_counted_once(project, report)
    for task_id, case_id in zip(task_ids, ["c0", "c1", "c2"], strict=True):
        assert report["experiment_id"] in task_id
        assert case_id in task_id.replace(report["experiment_id"], "")


@pytest.fixture
def relay(fleet):
    """A way to the registry that loses the first answer to each upload, after the registry has stored it."""
    uploads = []

    class Relay(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = fleet.registry.request(
                self.command, self.path, content=body, headers=self.headers.items()
            )
            if self.path == "/fleet/v1/sync" and sync_body.decode(body)["commits"]:
                uploads.extend(answer.json()["commits"])
                if "stored" in answer.json()["commits"]:
                    return
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers.get("Content-Type", ""))
            self.send_header("Content-Length", str(len(answer.content)))
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = do_PUT = forward

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", uploads
        server.shutdown()


def test_results_uploaded_again_after_a_lost_answer(project, fleet, relay):
    url, uploads = relay
    project.write("echo.py", EVAL)
    project.open_gate()
    worker = fleet.add_worker(env={"EVALFLEET_REGISTRY_URL": url})

    report = project.json("run", "echo.py")
    worker.wait_until(lambda: uploads.count("repeated") >= 3, "every result was uploaded again")

    assert uploads.count("stored") == 3
    check_each_trial_counted_once(project, report)
    span_ids = [span["span_id"] for span in project.read_json("trace", "latest", "c0")["spans"]]
    assert len(span_ids) == len(set(span_ids)) > 0
