"""Clients that connect in native code are judged before they do. Stand-ins take the libraries' places."""

import json

HANDLES = """
class Curl:
    def setopt(self, option, value): ...
    def reset(self): ...
    def duphandle(self): return Curl()
    def perform(self): ...

class CurlMulti:
    def add_handle(self, handle): ...
"""

AGENT = """
import json, confluent_kafka, pycurl
from evalfleet import Eval

def agent(steps):
    handle = pycurl.Curl()
    for step in steps:
        match step:
            case "reset": handle.reset()
            case "copy": handle = handle.duphandle()
            case "multi": return pycurl.CurlMulti().add_handle(handle)
            case "kafka": return confluent_kafka.Producer().produce("refunds")
            case _: handle.setopt(*step)
    handle.perform()

cases = [{"id": name, "input": steps} for name, steps in json.load(open("steps.json")).items()]
e = Eval("e", data=cases, task=agent, scores=[], allow=["http://127.0.0.1:9/search"])
"""

URL, FIELDS, GET, CUSTOM, CONNECT_ONLY = (10002, "127.0.0.1:9/pay"), (10015, ""), (80, 1), 10036, (141, 1)
PASSING = {
    "get": [URL],
    "get again": [URL, FIELDS, GET],
    "reset": [FIELDS, "reset", URL],
    "allowed": [(10002, "http://127.0.0.1:9/search"), FIELDS],
    "file": [(10002, "file:///dev/null")],
}
BLOCKED = {
    "post": [URL, GET, FIELDS],
    "delete": [URL, (CUSTOM, "DELETE"), "multi"],
    "copied": [URL, FIELDS, "copy"],
    "raw": [URL, CONNECT_ONLY],
    "mail": [(10002, "smtp://127.0.0.1:9")],
    "set up before": [GET],
    "kafka": ["kafka"],
}


def test_libcurl_only_reads_and_kafka_sends_nothing(project):
    project.write("pycurl.py", HANDLES)
    project.write("confluent_kafka.py", "class Producer:\n    def produce(self, topic): ...")
    project.write("steps.json", json.dumps(PASSING | BLOCKED))
    project.write("e.py", AGENT)
    project.run("run", "e.py", code=1)
    outcomes = {name: result["outcome"] for name, result in project.results().items()}
    assert outcomes == dict.fromkeys(PASSING, "ok") | dict.fromkeys(BLOCKED, "blocked")
