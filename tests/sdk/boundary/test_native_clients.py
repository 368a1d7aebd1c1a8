"""Clients that connect in native code are judged before they do. Stand-ins take the libraries' places."""

import json

import pytest

from evalfleet._boundary.clients.odbc import address_in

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


STAND_INS = {
    "pyodbc.py": """
        class Cursor:
            def __init__(self, connection): self.connection = connection
            def execute(self, sql): ...
        class Connection:
            def cursor(self): return Cursor(self)
        def connect(text): return Connection()
    """,
    "oracledb.py": """
        import types
        class Cursor:
            def __init__(self, thin): self.connection = types.SimpleNamespace(thin=thin)
            execute = executemany = callproc = callfunc = lambda self, sql: None
    """,
    "zmq.py": """
        class Socket:
            last_endpoint = b""
            def connect(self, addr): self.last_endpoint = addr.encode()
            def send(self, data): ...
    """,
    "primp.py": """
        def request(*args, **kwargs): ...
        get = head = options = post = put = patch = delete = request
        senders = {name: value for name, value in globals().items() if value is request}
        Client = type("Client", (), senders | {"base_url": "http://127.0.0.1:9"})
        AsyncClient = type("AsyncClient", (), senders)
    """,
    "e.py": """
        import oracledb, primp, pyodbc, zmq
        from evalfleet import Eval

        def opened(text):
            return pyodbc.connect(text)

        def connected(endpoint):
            (sock := zmq.Socket()).connect(endpoint)
            return sock

        def agent(line):
            eval(line)

        allow = ["opened", "connected", "127.0.0.1:7", "http://127.0.0.1:9/search"]
        e = Eval("e", data="cases.jsonl", task=agent, scores=[], allow=allow)
    """,
}
LINES = {
    "pyodbc.connect('Server=127.0.0.1,7').cursor().execute('')": "ok",
    "pyodbc.connect('Server=127.0.0.1,9')": "blocked",
    "opened('Server=127.0.0.1,9').cursor().execute('')": "blocked",
    "pyodbc.Connection().cursor().execute('')": "blocked",
    "oracledb.Cursor(thin=True).execute('')": "ok",
    "oracledb.Cursor(thin=False).callproc('')": "blocked",
    "connected('tcp://127.0.0.1:7').send(b'')": "ok",
    "connected('inproc://own').send(b'')": "ok",
    "connected('tcp://127.0.0.1:9').send(b'')": "blocked",
    "zmq.Socket().connect('tcp://127.0.0.1:9')": "blocked",
    "primp.get('http://127.0.0.1:9/pay')": "ok",
    "primp.Client().post('/search')": "ok",
    "primp.Client().post(url='/pay')": "blocked",
    "primp.request('delete', 'http://127.0.0.1:9/pay')": "blocked",
}


def test_odbc_oracle_zeromq_and_primp_reach_only_what_is_allowed(project):
    for name, text in STAND_INS.items():
        project.write(name, text)
    project.write_jsonl("cases.jsonl", [{"id": line, "input": line} for line in LINES])
    project.run("run", "e.py", "--no-early-abort", code=1)
    assert {line: result["outcome"] for line, result in project.results().items()} == LINES


@pytest.mark.parametrize(
    ("text", "keywords", "address"),
    [
        ("Driver={SQL Server};SERVER=tcp:db.internal,1433;PWD=x", {}, "db.internal:1433"),
        ("PWD={a;Server=b}}};Server=db;Server=other", {}, "db"),
        (r"Server=.\SQLEXPRESS", {}, "localhost"),
        ("Driver=x", {"host": "db", "port": 5432}, "db:5432"),
        ("DSN=billing", {}, "billing"),
        ("Driver=x;PWD=y", {}, "odbc"),
    ],
)
def test_a_connection_string_gives_its_server(text, keywords, address):
    assert str(address_in(text, keywords)) == address
